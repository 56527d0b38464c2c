"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import Axis
from native_core.kit.kernels import Spec
from native_core.kit.plan import Decline
from native_ops_pointwise.ops import SMALLEST
from native_ops_pointwise.spec import MAX_INPUTS, FlatSpec, PartsSpec, TilesSpec
from native_ops_pointwise.tiling import padding

_FEW_TILES = Decline("too small to gain, in this layout")


def has_short_rows(run_bytes: int, parts: int) -> bool:
    """For a `cat` of contiguous parts. aten writes one part after another, and so each sector of
    such a result several times. The gate's screen lets through rows of up to 64 bytes."""
    return parts > 1 and run_bytes <= 32


def no_gain_on_fused_cat(spec: Spec, run: int, repeats: bool) -> Decline | None:
    """`run` is the elements that a part gives the result at a time, on average."""
    if not isinstance(spec, FlatSpec) or spec.width > 1:
        return None
    if spec.rank > 4:
        return Decline("with so many dims, finding each single element costs more than in aten")
    if isinstance(spec, PartsSpec) and (run > 32 or repeats):
        return Decline("choosing each single element's part pays only where aten's runs are short")
    return None


def no_gain_on_parts(launches: int, elements: int) -> Decline | None:
    """For a `cat` that takes a launch for each part, where aten needs only one."""
    if launches > 1 and elements < launches << 21:
        return Decline("its parts are too small to pay for a launch each")
    return None


def no_gain_on_part(spec: Spec, parts: int, elements: int) -> Decline | None:
    """For one launch of a `cat` of `parts` tensors, whose result has `elements` elements."""
    if not isinstance(spec, TilesSpec):  # separate launches each fill only part of a cache line
        return Decline("aten joins so many parts as quickly") if parts > MAX_INPUTS else None
    if spec.accesses[-1] == "single":
        return Decline("its parts are transposed, and would be written out of line")
    return _FEW_TILES if elements < SMALLEST else None


def no_gain(spec: Spec, axes: Sequence[Axis]) -> Decline | None:
    if not isinstance(spec, TilesSpec):
        return None
    elements = prod(axis.size for axis in axes)
    if elements < SMALLEST:
        return _FEW_TILES
    if "single" not in spec.accesses:
        return None
    is_arithmetic = spec.recipe.kind != "copy"
    keeps_rows = spec.accesses[-1] == "single" and all(stride == 1 for stride in axes[0].strides)
    if keeps_rows and (is_arithmetic or axes[0].size < 8):
        return Decline("it reorders short, unaligned rows, which our tiles write out of line")
    if is_arithmetic and elements < 1 << 22:
        return _FEW_TILES
    if padding(spec.recipe, axes) > (180 if is_arithmetic else 250):
        return Decline("its dims would leave our tiles too empty")
    is_narrow = set(spec.accesses) == {"single"} and max(spec.recipe.itemsizes) == 2
    if is_arithmetic and is_narrow and axes[0].size < 32:
        return Decline("on rows this short, aten's caches transpose as well as we do")
    return None
