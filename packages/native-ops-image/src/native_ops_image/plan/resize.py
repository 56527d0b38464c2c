"""The ops behind `F.interpolate`."""

from __future__ import annotations

from collections.abc import Sequence

from native_core.kit.formats import suggests_channels_last
from native_core.kit.plan import Context, Decline, Plan, View
from native_ops_image.plan import windows
from native_ops_image.plan.resample import backward, forward
from native_ops_image.plan.windows import Dim
from native_ops_image.spec import CUBIC, LINEAR, NEAREST

Sizes = Sequence[int]

# Their results are contiguous, whatever the layout of the gradient that they are given.
_CONTIGUOUS = (
    "upsample_nearest3d_backward",
    "_upsample_nearest_exact3d_backward",
    "upsample_bicubic2d_backward",
)


def nearest(at: Context, x: View, size: Sizes, *factors: float | None) -> Plan | Decline:
    return interpolate(at, x, size, False, *factors)


def nearest_backward(
    at: Context, grad: View, size: Sizes, shape: Sizes, *factors: float | None
) -> Plan | Decline:
    return interpolate_backward(at, grad, size, shape, False, *factors)


nearest_exact, nearest_exact_backward = nearest, nearest_backward


def interpolate(
    at: Context, x: View, size: Sizes, aligns: bool, *factors: float | None
) -> Plan | Decline:
    return forward(at, x, _dims(at, x.shape, size, aligns, factors), suggests_channels_last(x))


def interpolate_backward(
    at: Context, grad: View, size: Sizes, shape: Sizes, aligns: bool, *factors: float | None
) -> Plan | Decline:
    is_last = at.op not in _CONTIGUOUS and suggests_channels_last(grad)
    return backward(at, grad, shape, _dims(at, shape, size, aligns, factors), is_last)


def _dims(
    at: Context, shape: Sizes, size: Sizes, aligns: bool, factors: Sequence[float | None]
) -> list[Dim | None]:
    if not len(shape) - 2 == len(size) == len(factors) or any(n < 1 for n in shape):
        return []
    kind = NEAREST if "nearest" in at.op else CUBIC if "cubic" in at.op else LINEAR
    is_centred = "exact" in at.op if kind == NEAREST else not aligns
    dims = [
        windows.resized(kind, *numbers, is_centred, aligns)
        for numbers in zip(shape[2:], size, factors, strict=True)
    ]
    # aten then copies, so that an infinity does not meet its neighbours' weights of zero.
    return list(map(windows.unchanged, size)) if all(dims) and tuple(shape[2:]) == size else dims
