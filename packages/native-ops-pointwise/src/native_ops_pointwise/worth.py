"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import Axis
from native_core.kit.plan import Decline
from native_ops_pointwise.spec import FlatSpec, TilesSpec
from native_ops_pointwise.tiling import padding


def no_gain(spec: FlatSpec | TilesSpec, axes: Sequence[Axis]) -> Decline | None:
    recipe = spec.recipe
    if recipe.sources == ("float32",) and recipe.itemsizes[-1] == 2:
        if len(axes) == 1 and axes[0].strides == (1, 1):
            return Decline("aten is at the memory floor on a contiguous cast to a half type")
    if isinstance(spec, TilesSpec) and "single" in spec.accesses:
        is_arithmetic = recipe.kind != "copy"
        if prod(axis.size for axis in axes) < (1 << 22 if is_arithmetic else 1 << 21):
            return Decline("too small to gain, in this layout")
        if padding(recipe, axes) > (180 if is_arithmetic else 300):
            return Decline("its dims would leave our tiles too empty")
    return None
