"""The launches of the `gradients` and `totals` kernels."""

from __future__ import annotations

from collections.abc import Sequence

from native_core.kit.integers import ceil_div, greatest, least, power_above, power_below
from native_core.kit.plan import Launch, Reference, Scratch
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import Level, table
from native_ops_norm.plan.layout import Layout
from native_ops_norm.plan.operands import Norm
from native_ops_norm.spec import (
    TOTAL_THREADS,
    GradientGrid,
    GradientsSpec,
    Recipe,
    TotalGrid,
    TotalsSpec,
)
from native_ops_norm.tiling import gradients_tiling, gradients_unroll


def add_gradients(
    steps: Steps,
    recipe: Recipe,
    layout: Layout,
    width: int,
    norm: Norm,
    result: Reference | None,
    totals: Sequence[Reference | None],
) -> None:
    """With a `result`, a block must see whole rows."""
    rows, length, whole = layout.rows, layout.length, result is not None
    transposes = layout.step > 1
    frozen = width > 1 and not (any(totals) or transposes)
    unroll, overlap = gradients_unroll(width), steps.device.can_overlap
    spec = GradientsSpec(recipe, width, unroll, whole, overlap, frozen, transposes)
    lanes, threads, across, down = gradients_tiling(
        spec, length, rows, any(totals) or transposes, steps.device
    )
    first, second = (
        s * recipe.itemsize for s in (layout.axes[0].strides if layout.axes else (0, 0))
    )
    grid = GradientGrid(rows, length, first, second, threads, lanes, across, down)
    side_by_side = Level.of(1)
    if transposes:
        strides = layout.axes[-1].strides[-1], layout.step
        side_by_side = Level.of(layout.axes[0].size, *(s * recipe.itemsize for s in strides))

    has_partials = any(totals) and down > 1
    partials = steps.scratch([down, recipe.parameters, length]) if has_partials else None
    inputs = [source.reference for source in layout.sources]
    tensors = [*inputs, norm.parameters[0], norm.mean, norm.rstd, result, partials]
    direct = (*(() if partials else totals), None, None)[:2]  # a lone block's sums are the totals
    steps.launches.append(Launch(spec, [*tensors, *direct, table(grid, side_by_side)]))
    steps.names.append("gradients")
    if partials:
        add_totals(steps, recipe, partials, down, length, totals)


def add_totals(
    steps: Steps,
    recipe: Recipe,
    partials: Scratch,
    parts: int,
    columns: int,
    totals: Sequence[Reference | None],
) -> None:
    # A thread adds up to 8 partial sums, unless a block would then read less than a sector of each.
    slices = least(power_above(ceil_div(parts, 8)), TOTAL_THREADS)
    lanes = greatest(TOTAL_THREADS // slices, least(power_below(columns // 32), 8))
    spec = TotalsSpec(recipe.source, recipe.parameters, steps.device.can_overlap)
    grid = TotalGrid(parts, columns, lanes.bit_length() - 1)
    steps.launches.append(Launch(spec, [partials, *(*totals, None)[:2], table(grid)]))
