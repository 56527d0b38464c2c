"""aten's rules for the dtype, the shape and the strides of a result."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from native_core.kit.axes import by_stride, dense_strides, is_dense, is_run
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.formats import channels_last_strides, is_channels_last, suggests_channels_last
from native_core.kit.plan import View, contiguous_strides


def promoted(dtypes: Sequence[str]) -> str:
    """The dtype that these floating-point dtypes promote to."""
    widest = max(dtypes, key=ITEMSIZE.__getitem__)
    return "float32" if ITEMSIZE[widest] == 2 and len(set(dtypes)) > 1 else widest


def common_dtype(a: View, b: View) -> str:
    """A 0-dim tensor does not affect the dtype of a tensor with dims."""
    return promoted([view.dtype for view in (a, b) if view.shape] or [a.dtype, b.dtype])


def broadcast_shape(a: View, b: View) -> tuple[int, ...] | None:
    pairs = list(zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1))
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in reversed(pairs))


def broadcast_strides(view: View, shape: Sequence[int]) -> tuple[int, ...]:
    new = len(shape) - len(view.shape)
    dims = zip(view.shape, view.strides, shape[new:], strict=True)
    return *[0] * new, *(stride if size == full else 0 for size, stride, full in dims)


def elementwise_strides(a: View, b: View, shape: Sequence[int]) -> tuple[int, ...]:
    if a.shape == b.shape:  # these differ from the general rule only in dims of size 1
        if is_run(shape, a.strides) and is_run(shape, b.strides):
            return contiguous_strides(shape)
        if len(shape) == 4 and is_channels_last(a) and is_channels_last(b):
            return channels_last_strides(shape)
        if a.strides == b.strides and is_dense(a.shape, a.strides):
            return a.strides
    return dense_strides(shape, broadcast_strides(a, shape), broadcast_strides(b, shape))


def cat_strides(views: Sequence[View], shape: Sequence[int]) -> tuple[int, ...]:
    if all(map(suggests_channels_last, views)):
        return channels_last_strides(shape)
    return contiguous_strides(shape)


def may_overlap_itself(view: View) -> bool:
    reach = 0
    for axis in by_stride(view.shape, view.strides):
        if axis.stride <= reach:
            return True
        reach += (axis.size - 1) * axis.stride
    return False
