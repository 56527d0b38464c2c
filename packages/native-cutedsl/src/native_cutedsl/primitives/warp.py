"""Collectives over a warp, or over its aligned teams of `width` lanes.

All 32 lanes must make each call together, whatever the width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutlass import Boolean, Int32, Uint32

from native_cutedsl.primitives.elements import Number
from native_cutedsl.ptx import emit, join, reinterpret, select, split

SIZE = 32


def lane() -> Int32:
    return emit("mov.u32 $0, %laneid;", [Int32], effects=False)[0]


def lanes_below() -> Uint32:
    """The ballot bits of the lanes before this one."""
    return emit("mov.u32 $0, %lanemask_lt;", [Uint32], effects=False)[0]


def sync() -> None:
    """Order this warp's shared-memory accesses."""
    emit("bar.warp.sync -1;", [])


def ballot(predicate: Boolean) -> Uint32:
    return emit("vote.sync.ballot.b32 $0, $1, -1;", [Uint32], Boolean(predicate))[0]


def any_lane(predicate: Boolean) -> Boolean:
    return emit("vote.sync.any.pred $0, $1, -1;", [Boolean], Boolean(predicate))[0]


def exchange(value: Number, mask: Int32) -> Number:
    """The 32- or 64-bit `value` of lane `lane ^ mask`."""
    return _shuffle("bfly", value, mask, SIZE)


def broadcast(value: Number, source: Int32, width: int = SIZE) -> Number:
    """The `value` of the team's lane `source`."""
    return _shuffle("idx", value, source, width)


def _shuffle(mode: str, value: Number, operand: Int32, width: int) -> Number:
    dtype = type(value)
    if dtype.width == 64:
        halves = [_shuffle(mode, half, operand, width) for half in split(value)]
        return reinterpret(join(*halves), dtype)
    control = (SIZE - width) << 8 | (SIZE - 1)
    return emit(f"shfl.sync.{mode}.b32 $0, $1, $2, {control}, -1;", [dtype], value, operand)[0]


def butterfly_offsets(width: int, ascending: bool = False) -> list[int]:
    """The lane masks that combine a team: 4, 2, 1 for a width of 8."""
    if width < 1 or width & (width - 1):
        raise ValueError(f"a butterfly's width is a positive power of two, not {width}")
    offsets = [1 << step for step in range(width.bit_length() - 1)]
    return offsets if ascending else offsets[::-1]


def butterfly(
    value: Number, combine: Callable[[Number, Number], Number], width: int = SIZE
) -> Number:
    """Give every lane its team's values, combined by a commutative function."""
    for offset in butterfly_offsets(width):
        value = combine(value, exchange(value, offset))
    return value


def reduce(operation: str, value: Number) -> Number:
    """The `add`, `min` or `max` of a 32-bit integer over the whole warp, in one instruction."""
    dtype = type(value)
    kind = "s32" if dtype.signed else "u32"
    return emit(f"redux.sync.{operation}.{kind} $0, $1, -1;", [dtype], value)[0]


def scan(count: Int32, width: int = SIZE) -> tuple[Int32, Int32]:
    """The sum of `count` over the team's earlier lanes, and over the whole team."""
    running = Int32(count)
    for offset in butterfly_offsets(width, ascending=True):
        step = (
            "{ .reg .pred p; .reg .b32 t; "
            f"shfl.sync.up.b32 t|p, $1, {offset}, {(SIZE - width) << 8}, -1; "
            "@p add.s32 $0, $0, t; }"
        )
        (running,) = emit(step, [Int32], running, updates=True)
    return running - count, broadcast(running, width - 1, width)


def order_pair(keys: list[Number], first: int, second: int) -> None:
    """One comparator of a sorting network: leave the larger key at `first`."""
    a, b = keys[first], keys[second]
    swap = b > a
    keys[first], keys[second] = select(swap, b, a), select(swap, a, b)


def sort_descending(keys: Sequence[Number], width: int = SIZE) -> list[Number]:
    """Sort a team's integer keys, where `keys[i]` of lane `l` is position `l * len(keys) + i`.

    A bitonic network. Each merge starts by comparing mirrored positions, so every comparator points
    the same way, and the most frequent ones stay inside a lane.
    """
    items, keys = len(keys), list(keys)
    for half in butterfly_offsets(items * width, ascending=True):
        for bit, mask in [(half, 2 * half - 1), *((b, b) for b in butterfly_offsets(half))]:
            if bit < items:
                for i in range(items):
                    if not i & bit:
                        order_pair(keys, i, i ^ mask)
                continue
            later = (lane() & (bit // items)) != 0
            others = [exchange(keys[i ^ (mask % items)], mask // items) for i in range(items)]
            keys = [select((b > a) ^ later, b, a) for a, b in zip(keys, others, strict=True)]
    return keys
