"""The first step of both vendors' plans: a call as rows of n elements, and where they lie."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, along
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Allocate, Decline, Trivial, View, contiguous_strides

NO_AXIS = Axis(1, (0, 0))


class Problem(NamedTuple):
    dtype: str
    n: int
    k: int
    largest: bool
    sorted: bool
    stride: int
    """Elements between neighbours of a row, in the input."""
    out_stride: int
    """The same in the outputs, which are contiguous, as aten's are."""
    batch: tuple[Axis, ...]
    """The other dims, innermost first, merged where both input and outputs allow it."""
    rows: int
    out_shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def outputs(self) -> list[Allocate]:
        """The values and the indices, which every kernel stores one at a time."""
        return [Allocate(self.out_shape, dtype, align=1) for dtype in (self.dtype, "int64")]


def describe_problem(
    x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Problem | Decline:
    """Declines whatever aten should reject or has no work for."""
    shape = x.shape
    if not shape:
        return Decline(Trivial("the input is a scalar"))
    if not -len(shape) <= dim < len(shape):
        return Decline("dim is out of range")
    dim %= len(shape)
    if not 0 <= k <= shape[dim]:
        return Decline("k is out of range")
    out_shape = (*shape[:dim], k, *shape[dim + 1 :])
    if prod(out_shape) == 0:
        return Decline(Trivial("the result is empty"))

    row, batch = along(dim, shape, x.strides, contiguous_strides(out_shape))
    strides = row.stride if row.size > 1 else 1, row.out_stride
    rows = prod(axis.size for axis in batch)
    return Problem(x.dtype, row.size, k, largest, sorted, *strides, batch, rows, out_shape)
