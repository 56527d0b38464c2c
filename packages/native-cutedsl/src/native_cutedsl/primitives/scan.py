"""Scan with any associative function: over lanes, then warps, then the blocks that share a row.

A thread holds accumulators of consecutive ranges, and its last one covers all of its elements.
Each step puts what lies earlier in front of every one of them.

The steps follow one binary tree over the threads' positions (Sklansky's): the upper half of each
node is preceded by the lower half's total. So the order of operations depends on a position alone,
and not on timing or on how positions are assigned to warps and blocks.

A *team* is a power of two of neighbouring threads. The whole block must make each call together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import NAMES, NumberType, pack, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import (
    Words,
    load_flagged,
    load_shared,
    publish_flagged,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import FLAGGED_BYTES
from native_cutedsl.ptx import popcount, smaller

Accumulators = list[Fields]


class Chain(NamedTuple):
    """The tiles of one row, each in another block.

    A block waits for earlier tiles, so tiles must be handed out in order, by a counter.
    """

    nodes: Int64
    """Zeroed global memory, for `sizes.chain_nodes` accumulators of `FLAGGED_BYTES` a word."""
    tile: Int32
    tiles: Int32


class Scanner:
    """`combine(earlier, later)` need not be commutative. It also meets meaningless values, such as
    those past a row's end, whose results nothing uses."""

    def __init__(
        self, types: Sequence[NumberType], combine: Callable[[Fields, Fields], Fields]
    ) -> None:
        self.types, self.combine = types, combine
        self.words = sum(number.width // 32 for number in types)

    @cute.jit
    def over_team(self, accs: Accumulators, team: Int32, scratch: Int32) -> Accumulators:
        """`scratch` is shared memory for an accumulator of each warp."""
        lane, half = warp.lane(), Int32(1)
        while half < smaller(team, warp.SIZE):
            earlier = _of_lane(accs[-1], (lane & -half) - 1)
            if lane & half != 0:
                accs = self._prepend(earlier, accs)
            half <<= 1
        if team > warp.SIZE:
            position = block.warp_index() & (team >> 5) - 1
            self._store(scratch, block.warp_index(), accs[-1], lane == warp.SIZE - 1)
            block.sync()
            peer = self._load(scratch, block.warp_index() - position + lane, lane < position)
            accs = self._prepend_peers(accs, peer, Int32(0), position)
        return accs

    @cute.jit
    def over_chain(
        self, accs: Accumulators, team: Int32, chain: Chain, scratch: Int32
    ) -> Accumulators:
        """After `over_team`, for teams of two or more. `scratch` has room for each thread.

        A tile's number is read in digits, as wide as a team has lanes in one warp. For each digit,
        the lanes fetch the totals of the earlier groups of tiles. A group's last tile publishes its
        total before it waits at that level, so no wait is on more than a few others in turn.
        """
        lanes = smaller(team, warp.SIZE)
        member, lane = block.thread() & team - 1, block.thread() & lanes - 1
        nodes, shift, parity = chain.nodes, Int32(0), Int32(0)
        while (chain.tiles - 1) >> shift != 0:
            group = chain.tile >> shift
            position, ends_group = group & lanes - 1, (chain.tile + 1) >> shift != group
            self._publish(nodes, group, accs[-1], ends_group & (member == team - 1))
            fetches = (member >= team - lanes) & (
                lane < position
            )  # more would crowd one line of L2
            peer = self._await(nodes, group - position + lane, fetches)
            if team > warp.SIZE:
                slot = block.thread() - member + parity + lane
                self._store(scratch, slot, peer, fetches)
                block.sync()
                peer = self._load(scratch, slot, lane < position)
            accs = self._prepend_peers(accs, peer, warp.lane() - lane, position)
            nodes += wide(chain.tiles >> shift) * (self.words * FLAGGED_BYTES)
            shift, parity = smaller(shift + popcount(lanes - 1), 31), parity ^ warp.SIZE
        return accs

    @cute.jit
    def _prepend_peers(
        self, accs: Accumulators, peer: Fields, first_lane: Int32, position: Int32
    ) -> Accumulators:
        """Prepend the `peer` values of the `position` lanes from `first_lane`. `position` is the
        same in the whole warp."""
        half = Int32(1)
        while half <= position:
            if position & half != 0:
                accs = self._prepend(_of_lane(peer, first_lane + (position & -half) - 1), accs)
            peer = self.combine(_of_lane(peer, warp.lane() - half), peer)
            half <<= 1
        return accs

    def _prepend(self, earlier: Fields, accs: Accumulators) -> Accumulators:
        return [self.combine(earlier, acc) for acc in accs]

    def _publish(self, nodes: Int64, node: Int32, acc: Fields, where: Boolean) -> None:
        for address, word in zip(self._addresses(nodes, node), _words_of(acc), strict=True):
            publish_flagged(address, word, where)

    @cute.jit
    def _await(self, nodes: Int64, node: Int32, where: Boolean) -> Fields:
        words, missing = [Uint32(0)] * self.words, Boolean(True)
        while missing:
            words, complete = _load_all(self._addresses(nodes, node), where)
            missing = warp.any_lane(where & ~complete)
        return self._fields(words)

    def _addresses(self, nodes: Int64, node: Int32) -> list[Int64]:
        first = nodes + wide(node) * (self.words * FLAGGED_BYTES)
        return [first + k * FLAGGED_BYTES for k in range(self.words)]

    def _store(self, scratch: Int32, slot: Int32, acc: Fields, where: Boolean) -> None:
        for k, word in enumerate(_words_of(acc)):
            store_shared(scratch + 4 * (slot * self.words + k), [word], where)

    def _load(self, scratch: Int32, slot: Int32, where: Boolean) -> Fields:
        first = scratch + 4 * slot * self.words
        return self._fields([load_shared(first + 4 * k, 4, where)[0] for k in range(self.words)])

    def _fields(self, words: Words) -> Fields:
        rest = iter(words)
        return tuple(
            unpack([next(rest) for _ in range(number.width // 32)], NAMES[number], 1)[0]
            for number in self.types
        )


def _words_of(acc: Fields) -> Words:
    return [word for field in acc for word in pack([field], NAMES[type(field)])]


def _of_lane(acc: Fields, lane: Int32) -> Fields:
    return tuple(warp.broadcast(field, lane) for field in acc)


def _load_all(addresses: Sequence[Int64], where: Boolean) -> tuple[Words, Boolean]:
    words, complete = [], Boolean(True)
    for address in addresses:
        word, is_there = load_flagged(address, where)
        words.append(word)
        complete &= is_there
    return words, complete
