"""The calls that we could take but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.plan import Context, Decline, View
from native_ops_reductions.plan.layout import Layout
from native_ops_reductions.spec import Recipe
from native_ops_reductions.tiling import Tiling, column_width

# On rows this long and inputs under this size, a plain reduction gains a few microseconds on the
# GPU, which is no more than taking the call costs the host.
_LONG_ROW, _WORTHWHILE_BYTES = 200, 16 * 1024 * 1024
# On float32 rows of these lengths we gain a few percent from memory, and lose more than that if
# the input is still in the L2 cache, as one that the last op wrote may be.
_USUAL_ROWS, _CACHED_BYTES = (512, 8192), 56 * 1024 * 1024


def no_gain(recipe: Recipe, layout: Layout) -> Decline | None:
    """Asked before a tiling is chosen, so that the gate's recording of a decline is short."""
    if recipe.parameter == "p":
        return Decline("a norm of this order is bound by `pow`, as aten's is")

    along = layout.reduced[0]
    if _is_plain(recipe) and recipe.source in FLOATS and along.stride == 1:
        nbytes = layout.count * layout.outputs * ITEMSIZE[recipe.source]
        if nbytes < _WORTHWHILE_BYTES and along.size >= _LONG_ROW:
            return Decline("too small to gain, on rows this long")
        if recipe.source == "float32" and len(layout.reduced) == 1:
            if _USUAL_ROWS[0] <= along.size <= _USUAL_ROWS[1] and nbytes < _CACHED_BYTES:
                return Decline("aten is as quick on rows of this length that fit the L2 cache")
    if _repeats_elements(layout) and not (_costs_aten_more(recipe) or _is_copied_by_aten(recipe)):
        if not _gains_on_repeats(recipe, layout):
            return Decline("the view repeats its elements, which aten too reads from the caches")
    return None


def no_gain_on_tiling(recipe: Recipe, layout: Layout, tiling: Tiling, align: int) -> Decline | None:
    traversal, width = tiling.traversal, column_width(layout, ITEMSIZE[recipe.source], align)
    if traversal.family != "columns":
        reason = "columns under more than two nested loops would be read as rows"
        return Decline(reason) if width else None
    if traversal.width < width and _is_plain(recipe) and not _is_copied_by_aten(recipe):
        return Decline(
            "aten reads several of these columns in one load, and our kernel for them does not"
        )
    across = layout.kept[0]
    if across.out_stride != 1 and layout.count < 16:
        return Decline(
            "short columns with transposed results are bound by scattered writes, as in aten"
        )
    if recipe.trait == "ProdOps" and recipe.compensated:
        if traversal.width == 1 and layout.outputs >= 1024:
            return Decline("a compensated product of many unaligned columns is bound by arithmetic")
    # Each thread of a warp then reads its own cache line. aten does that too at other widths.
    if _is_plain(recipe) and len(layout.kept) > 1 and ITEMSIZE[recipe.source] <= 4:
        if across.size == 4 and tiling.lanes <= 8:
            return Decline("aten is faster on many narrow groups of four columns")
    return None


def _repeats_elements(layout: Layout) -> bool:
    """Whether the view reads each element at least twice, as `expand` and `unfold` can."""
    axes = layout.kept + layout.reduced
    reach = 1 + sum((axis.size - 1) * axis.stride for axis in axes)
    return 2 * reach <= layout.count * layout.outputs


def _gains_on_repeats(recipe: Recipe, layout: Layout) -> bool:
    """Neither kernel waits for memory, so the one with fewer instructions for an element wins."""
    along, across, is_wide = layout.reduced[0], layout.kept[0], ITEMSIZE[recipe.source] == 8
    if recipe.fields > 1:  # aten keeps up only on many rows of middling length, or of wide types
        is_middling = (1 if is_wide else 16) <= layout.count <= 256
        return layout.outputs < 1 << 15 or not is_middling or (layout.count >= 80 and not is_wide)
    if layout.count * layout.outputs < 1 << 23:
        return False
    if along.stride == 0:  # every load is of one element, and aten's are as wide as ours
        return ITEMSIZE[recipe.source] <= 2 or layout.outputs >= 1 << 15
    if along.stride == 1:  # overlapping windows are not aligned, which short ones cannot hide
        is_window = across.stride == 1 and recipe.source in FLOATS
        return layout.count >= (2048 if is_window else 128)
    return layout.count >= 64 and not is_wide


def _is_copied_by_aten(recipe: Recipe) -> bool:
    """It widens integers in a pass of its own, before it adds or multiplies them."""
    is_widened = recipe.source not in FLOATS and recipe.trait in ("SumOps", "ProdOps")
    return is_widened and recipe.source != recipe.results[0]


def _is_plain(recipe: Recipe) -> bool:
    return recipe.fields == 1 and not _costs_aten_more(recipe)


def _costs_aten_more(recipe: Recipe) -> bool:
    """aten casts, counts and exponentiates in separate passes, and calls `pow` above order two."""
    in_passes = recipe.cast or recipe.trait in ("CountNonzeroOps", "LogSumExpOps")
    return bool(in_passes or dict(recipe.options).get("p", 0) > 2)


def keeps(at: Context, x: View, dim: int | None = None, keepdim: bool = False) -> bool:
    """Under `torch.compile`, for the ops that give indices. Inductor does not split their rows over
    blocks as it does a sum's, so a few long rows leave most of the GPU idle."""
    if dim is None and at.op in ("max", "min"):  # which give no index
        return False
    length = x.numel if dim is None else x.shape[dim]
    return bool(length >= 1 << 15 and x.numel <= length * at.device.sms)
