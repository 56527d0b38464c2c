"""Average and max pooling, by a window's size or by the result's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from native_core.kit.axes import is_run
from native_core.kit.formats import is_channels_last, suggests_channels_last
from native_core.kit.plan import Context, Decline, Plan, View, contiguous_strides
from native_ops_image.plan import windows
from native_ops_image.plan.resample import backward, forward, spatial_shape
from native_ops_image.plan.windows import MAX_LENGTH, Dim
from native_ops_image.spec import BY_PADDED_TAPS, BY_TAPS

Sizes = Sequence[int]
Dims = Sequence[Dim | None]


def avg_pool(at: Context, x: View, *options: Any) -> Plan | Decline:
    return forward(at, x, _averaged(at, x, *options), _is_last(at, x))


def avg_pool_backward(at: Context, grad: View, x: View, *options: Any) -> Plan | Decline:
    return _gradient(at, grad, x, _averaged(at, x, *options))


def max_pool(at: Context, x: View, *options: Any) -> Plan | Decline:
    return forward(at, x, _strided(at, x, *options), _is_last(at, x), "largest")


def max_pool_backward(at: Context, grad: View, x: View, *arguments: Any) -> Plan | Decline:
    *options, indices = arguments
    return _gradient(at, grad, x, _strided(at, x, *options), indices)


def adaptive_avg_pool(at: Context, x: View, size: Sizes) -> Plan | Decline:
    return forward(at, x, _adaptive(at, x, size), _is_last(at, x))


def adaptive_max_pool(at: Context, x: View, size: Sizes) -> Plan | Decline:
    return forward(at, x, _adaptive(at, x, size), _is_last(at, x), "largest")


def adaptive_avg_pool_backward(
    at: Context, grad: View, x: View, indices: View | None = None
) -> Plan | Decline:
    return _gradient(at, grad, x, _adaptive(at, x, spatial_shape(at, grad)), indices)


adaptive_max_pool_backward = adaptive_avg_pool_backward


def _gradient(
    at: Context, grad: View, x: View, dims: Dims, indices: View | None = None
) -> Plan | Decline:
    dims = dims if x.dtype == grad.dtype else []
    return backward(at, grad, x.shape, dims, _is_last(at, x), indices)


def _is_last(at: Context, x: View) -> bool:
    """Whether aten's result is channels-last. Of three dims, only `max_pool3d` keeps the layout."""
    keeps_layout = "2d" in at.op or at.op.startswith("max_pool")
    has_batch = len(x.shape) == len(spatial_shape(at, x)) + 2
    plain = x._replace(strides=contiguous_strides(x.shape))
    if at.op == "_adaptive_avg_pool2d_backward" and is_channels_last(plain):
        return False  # aten makes it contiguous, and changes that only if it must
    return keeps_layout and has_batch and suggests_channels_last(x)


def _strided(
    at: Context,
    x: View,
    length: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    rounds_up: bool,
) -> Dims:
    """As in aten, one number stands for every dim, and no stride for the window's length."""
    sizes, options = spatial_shape(at, x), (length, stride or length, padding, dilation)
    if any(len(option) not in (1, len(sizes)) for option in options):
        return []
    if at.op.startswith("max_pool3d") and len(x.shape) == 4 and not is_run(x.shape, x.strides):
        return []  # aten has a layout of its own for some of these
    spread = (tuple(option) * (len(sizes) // len(option)) for option in options)
    return list(map(partial(windows.strided, rounds_up=rounds_up), sizes, *spread))


def _averaged(
    at: Context,
    x: View,
    length: Sizes,
    stride: Sizes,
    padding: Sizes,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Dims:
    found = _strided(at, x, length, stride, padding, [1], rounds_up)
    dims = [dim for dim in found if dim]
    if len(dims) < len(found) or not (divisor is None or 0 < divisor <= MAX_LENGTH):
        return []
    if len(dims) == 3 and any(dim.window.inputs < dim.window.length for dim in dims):
        return []  # which aten refuses, whatever the padding
    divisors = [divisor, 1, 1] if divisor else [BY_PADDED_TAPS if counts_padding else BY_TAPS] * 3
    return [
        dim._replace(window=dim.window._replace(divisor=own))
        for dim, own in zip(dims, divisors, strict=False)
    ]


def _adaptive(at: Context, x: View, size: Sizes) -> Dims:
    sizes = spatial_shape(at, x)
    return list(map(windows.adaptive, sizes, size)) if len(size) == len(sizes) else []
