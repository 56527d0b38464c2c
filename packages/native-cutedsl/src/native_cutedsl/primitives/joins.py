"""Join accumulators of several fields over a warp, a block or a cluster, with any function.

Which accumulators meet, and in what order, depends only on the sizes, so results are repeatable.
All threads of the warp, block or cluster must make each call together.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import cutlass
from cutlass import Int32, cute

from native_cutedsl.primitives import block, cluster, warp
from native_cutedsl.primitives.elements import NAMES, Number, NumberType, get, put
from native_cutedsl.primitives.memory import Store, load_shared, store_shared
from native_cutedsl.ptx import larger

T = TypeVar("T")

Fields = tuple[Number, ...]
"""An accumulator: one CuTe number per field."""


def tree(join: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Join neighbours pairwise, in order. Rounding and latency grow with the depth alone."""
    if len(items) == 1:
        return items[0]
    half = (len(items) + 1) // 2
    return join(tree(join, items[:half]), tree(join, items[half:]))


class Slots(NamedTuple):
    """Shared memory for an even number of accumulators, as an array for each field.

    It starts on 8 bytes and is `capacity * Joiner.nbytes` long. A barrier must pass before reuse.
    """

    address: Int32
    capacity: int


class Joiner:
    """`combine` is associative and commutative up to rounding, and `identity()` is its identity."""

    def __init__(
        self,
        types: Sequence[NumberType],
        identity: Callable[[], Fields],
        combine: Callable[[Fields, Fields], Fields],
    ) -> None:
        self.types, self.identity, self.combine = types, identity, combine
        self.sizes = [number.width // 8 for number in types]
        self.nbytes = sum(self.sizes)

    def add(self, a: Fields, b: Fields) -> Fields:
        return self.typed(self.combine(a, self.typed(b)))

    def empty(self) -> Fields:
        return self.typed(self.identity())

    def typed(self, acc: Fields) -> Fields:
        """Loops carry accumulators, which needs the same types on every path."""
        return tuple(number(field) for number, field in zip(self.types, acc, strict=True))

    @cute.jit
    def over_lanes(self, accs: list[Fields], lanes: Int32) -> list[Fields]:
        """Give every lane the join of its team of `lanes`, or of the warp if that is less.

        `lanes` is rounded up to a power of two. Each of `accs` is joined with its counterparts.
        """
        for offset in warp.butterfly_offsets(warp.SIZE):
            if offset < lanes:
                accs = [self.add(acc, _exchanged(acc, offset)) for acc in accs]
        return accs

    @cute.jit
    def over_slices(
        self, accs: list[Fields], width: Int32, threads: int, slots: Slots
    ) -> list[Fields]:
        """Fold the block in halves, until each of its first `width` threads holds its column.

        Both sizes are powers of two. It takes a slot for each accumulator of each thread.
        """
        thread, half = block.thread(), Int32(threads // 2)
        while half >= width:
            if (thread >= half) & (thread < 2 * half):  # once per thread, so no slot is reused
                for k in cutlass.range_constexpr(len(accs)):
                    self._store(store_shared, slots, k * threads + thread, accs[k])
            block.sync()
            if thread < half:
                others = [self._load(slots, k * threads + thread + half) for k in range(len(accs))]
                accs = [self.add(a, b) for a, b in zip(accs, others, strict=True)]
            half >>= 1
        return accs

    @cute.jit
    def in_order(self, accs: list[Fields], apart: Int32, span: Int32, slots: Slots) -> list[Fields]:
        """Join neighbours, then neighbouring pairs, and so on, so that any cut into blocks gives
        one tree. The threads that meet are `apart`, within an aligned `span`, and the first of them
        gets the result. Both are powers of two. Past a warp, each thread needs a slot for each."""
        for offset in warp.butterfly_offsets(warp.SIZE, ascending=True):
            if (offset >= apart) & (offset < span):
                accs = [self.add(acc, _exchanged(acc, offset)) for acc in accs]
        thread, half = block.thread(), larger(apart, Int32(warp.SIZE))
        starts = [k * slots.capacity // len(accs) for k in range(len(accs))]
        while half < span:
            position = thread & 2 * half - apart
            if position == half:  # once per thread, so no slot is reused
                for k in cutlass.range_constexpr(len(accs)):
                    self._store(store_shared, slots, starts[k] + thread, accs[k])
            block.sync()
            if position == 0:
                others = [self._load(slots, start + thread + half) for start in starts]
                accs = [self.add(a, b) for a, b in zip(accs, others, strict=True)]
            half <<= 1
        return accs

    @cute.jit
    def over_block(
        self, acc: Fields, warps: Int32, slots: Slots, everywhere: bool = False
    ) -> Fields:
        """Join the `acc` of each warp's first lane, for the first thread or `everywhere`.

        It takes a slot for each warp, and contains one barrier.
        """
        if warp.lane() == 0:
            self._store(store_shared, slots, block.warp_index(), acc)
        block.sync()
        return self._gather(slots, warps, everywhere)

    @cute.jit
    def over_cluster(
        self, acc: Fields, warps: Int32, blocks: Int32, slots: Slots, everywhere: bool = False
    ) -> Fields:
        """As `over_block`, for a cluster of `blocks`: for the first block's first thread, or all.

        It takes a slot for each warp of the cluster, and pairs with an earlier `cluster.announce`.
        """
        cluster.await_members()
        if cutlass.const_expr(everywhere):  # lane r carries the accumulator to block r
            acc = _of_first_lane(acc)
            if warp.lane() < blocks:
                self._send(warp.lane(), slots, warps, acc)
        elif warp.lane() == 0:
            self._send(0, slots, warps, acc)
        cluster.sync()
        acc = self.empty()
        if everywhere or cluster.rank() == 0:
            acc = self._gather(slots, warps * blocks, everywhere)
        return acc

    @cute.jit
    def _gather(self, slots: Slots, filled: Int32, everywhere: bool) -> Fields:
        acc = self.empty()
        if everywhere or block.warp_index() == 0:
            slot = warp.lane()
            while slot < filled:
                acc = self.add(acc, self._load(slots, slot))
                slot += warp.SIZE
            acc = self.over_lanes([acc], filled)[0]
        return _of_first_lane(acc) if cutlass.const_expr(everywhere) else acc

    def _send(self, rank: Int32, slots: Slots, warps: Int32, acc: Fields) -> None:
        slot = cluster.rank() * warps + block.warp_index()
        theirs = Slots(cluster.address_in(rank, slots.address), slots.capacity)
        self._store(cluster.store, theirs, slot, acc)

    def _store(self, store: Store, slots: Slots, slot: Int32, acc: Fields) -> None:
        for field, address in zip(acc, self._addresses(slots, slot), strict=True):
            put(store, address, [field], NAMES[type(field)])

    def _load(self, slots: Slots, slot: Int32) -> Fields:
        fields = zip(self._addresses(slots, slot), self.types, strict=True)
        return tuple(get(load_shared, address, number) for address, number in fields)

    def _addresses(self, slots: Slots, slot: Int32) -> list[Int32]:
        return [
            slots.address + slots.capacity * sum(self.sizes[:field]) + slot * size
            for field, size in enumerate(self.sizes)
        ]


def adding(*types: NumberType) -> Joiner:
    """A joiner of plain sums, one of each of these types."""
    return Joiner(types, lambda: (0,) * len(types), lambda a, b: tuple(map(operator.add, a, b)))


def _exchanged(acc: Fields, offset: int) -> Fields:
    return tuple(warp.exchange(field, offset) for field in acc)


def _of_first_lane(acc: Fields) -> Fields:
    return tuple(warp.broadcast(field, 0) for field in acc)
