"""Operations across the 64 lanes of a CDNA wave. All lanes must be active.

Within a row of 16 lanes, data moves by DPP, an operand modifier that needs no LDS round trip.
"""

from collections.abc import Callable

import flydsl.expr as fx
from flydsl._mlir.dialects import llvm

from native_flydsl.control import Value, intrinsic

LANES = 64
ROW = 16

# The DPP control that reads lane ^ mask: quad_perm thrice, row_half_mirror, row_ror:8, row_mirror.
_DPP_XOR = {1: 0xB1, 2: 0x4E, 3: 0x1B, 7: 0x141, 8: 0x128, 15: 0x140}
_ROW_SHR, _ROW_BCAST15, _ROW_BCAST31 = 0x110, 0x142, 0x143


def lane() -> Value:
    return fx.Uint32(fx.thread_idx.x) & (LANES - 1)


def uniform(value: Value) -> Value:
    """Lane 0's value, in a scalar register, where branching on it is cheap."""
    return intrinsic("amdgcn.readfirstlane", type(value), value)


def read(value: Value, source: Value) -> Value:
    """The value of lane `source`, which all lanes agree on."""
    return intrinsic("amdgcn.readlane", type(value), value, fx.Uint32(source))


def ballot(condition: Value) -> Value:
    return intrinsic("amdgcn.ballot", fx.Uint64, condition)


def count(votes: Value) -> Value:
    return fx.Uint32(intrinsic("ctpop", fx.Uint64, votes))


def first(votes: Value) -> Value:
    """The lowest lane that voted. One must have."""
    return fx.Uint32(intrinsic("cttz", fx.Uint64, votes, fx.Boolean(True)))


def rank(votes: Value, start: Value) -> Value:
    """`start` plus the number of lower lanes that voted."""
    low = intrinsic("amdgcn.mbcnt.lo", fx.Uint32, fx.Uint32(votes), fx.Uint32(start))
    return intrinsic("amdgcn.mbcnt.hi", fx.Uint32, fx.Uint32(votes >> 32), low)


def sync() -> None:
    """Keep the compiler from moving LDS accesses past this point. A wave executes them in order."""
    llvm.fence(llvm.AtomicOrdering.release, syncscope="wavefront")
    intrinsic("amdgcn.wave.barrier", None)
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope="wavefront")


def exchange(value: Value, mask: int) -> Value:
    """The unsigned 32-bit or 64-bit `value` of lane ^ mask."""
    if value.width == 64:
        return pair(exchange(fx.Uint32(value >> 32), mask), exchange(fx.Uint32(value), mask))
    if mask in _DPP_XOR:
        return _dpp(value, _DPP_XOR[mask])
    if mask == 4:
        return exchange(exchange(value, 7), 3)
    if mask < 32:
        return intrinsic("amdgcn.ds.swizzle", fx.Uint32, value, fx.Uint32(mask << 10 | 0x1F))
    return intrinsic("amdgcn.ds.bpermute", fx.Uint32, (lane() ^ mask) * 4, value)


def pair(high: Value, low: Value) -> Value:
    """Two words as one 64-bit value."""
    return fx.Uint64(fx.Uint32(high)) << 32 | fx.Uint64(fx.Uint32(low))


def scan(value: Value, combine: Callable[[Value, Value], Value], identity: int = 0) -> Value:
    """The inclusive scan of 32-bit values."""
    for distance in (1, 2, 4, 8):
        value = combine(value, _dpp(value, _ROW_SHR + distance, otherwise=identity))
    value = combine(value, _dpp(value, _ROW_BCAST15, rows=0b1010, otherwise=identity))
    return combine(value, _dpp(value, _ROW_BCAST31, rows=0b1100, otherwise=identity))


def reduce(value: Value, combine: Callable[[Value, Value], Value], identity: int = 0) -> Value:
    return read(scan(value, combine, identity), LANES - 1)


def sort(key: Value, run: int = LANES) -> Value:
    """Sort each run of lanes, largest key first, with a bitonic network."""
    for size in (2 << step for step in range(run.bit_length() - 1)):
        key = merge(_order(key, size - 1), size // 2)
    return key


def merge(key: Value, run: int) -> Value:
    """Sort each run of lanes, which must be bitonic."""
    for step in range(1, run.bit_length()):
        key = _order(key, run >> step)
    return key


def top(key: Value, k: int) -> Value:
    """The wave's k largest keys, in order, repeated in every run of k lanes."""
    key = sort(key, k)
    for size in (2 * k << step for step in range((LANES // k).bit_length() - 1)):
        key = merge_top(key, exchange(key, size - 1), k)
    return key


def merge_top(falling: Value, rising: Value, k: int) -> Value:
    """The k largest keys of two runs that are sorted in opposite directions."""
    return merge((rising > falling).select(rising, falling), k)


def _order(key: Value, mask: int) -> Value:
    """Compare with lane ^ mask. The lower of the two lanes keeps the larger key."""
    other = exchange(key, mask)
    is_upper = (lane() & (1 << mask.bit_length() - 1)) != 0
    return ((other > key) ^ is_upper).select(other, key)


def _dpp(value: Value, control: int, rows: int = 0xF, otherwise: int = 0) -> Value:
    """Read another lane. A lane outside `rows`, or with no source, gets `otherwise`."""
    fields = (fx.Uint32(field) for field in (otherwise, value, control, rows, 0xF))
    return intrinsic("amdgcn.update.dpp", fx.Uint32, *fields, fx.Boolean(otherwise == 0))
