"""The calls that we could take but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_cutedsl.device import Device
from native_ops_reductions.layout import Layout
from native_ops_reductions.recipes import Recipe

# The data-centre chips. The others run float64 at a 32nd or a 64th of float32's rate.
_FAST_FLOAT64 = (80, 90, 100)


def why_not_faster(recipe: Recipe, layout: Layout, device: Device) -> str | None:
    widened = recipe.acc == "float64" and recipe.source != "float64"
    if widened and device.capability not in _FAST_FLOAT64:
        return "float64 accumulation is slow on this GPU"
    return None
