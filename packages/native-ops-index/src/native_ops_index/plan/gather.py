"""`index_select`, `gather` and `x[i]`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from native_core.kit.axes import dense_strides, is_run
from native_core.kit.plan import Allocate, Context, Decline, Output, Plan, View, contiguous_strides
from native_core.kit.steps import Source
from native_ops_index import worth
from native_ops_index.plan.indexing import (
    UNSUITED,
    Indexing,
    by_elements,
    by_slices,
    by_subscripts,
)
from native_ops_index.plan.moves import Move, gather_in_bands, move_pieces, move_staged


def index_select(at: Context, x: View, dim: int, index: View) -> Plan | Decline:
    return _gather(at, x, by_slices(x, dim, index))


def gather(
    at: Context, x: View, dim: int, index: View, *, sparse_grad: bool = False
) -> Plan | Decline:
    return _gather(at, x, by_elements(x, dim, index))


def index(at: Context, x: View, indices: Sequence[View | None]) -> Plan | Decline:
    return _gather(at, x, by_subscripts(x, indices))


def _gather(at: Context, x: View, indexing: Indexing | None) -> Plan | Decline:
    if indexing is None:
        return UNSUITED
    if not at.force and indexing.numel < worth.FEWEST_MOVED:
        return worth.SMALL
    strides = (
        _subscript_strides(indexing) if at.op == "index" else contiguous_strides(indexing.shape)
    )
    if strides is None:
        return Decline("the layout of aten's result is ambiguous")
    move = Move(indexing, x.dtype, Source(x, x.strides, x.align), Source(Output(0), strides), False)
    result = Allocate(indexing.shape, x.dtype, strides)
    if banded := gather_in_bands(move):
        return Plan("bands", [result], [banded])
    staged = move_staged(move, at.device)
    if isinstance(launch := staged or move_pieces(move), Decline):
        return launch
    if not at.force and (reason := worth.no_gain_from_move(move, launch.spec)):
        return reason
    return Plan("staged" if staged else "pieces", [result], [launch])


def _subscript_strides(indexing: Indexing) -> tuple[int, ...] | None:
    """aten orders the result's dims by the table's strides, and then by those of the indices.

    None if that depends on whether it has copied an index first, which it does for some.
    """
    shape, table = indexing.shape, indexing.table_strides
    indices = [index.strides for index in indexing.indices]
    if all(size != 1 for size in shape) and all(map(_is_in_order, (table, *indices))):
        return contiguous_strides(shape)
    if not all(is_run(index.view.shape, index.view.strides) for index in indexing.indices):
        return None
    chosen = [size if any(own[d] != 0 for own in indices) else 1 for d, size in enumerate(shape)]
    if prod(chosen) == 1:
        return None
    copied = _as_reshaped(shape, chosen, contiguous_strides(chosen))
    strides = dense_strides(shape, table, *(_as_reshaped(shape, chosen, own) for own in indices))
    return strides if strides == dense_strides(shape, table, copied) else None


def _is_in_order(strides: Sequence[int]) -> bool:
    return all(outer >= inner for outer, inner in pairwise(s for s in strides if s != 0))


def _as_reshaped(shape: Sequence[int], chosen: Sequence[int], strides: Sequence[int]) -> list[int]:
    """An index's strides as aten has them. Along a dim of one element, that is the reach of the
    next dim that the indices span."""
    found, reach = [], 1
    for size, own, stride in reversed(list(zip(shape, chosen, strides, strict=True))):
        reach = reach if own == 1 else own * stride
        found.append(reach if size == 1 else 0 if own == 1 else stride)
    return found[::-1]
