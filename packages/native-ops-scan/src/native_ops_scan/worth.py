"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from math import prod

from native_core.kit.axes import is_run
from native_core.kit.plan import Decline, View
from native_cutedsl.device import Device
from native_cutedsl.primitives.tiles import Access
from native_ops_scan.spec import Recipe

_SMALL = Decline("too small to gain, in this shape")
_NEAR_THE_FLOOR = Decline("aten is near the memory floor in this shape")


def no_gain(recipe: Recipe, x: View, dim: int, access: Access, device: Device) -> Decline | None:
    if recipe.source != recipe.result or not is_run(x.shape, x.strides):
        return None  # aten would make a copy first
    length, inner = x.shape[dim], prod(x.shape[dim + 1 :])
    is_wide = x.itemsize >= 4
    if x.numel == length:  # aten has a chain of its own, which does not mind alignment
        has_chain = recipe.kind in ("cumsum", "cumprod") and is_wide and length > 1 << 19
        is_quicker = access == "single" or recipe.words > 2
        return _NEAR_THE_FLOOR if has_chain and is_quicker else None
    if inner == 1:
        return _SMALL if length <= 128 and x.numel < 1 << 17 else None

    # Here aten gives each column a thread, which is quick if they are short, or fill the GPU.
    if length <= 8 and x.numel < 1 << 17:
        return _SMALL
    if length <= 8 and inner >= 32 and (is_wide or access == "single"):
        return _NEAR_THE_FLOOR
    fills = inner >= 32 and x.numel // length >= 384 * device.sms
    if fills and (x.itemsize == 8 or (is_wide and access == "single")):
        return _NEAR_THE_FLOOR
    return None
