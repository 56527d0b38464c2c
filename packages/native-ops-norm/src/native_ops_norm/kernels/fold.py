"""Reducing some of a row's items, wherever they lie: in registers, or in memory.

Which items meet, and in what order, depends only on the sizes, so results are repeatable.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

from cutlass import Float32, Int32

from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields, Joiner, tree
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import load_shared, store_shared
from native_cutedsl.primitives.order import maximum
from native_ops_norm.kernels.operands import word_of
from native_ops_norm.spec import JOIN_BYTES

Item = Any
"""An element of a row, or the summary of a chunk of one."""

Term = Callable[[Item], Float32]


class Operation(NamedTuple):
    combine: Callable[[Float32, Float32], Float32]
    identity: float

    def joiner(self, fields: int) -> Joiner:
        return Joiner(
            [Float32] * fields,
            lambda: (self.identity,) * fields,
            lambda a, b: tuple(map(self.combine, a, b)),
        )


SUM, MAX = Operation(operator.add, 0.0), Operation(maximum, -math.inf)


class Items(Protocol):
    def first(self) -> Item: ...

    def fold(self, operation: Operation, *terms: Term) -> Fields:
        """Each term, combined over all the items."""


class Team:
    """`lanes` threads that join values: a power of two within a warp, or else whole warps.

    A block may have several teams of whole warps, if each is given its `number`. All of a team's
    warps must make each call together. Each call takes `JOIN_BYTES` of the block's `scratch`.
    """

    def __init__(self, lanes: Int32, scratch: Int32, number: Int32 | None = None) -> None:
        self.lanes, self.number = lanes, number
        self._scratch = (scratch + call * JOIN_BYTES for call in count())

    def join(self, operation: Operation, values: Fields) -> Fields:
        in_warp = partial(operation.joiner(len(values)).over_lanes, lanes=self.lanes)
        in_warps = partial(self._over_warps, operation, next(self._scratch))
        values = when(self.lanes <= warp.SIZE, lambda values: in_warp([values])[0], values)
        return when(self.lanes > warp.SIZE, in_warps, values)

    def _over_warps(self, operation: Operation, scratch: Int32, values: Fields) -> Fields:
        """Unlike a `Joiner`, this has no branch or loop: a thread has too few elements to pay for
        one."""
        nbytes, lane = 4 * len(values), block.thread() & warp.SIZE - 1
        values = tuple(warp.butterfly(value, operation.combine) for value in values)
        put(store_shared, scratch + block.warp_index() * nbytes, values, "float32", lane == 0)
        if self.number is None:
            block.sync()
        else:
            block.sync_team(self.number, self.lanes)
            scratch += self.number * (self.lanes >> 5) * nbytes
        identity = word_of(operation.identity, "float32")
        words = load_shared(scratch + lane * nbytes, nbytes, lane < self.lanes >> 5, identity)
        warps = unpack(words, "float32", len(values))
        return tuple(warp.butterfly(value, operation.combine) for value in warps)


class InRegisters(NamedTuple):
    """Items in this thread's registers, and with a `team`, in those of its other threads."""

    items: Sequence[Item]
    team: Team | None = None

    def first(self) -> Item:
        return self.items[0]

    def fold(self, operation: Operation, *terms: Term) -> Fields:
        own = tuple(tree(operation.combine, list(map(term, self.items))) for term in terms)
        return self.team.join(operation, own) if self.team else own


class InMemory(NamedTuple):
    """Items in memory, for this thread or its `team`. `read` gives those at one position."""

    read: Callable[[Int32], Sequence[Item]]
    walk: Walk
    team: Team | None = None

    def first(self) -> Item:
        return self.read(Int32(0))[0]

    def fold(self, operation: Operation, *terms: Term) -> Fields:
        joiner = operation.joiner(len(terms))

        def accumulate(positions: list[Int32], so_far: Fields) -> Fields:
            items = [item for position in positions for item in self.read(position)]
            return joiner.add(so_far, InRegisters(items).fold(operation, *terms))

        own = sweep(self.walk, accumulate, joiner.empty())
        return self.team.join(operation, own) if self.team else own
