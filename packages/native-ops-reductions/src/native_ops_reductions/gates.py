"""The calls that we could take but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.device import Device
from native_ops_reductions.layout import Layout
from native_ops_reductions.recipes import Recipe
from native_ops_reductions.tiling import Tiling

# The data-centre chips. The others run float64 at a 32nd or a 64th of float32's rate.
_FAST_FLOAT64 = (80, 90, 100)

# On rows this long and inputs under this size, a plain reduction gains a few microseconds on the
# GPU, which is no more than taking the call costs the host.
_LONG_ROW, _WORTHWHILE_BYTES = 200, 16 * 1024 * 1024


def why_not_faster(recipe: Recipe, layout: Layout, tiling: Tiling, device: Device) -> str | None:
    widened = recipe.acc == "float64" and recipe.source != "float64"
    if widened and device.capability not in _FAST_FLOAT64:
        return "float64 accumulation is slow on this GPU"
    if recipe.parameter == "p":
        return "a norm of this order is bound by `pow`, as aten's is"

    itemsize, across, along = ITEMSIZE[recipe.source], layout.kept[0], layout.reduced[0]
    # aten casts and counts in passes of their own, and calls `pow` for orders above two.
    costly = (
        recipe.cast or recipe.trait == "CountNonzeroOps" or dict(recipe.options).get("p", 0) > 2
    )
    plain = recipe.fields == 1 and not costly
    if plain and recipe.source in FLOATS and along.stride == 1 and along.size >= _LONG_ROW:
        if layout.count * layout.outputs * itemsize < _WORTHWHILE_BYTES:
            return "too small to gain, on rows this long"

    if tiling.family != "columns":
        return None
    if across.place != 1 and layout.count < 16:
        return "short columns with transposed results are bound by scattered writes, as in aten"
    # Each thread of a warp then reads its own cache line. aten does that too at other widths.
    if plain and across.size == 4 and itemsize <= 4 and len(layout.kept) > 1 and tiling.lanes <= 8:
        return "aten is faster on many narrow groups of four columns"
    return None
