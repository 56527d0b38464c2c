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


def broadcast_shape(*views: View) -> tuple[int, ...] | None:
    shape: list[int] = []
    for sizes in zip_longest(*(reversed(view.shape) for view in views), fillvalue=1):
        full = next((size for size in sizes if size != 1), 1)
        if any(size != full and size != 1 for size in sizes):
            return None
        shape.insert(0, full)
    return tuple(shape)


def broadcast_strides(view: View, shape: Sequence[int]) -> tuple[int, ...]:
    new = len(shape) - len(view.shape)
    dims = zip(view.shape, view.strides, shape[new:], strict=True)
    return *[0] * new, *(stride if size == full else 0 for size, stride, full in dims)


def elementwise_strides(views: Sequence[View], shape: Sequence[int]) -> tuple[int, ...]:
    first, *others = views
    if all(view.shape == first.shape for view in others):
        # These differ from the general rule only in dims of size 1.
        if all(is_run(shape, view.strides) for view in views):
            return contiguous_strides(shape)
        if len(shape) == 4 and all(map(is_channels_last, views)):
            return channels_last_strides(shape)
        if all(view.strides == first.strides for view in others) and is_dense(*first[:2]):
            return first.strides
    return dense_strides(shape, *(broadcast_strides(view, shape) for view in views))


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
