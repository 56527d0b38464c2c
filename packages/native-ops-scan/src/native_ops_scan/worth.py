"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from math import prod

from native_core.kit.axes import is_run
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, Decline, View
from native_cutedsl.device import Device
from native_cutedsl.primitives.tiles import Access
from native_ops_scan.spec import Recipe

_SMALL = Decline("too small to gain, in this shape")
_NEAR_THE_FLOOR = Decline("aten is near the memory floor in this shape")


def no_gain(
    recipe: Recipe, x: View, dim: int, access: Access, padding: int, device: Device
) -> Decline | None:
    """`padding` is the number of elements that our tiles cover, in percent of the tensor's."""
    length, inner = x.shape[dim], prod(x.shape[dim + 1 :])
    if recipe.kind == "logcumsumexp" and recipe.result == "float64" and inner > 1:
        if length <= 24 or x.numel // length >= 120 * device.sms:
            return Decline("float64 arithmetic bounds it, and a tree does more than aten's loop")
    if recipe.source != recipe.result or not is_run(x.shape, x.strides):
        return None  # aten would make a copy first
    if access == "single" and x.numel < 1 << 18 and length <= (4096 if inner == 1 else 32):
        return _SMALL  # the host bounds such a call, and this kernel has the most parameters
    is_wide, is_sum = x.itemsize >= 4, recipe.kind == "cumsum"
    if x.numel == length:  # aten has a chain of its own, which does not mind alignment
        if not is_wide or recipe.kind not in ("cumsum", "cumprod"):
            return None
        is_quicker = not is_sum or x.dtype != "float32" or access == "single"
        return _NEAR_THE_FLOOR if is_quicker else _SMALL if 4096 < length < 1 << 19 else None
    if inner == 1:
        return _SMALL if length <= 128 and x.numel < 1 << 17 else None

    # Here aten gives each column a thread, which is quick if they are short, or fill the GPU.
    if length <= 8 and x.numel < 1 << 17:
        return _SMALL
    if inner < 32:
        return None
    if length <= 8 and (is_wide or access == "single" or x.numel < 1 << 22):
        return _NEAR_THE_FLOOR
    step = x.numel // length * sum(ITEMSIZE[dtype] for dtype in (x.dtype, *recipe.outputs))
    fills_the_gpu = step >= 2400 * device.sms
    if is_sum and not is_wide:  # aten moves single narrow elements, so only padding can beat us
        if access == "single":
            is_padded = padding > 125 and (fills_the_gpu or length <= 16)
        else:
            is_padded = padding > 130 and length < 12
        return _NEAR_THE_FLOOR if is_padded else None
    if not fills_the_gpu:
        return None
    return _NEAR_THE_FLOOR if x.itemsize == 8 or access == "single" or padding > 130 else None


def keeps(at: Context, x: View, dim: int, *, dtype: str | None = None) -> bool:
    """Under `torch.compile`. Inductor is near the floor on short rows, and fuses them. It falls
    behind on a vocabulary, and far behind on long columns or with a costly operator."""
    is_column = prod(x.shape[dim % len(x.shape) + 1 :]) > 1
    return x.shape[dim] >= (1 << 10 if is_column or at.op == "logcumsumexp" else 1 << 15)
