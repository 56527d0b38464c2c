"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway.

A plan cannot see the indices, so a call is taken only if it gains on those that suit aten best.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from native_core.kit.axes import Axis
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.integers import greatest, least
from native_core.kit.kernels import Spec
from native_core.kit.plan import Context, Decline, View
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_ops_index.plan.indexing import TABLE, is_column, is_row
from native_ops_index.spec import Kind, PiecesSpec

if TYPE_CHECKING:
    from native_ops_index.plan.moves import Move
    from native_ops_index.plan.sums import Scatter

SMALL = Decline("too small to gain")
AS_QUICK = Decline("aten is as quick in this layout")
ATOMICS = Decline("aten's atomics can be quicker, outside deterministic mode")

FEWEST_MOVED = 1 << 16
"""Elements of the dense tensor. On fewer, a launch is all of the time."""
FEWEST_COUNTED = 1 << 23
"""For `bincount`, whose Python must be repaid."""
FEWEST_EMBEDDED = 2048
"""Indices. aten has one launch for a few thousand, which beats our five while it is short."""

# aten gives a block to each aligned row of `x[i]`, which keeps memory busy from this many bytes.
_WIDE_ROW = 2048
_L2_BYTES = 40 << 20  # single elements from a larger table keep both kernels waiting for memory

# aten's least picoseconds for each element of a scatter with atomics, as measured on Hopper.
_ATOMIC_PICOSECONDS = {"sum": 3.1, "amax": 4.5, "amin": 4.5, "mean": 12.5}
_INDEX_ADD_PICOSECONDS = 6.0, 7.3  # of wider types, and of half types
_STRIDED_PICOSECONDS, _LONE_ELEMENT_PICOSECONDS = 7.0, 10.0
_CONTENDED_PICOSECONDS = 1200.0
"""Between two atomics on one address."""

# Our own costs, rounded up.
_LAUNCHES_US, _SORT_START_US = 55.0, 25.0
"""What the host needs for all the launches, and what the GPU needs whatever the size."""
_SORT_PICOSECONDS = 36.0
_PICOSECONDS_PER_BYTE = 0.4
_ROW_OVERHEAD_BYTES = 64
"""A row at a random address also brings part of its neighbours from memory."""
_CACHED_ROW_BYTES = 16 << 10
"""Where single elements are picked from a row of values, it must stay in the L1 cache."""


def is_slow_in_aten(at: Context, kind: Kind) -> bool:
    """aten then sorts, in twenty launches or more, and gives each place of the table one thread."""
    if at.op == "_index_put_impl_" and kind == "sum":
        return True
    return at.deterministic and kind not in ("amax", "amin")


def no_gain_from_move(move: Move, spec: Spec) -> Decline | None:
    if not isinstance(spec, PiecesSpec) or not (axes := move.axes):
        return None
    first = axes[0]
    if move.writes_table:  # the sectors that are written in part then take most of the time
        return None if is_row(first) or (first.size >= 8 and not is_column(first)) else AS_QUICK
    if first.strides[TABLE] == 1 and not is_row(first):  # as in `x.gather(0, i)`, on a wide `x`
        column_bytes = prod(index.size for index in move.indexing.indices) * ITEMSIZE[move.dtype]
        return AS_QUICK if first.size * column_bytes > _L2_BYTES else None
    is_plain = spec.nest.indices == 1 and spec.nest.depth == 2  # strips would be a third loop
    is_wide = spec.piece_bytes == VECTOR_BYTES and first.size * ITEMSIZE[move.dtype] >= _WIDE_ROW
    return AS_QUICK if is_plain and is_wide else None


def no_gain_from_tally(at: Context, job: Scatter) -> Decline | None:
    return AS_QUICK if job.columns and not at.op.startswith("index_add") else None


def no_gain_from_sorting(at: Context, job: Scatter) -> Decline | None:
    """A sort costs as much as a dozen atomics for each index, so it pays only for wider rows."""
    columns, itemsize = job.columns, ITEMSIZE[job.dtype]
    entries, width = _count(job.entries), _count(columns)
    places = prod(index.size for index in job.indexing.indices)
    places *= _count([axis for axis in job.entries if axis.strides[TABLE] != 0])
    has_rows = bool(columns) and is_row(columns[0])
    if columns and not has_rows and entries * itemsize > _CACHED_ROW_BYTES:
        return ATOMICS

    each = _ATOMIC_PICOSECONDS[job.kind]
    if at.op.startswith("index_add"):
        each = _INDEX_ADD_PICOSECONDS[itemsize == 2]
    if not has_rows:
        each = max(each, _STRIDED_PICOSECONDS if columns else _LONE_ELEMENT_PICOSECONDS)
    atomics_us = entries * width * each / 1e6
    contended_us = (entries // places) * _CONTENDED_PICOSECONDS / 1e6

    # Each entry's values are read, and each place that gets any is read and written.
    row = columns[0].size if has_rows else 1
    overhead = _ROW_OVERHEAD_BYTES if has_rows or not columns else greatest(6 - itemsize, 2)
    nbytes = (entries + 2 * least(entries, places)) * (width // row) * (row * itemsize + overhead)
    ours_us = _SORT_START_US + (entries * _SORT_PICOSECONDS + nbytes * _PICOSECONDS_PER_BYTE) / 1e6
    gains = any(us > _LAUNCHES_US and us > ours_us for us in (atomics_us, contended_us))
    return None if gains else ATOMICS


def keeps(at: Context, x: View, *arguments: object, **options: object) -> bool:
    """Under `torch.compile`, whose atomics are fused with what makes the values. Writing those out
    for us pays only in half types, whose atomics are several times slower."""
    if at.op == "embedding_dense_backward":
        return x.numel >= 1 << 22
    return x.dtype in FLOATS and x.itemsize == 2 and x.shape[-1] >= 32


def _count(axes: Sequence[Axis]) -> int:
    return prod(axis.size for axis in axes)
