"""How the `gradients` and `totals` kernels' work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.integers import ceil_div, greatest, least, power_above, power_below, round_up
from native_core.kit.plan import Launch, Reference, Scratch
from native_core.kit.steps import Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import table
from native_ops_norm.geometry import GRADIENT_THREADS, TOTAL_THREADS, GradientGrid, TotalGrid
from native_ops_norm.plans.operands import Norm
from native_ops_norm.plans.rows import WARP, Layout
from native_ops_norm.spec import GradientsSpec, Recipe, TotalsSpec


class Tiling(NamedTuple):
    lanes: int
    """Threads that share a row. With the width, it fixes the order of that row's additions."""
    threads: int
    across: int
    """Blocks that share a row."""
    down: int
    """Blocks that take the rows in turn."""


def slots_of(width: int) -> int:
    """The most that spill no registers, which would cost a third of the speed."""
    return {1: 8, 4: 3, 8: 2}[width]


def sees_whole_rows(length: int, width: int) -> bool:
    return length <= GRADIENT_THREADS * slots_of(width) * width


def choose_tiling(
    width: int, length: int, rows: int, whole: bool, has_totals: bool, device: Device
) -> Tiling:
    each = slots_of(width) * width
    lanes = ceil_div(length, each)
    if not whole:
        lanes = least(lanes, 256)
    lanes = round_up(lanes, WARP) if lanes > WARP else power_above(lanes)
    across = ceil_div(length, lanes * each)
    # Each block leaves partial sums, so an SM has one, whose threads take all its registers.
    columns = greatest(device.sms // across, 1)
    teams = least(GRADIENT_THREADS // lanes if across == 1 else 1, ceil_div(rows, columns))
    threads = round_up(teams * lanes, WARP)
    resident = columns if across == 1 else device.sms * (GRADIENT_THREADS // threads) // across
    down = least(greatest(resident, 1), ceil_div(rows, threads // lanes))
    return Tiling(lanes, threads, across, down)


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
    lanes, threads, across, down = choose_tiling(
        width, length, rows, whole, any(totals), steps.device
    )
    first, second = (
        s * recipe.itemsize for s in (layout.axes[0].strides if layout.axes else (0, 0))
    )
    grid = GradientGrid(rows, length, first, second, threads, lanes, across, down)

    partials = steps.scratch([down, recipe.parameters, length]) if any(totals) else None
    inputs = [source.reference for source in layout.sources]
    tensors = [*inputs, norm.parameters[0], norm.mean, norm.rstd, result, partials]
    spec = GradientsSpec(recipe, width, slots_of(width), whole, steps.device.can_overlap)
    steps.launches.append(Launch(spec, [*tensors, table(grid)]))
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
    # A thread takes one batch of parts, unless a block would then read less than a sector of each.
    slices = least(power_above(ceil_div(parts, 8)), TOTAL_THREADS)
    lanes = greatest(TOTAL_THREADS // slices, least(power_below(columns // 32), 8))
    spec = TotalsSpec(recipe.source, recipe.parameters, steps.device.can_overlap)
    grid = TotalGrid(parts, columns, lanes.bit_length() - 1)
    steps.launches.append(Launch(spec, [partials, *(*totals, None)[:2], table(grid)]))
