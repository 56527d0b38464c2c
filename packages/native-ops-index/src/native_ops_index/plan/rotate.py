"""`roll` and `flip`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import is_run, strides_like
from native_core.kit.integers import gcd, greatest
from native_core.kit.plan import (
    Allocate,
    Context,
    Decline,
    Launch,
    Output,
    Plan,
    View,
    contiguous_strides,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, reciprocal, table
from native_ops_index.plan.indexing import TOO_INTRICATE, TOO_LARGE, UNSUITED
from native_ops_index.spec import MAX_COUNT, NEST_DEPTHS, RotateSpec, Turn


class TurnedAxis(NamedTuple):
    size: int
    stride: int
    """In the input."""
    start: int = 0
    """The position of the input that a roll puts first."""
    is_flipped: bool = False


def roll(at: Context, x: View, shifts: Sequence[int], dims: Sequence[int]) -> Plan | Decline:
    shape, strides = x.shape, x.strides
    if not dims and is_run(shape, strides):  # as if it were flat
        shape, strides, dims = (x.numel,), (1,), [0]
    if not _are_valid(x, dims) or len(shifts) != len(dims):
        return UNSUITED
    starts = [0] * len(shape)
    for dim, shift in zip(dims, shifts, strict=True):
        starts[dim] = (starts[dim] - shift) % shape[dim]
    axes = list(map(TurnedAxis, shape, strides, starts))
    return _rotate(x, axes[::-1], contiguous_strides(x.shape))


def flip(at: Context, x: View, dims: Sequence[int]) -> Plan | Decline:
    if not _are_valid(x, dims) or len(flipped := {dim % len(x.shape) for dim in dims}) < len(dims):
        return UNSUITED
    strides = strides_like(x.shape, x.strides)
    order = sorted((d for d, size in enumerate(x.shape) if size != 1), key=strides.__getitem__)
    axes = [TurnedAxis(x.shape[dim], x.strides[dim], 0, dim in flipped) for dim in order]
    return _rotate(x, axes, strides)


def _are_valid(x: View, dims: Sequence[int]) -> bool:
    rank = len(x.shape)
    return bool(dims) and x.numel > 1 and all(-rank <= dim < rank for dim in dims)


def _merged(innermost_first: Sequence[TurnedAxis]) -> list[TurnedAxis]:
    """An axis absorbs the one inside it, unless that is rolled, or flipped the other way."""
    axes: list[TurnedAxis] = []
    for axis in (axis for axis in innermost_first if axis.size != 1):
        inner = axes[-1] if axes else None
        is_alike = inner and inner.start == 0 and inner.is_flipped == axis.is_flipped
        if inner and is_alike and axis.stride == inner.size * inner.stride:
            axes[-1] = inner._replace(size=inner.size * axis.size, start=inner.size * axis.start)
        else:
            axes.append(axis)
    return axes


def _rotate(
    x: View, innermost_first: Sequence[TurnedAxis], strides: Sequence[int]
) -> Plan | Decline:
    row, *rest = _merged(innermost_first)
    if len(rest) >= NEST_DEPTHS[-1]:
        return TOO_INTRICATE
    piece_bytes = x.itemsize
    if row.stride == 1:
        elements = gcd(row.size, row.start, *(axis.stride for axis in rest))
        piece_bytes = gcd(elements * x.itemsize, x.align, VECTOR_BYTES)
    if row.is_flipped and piece_bytes < 4:
        piece_bytes = x.itemsize

    width = piece_bytes // x.itemsize
    axes = [
        row._replace(size=row.size // width, stride=row.stride * width, start=row.start // width),
        *rest,
    ]
    count = prod(axis.size for axis in axes)
    if greatest(count, *(axis.stride * x.itemsize for axis in axes)) > MAX_COUNT:
        return TOO_LARGE
    depth = next(depth for depth in NEST_DEPTHS if len(axes) <= depth)
    turns = [_turn(axis, x.itemsize) for axis in (*axes, *[TurnedAxis(1, 0)] * (depth - len(axes)))]
    spec = RotateSpec(depth, piece_bytes, x.itemsize if row.is_flipped else piece_bytes)
    launch = Launch(spec, [x, Output(0), count, table(*turns)])
    return Plan("rotate", [Allocate(x.shape, x.dtype, strides)], [launch])


def _turn(axis: TurnedAxis, itemsize: int) -> Turn:
    start, step = (axis.size - 1, -1) if axis.is_flipped else (axis.start, 1)
    return Turn(axis.size, *reciprocal(axis.size), axis.stride * itemsize, start, step)
