"""The launch that copies between a table and a dense tensor, in either direction."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, gcd, greatest, least
from native_core.kit.plan import Decline, Launch, Reference
from native_core.kit.steps import Source
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_index import tiling
from native_ops_index.plan.indexing import (
    DENSE,
    TABLE,
    TOO_LARGE,
    Indexing,
    in_pieces,
    is_row,
    lay_out_nest,
    loop_of,
    widest_piece,
)
from native_ops_index.spec import (
    MAX_COUNT,
    STAGED_DEPTH,
    BandsSpec,
    IndexedDim,
    PiecesSpec,
    StagedRows,
    StagedSpec,
)


class Move(NamedTuple):
    indexing: Indexing
    dtype: str
    table: Source
    dense: Source
    writes_table: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        """In the order of the dense tensor's memory, or for a dim that it repeats, the table's."""
        axes = self.indexing.axes(self.dense.strides)
        return merged(sorted(axes, key=lambda axis: axis.strides[DENSE] or axis.strides[TABLE]))


def move_pieces(move: Move) -> Launch | Decline:
    axes, itemsize = move.axes, ITEMSIZE[move.dtype]
    align = least(move.table.align, move.dense.align)
    piece_bytes = widest_piece(move.indexing, axes, itemsize, align)
    row_pieces = axes[0].size * itemsize // piece_bytes if axes and is_row(axes[0]) else 1
    axes = in_pieces(axes, piece_bytes // itemsize)
    pieces = tiling.pieces_for_a_thread(row_pieces, piece_bytes)
    if pieces > 1:
        axes = axes[0]._replace(size=ceil_div(row_pieces, pieces)), *axes[1:]
    if piece_bytes == VECTOR_BYTES and not move.writes_table:
        axes = tiling.in_cached_strips(move.indexing, axes)
    if isinstance(nest := lay_out_nest(move.indexing, axes, itemsize), Decline):
        return nest
    if row_pieces > MAX_COUNT:
        return TOO_LARGE
    tensors = move.table.reference, move.dense.reference, *nest.indices
    spec = PiecesSpec(nest.shape, piece_bytes, pieces, move.writes_table)
    return Launch(spec, [*tensors, nest.total, row_pieces, nest.sizes])


def gather_in_bands(move: Move) -> Launch | None:
    """None unless the call suits that kernel."""
    indexing, axes, itemsize = move.indexing, move.axes, ITEMSIZE[move.dtype]
    if len(indexing.indices) != 1 or len(axes) != 2 or axes[1].stride != 0:
        return None
    row_bytes, (index,) = axes[0].size * itemsize, indexing.indices
    if widest_piece(indexing, axes, itemsize, move.table.align) != VECTOR_BYTES:
        return None
    if not (tile := tiling.choose_bands(index.size, row_bytes, axes[1].size)):
        return None
    nest = lay_out_nest(indexing, in_pieces(axes, VECTOR_BYTES // itemsize), itemsize)
    if isinstance(nest, Decline):
        return None
    tensors = move.table.reference, move.dense.reference, index.view
    return Launch(BandsSpec(index.view.dtype), [*tensors, *tile, nest.sizes])


def move_staged(
    move: Move, device: Device, source: Source | None = None, fill: Sequence[int] = ()
) -> Launch | None:
    """None unless the call suits that kernel.

    A scatter reads the rows from `source`, if the table is to be a copy of that. With the words of
    a `fill`, it writes those, and has no dense tensor.
    """
    (index, *others), itemsize = move.indexing.indices, ITEMSIZE[move.dtype]
    along, *batch = move.indexing.axes(move.dense.strides) or [Axis(1, ())]
    rows = merged(batch)
    if others or index.stride != 1 or not 0 < len(rows) <= STAGED_DEPTH or along.strides[TABLE]:
        return None
    if any(axis.strides[TABLE] == 0 for axis in rows):  # two blocks would hold the same row
        return None
    if move.writes_table and along.size > index.size:  # writes that meet would wait for each other
        return None
    origin, row_bytes = source or move.table, index.size * itemsize
    pitches = [axis.strides[TABLE] * itemsize for axis in rows]
    piece_bytes = gcd(row_bytes, origin.align, move.table.align, *pitches, VECTOR_BYTES)
    if piece_bytes < 4:  # which an asynchronous copy needs
        return None
    shares_index = rows[0].strides[-1] == 0
    tile = tiling.choose_staging(
        index.size, itemsize, along.size, rows, shares_index, bool(source), device
    )
    if tile is None:
        return None

    def in_bytes(axis: Axis, times: int = 1) -> list[int]:
        sizes = itemsize, itemsize, index.view.itemsize
        return [times * stride * size for stride, size in zip(axis.strides, sizes, strict=True)]

    loops = [(ceil_div(rows[0].size, tile.group), *in_bytes(rows[0], tile.group))]
    loops += [(axis.size, *in_bytes(axis)) for axis in rows[1:]]
    blocks, (_, dense_step, index_step) = prod(loop[0] for loop in loops), in_bytes(along)
    numbers = rows[0].size, *in_bytes(rows[0])[:2], along.size, index_step, dense_step
    if greatest(blocks, *numbers, *table(*loops)) > MAX_COUNT:
        return None
    piece_bytes = VECTOR_BYTES if piece_bytes == VECTOR_BYTES else max(itemsize, 4)
    sizes = table(
        StagedRows(blocks, tile.threads, tile.group, *numbers, *fill),
        IndexedDim(index.size, 1, index.size * move.indexing.wraps),
        Level.of(row_bytes // piece_bytes),
        *(loop_of(*loop) for loop in (*loops, *[(1,)] * (STAGED_DEPTH - len(loops)))),
    )
    dense: Reference | None = None if fill else move.dense.reference
    spec = StagedSpec(itemsize, piece_bytes, index.view.dtype, move.writes_table)
    return Launch(spec, [origin.reference, move.table.reference, dense, index.view, sizes])
