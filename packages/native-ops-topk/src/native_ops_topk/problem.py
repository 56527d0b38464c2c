"""A top-k call reduced to what a plan needs: rows of n elements, and where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.plugin import Decline

ITEMSIZES = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}


class Axis(NamedTuple):
    """A dim along which rows follow one another. Strides count elements."""

    size: int
    stride: int
    out_stride: int


class Problem(NamedTuple):
    dtype: str
    n: int
    k: int
    largest: bool
    sorted: bool
    stride: int
    """Between the elements of a row, in the input."""
    out_stride: int
    """The same in the outputs, which are contiguous, as aten's are."""
    batch: tuple[Axis, ...]
    """The other dims, outermost first, merged where both input and outputs allow it."""
    align: int
    """The largest power of two, up to 16, that divides the input's address."""

    @property
    def rows(self) -> int:
        return prod(axis.size for axis in self.batch)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]


def describe_problem(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: str,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    align: int = 16,
) -> Problem | Decline:
    """Declines whatever aten should reject or has no work for."""
    if dtype not in ITEMSIZES:
        return Decline(f"{dtype} is not supported")
    if not shape:
        return Decline("the input is a scalar")
    if not -len(shape) <= dim < len(shape):
        return Decline("dim is out of range")
    dim %= len(shape)
    if not 0 <= k <= shape[dim]:
        return Decline("k is out of range")
    if k == 0 or 0 in shape:
        return Decline("the result is empty")
    if align < ITEMSIZES[dtype]:
        return Decline("the elements are misaligned")

    out_shape = output_shape(shape, k, dim)
    axes = [
        Axis(*axis, prod(out_shape[d + 1 :]))
        for d, axis in enumerate(zip(shape, strides, strict=True))
    ]
    n, stride, out_stride = axes.pop(dim)
    stride = stride if n > 1 else 1
    return Problem(dtype, n, k, largest, sorted, stride, out_stride, _merged(axes), align)


def output_shape(shape: Sequence[int], k: int, dim: int) -> tuple[int, ...]:
    return tuple(k if d == dim % len(shape) else size for d, size in enumerate(shape))


def _merged(axes: list[Axis]) -> tuple[Axis, ...]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1][1:] == (axis.size * axis.stride, axis.size * axis.out_stride):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return tuple(merged)
