"""`embedding_bag`."""

from __future__ import annotations

from native_core.kit.integers import ceil_div, gcd, greatest
from native_core.kit.plan import Allocate, Context, Decline, Launch, Output, Plan, View
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_index import worth
from native_ops_index.plan.indexing import INDEX_DTYPES, TOO_LARGE, UNSUITED
from native_ops_index.spec import MAX_COUNT, BagSizes, BagsSpec

SUM, MEAN, MAX = range(3)


def embedding_bag(
    at: Context,
    x: View,
    indices: View,
    offsets: View,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: View | None,
    has_last_offset: bool,
    padding: int,
) -> Plan | Decline:
    if mode not in (SUM, MEAN):
        return Decline("the mode `max` is not supported")
    dtype, lists = indices.dtype, (indices, offsets)
    if dtype not in INDEX_DTYPES or any(v.strides != (1,) or v.dtype != dtype for v in lists):
        return Decline("the indices and offsets are not contiguous lists of one integer type")
    if weights and (mode != SUM or not has_one_for_each(weights, indices, x.dtype)):
        return UNSUITED
    bags = offsets.shape[0] - has_last_offset
    if len(x.shape) != 2 or x.numel == 0 or indices.numel == 0 or bags < 1:
        return UNSUITED
    if x.shape[1] > 1 and x.strides[1] != 1:
        return Decline("the table's rows are not contiguous")
    if not at.force and indices.numel * x.shape[1] < worth.FEWEST_MOVED:
        return worth.SMALL

    row_bytes, row_stride = x.shape[1] * x.itemsize, x.strides[0] * x.itemsize
    piece_bytes = gcd(row_bytes, row_stride, x.align, VECTOR_BYTES)
    pieces = ceil_div(row_bytes, piece_bytes)
    weight_stride = weights.strides[0] * x.itemsize if weights else 0
    counts = bags, offsets.shape[0], indices.shape[0], x.shape[0]
    sizes = BagSizes(*counts, row_stride, weight_stride, greatest(padding, -1), int(mode == MEAN))
    if greatest(bags * pieces, indices.shape[0] + pieces, *sizes) > MAX_COUNT:
        return TOO_LARGE
    # Each index's bag, each bag's size, and the places of maxima, of which there are none.
    saved = [Allocate(shape, dtype) for shape in (indices.shape, offsets.shape, [0])]
    tensors = x, indices, offsets, weights, *map(Output, range(3))
    launch = Launch(
        BagsSpec(x.dtype, piece_bytes, dtype), [*tensors, table(sizes, Level.of(pieces))]
    )
    return Plan("bags", [Allocate([bags, x.shape[1]], x.dtype), *saved], [launch])


def has_one_for_each(weights: View, indices: View, dtype: str) -> bool:
    fits = len(weights.shape) == 1 and weights.strides[0] * weights.itemsize <= MAX_COUNT
    return fits and weights.shape == indices.shape and weights.dtype == dtype
