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
from native_ops_norm.plans.layout import Layout
from native_ops_norm.plans.operands import Norm
from native_ops_norm.plans.rows import WARP
from native_ops_norm.spec import GradientsSpec, Recipe, TotalsSpec

# A block has at least so many threads, which share the work of adding up its teams' sums.
_LEAST_THREADS = 256
# Where blocks share a row, one takes up to so many rows, in so many turns. It then writes the
# totals of its columns itself, which spares a small call a launch.
_FEW_ROWS, _FEW_TURNS = 1024, 16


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
    """The number of rows may choose the lanes only if no input's gradient is computed."""
    each = slots_of(width) * width
    lanes = ceil_div(length, each)
    if not whole:  # narrow teams spread even a few rows over the GPU, and leave few partial sums
        narrow = GRADIENT_THREADS * _FEW_TURNS // _FEW_ROWS
        lanes = least(lanes, narrow if rows <= _FEW_ROWS else WARP)
    lanes = round_up(lanes, WARP) if lanes > WARP else power_above(lanes)
    across = ceil_div(length, lanes * each)

    teams = greatest(_LEAST_THREADS // lanes, 1)
    if has_totals:  # every block leaves partial sums, so there are few large ones
        wanted = ceil_div(rows, device.sms) if whole else rows
        teams = least(greatest(teams, wanted), GRADIENT_THREADS // lanes)
    threads = round_up(teams * lanes, WARP)
    turns = ceil_div(rows, threads // lanes)
    resident = device.sms * (GRADIENT_THREADS // threads)  # they take all the registers
    if not whole:  # two waves even out the blocks of a row, which seldom divide the SMs
        down = least(ceil_div(2 * resident, across), (turns - 1) // (_FEW_TURNS // 2))
    elif has_totals:  # as few as end equally soon
        down = ceil_div(turns, ceil_div(turns, resident)) if turns > 2 else 1
    else:
        down = least(turns, resident)
    return Tiling(lanes, threads, across, greatest(down, 1))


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

    has_partials = any(totals) and down > 1
    partials = steps.scratch([down, recipe.parameters, length]) if has_partials else None
    inputs = [source.reference for source in layout.sources]
    tensors = [*inputs, norm.parameters[0], norm.mean, norm.rstd, result, partials]
    spec = GradientsSpec(recipe, width, slots_of(width), whole, steps.device.can_overlap)
    direct = (*(() if partials else totals), None, None)[:2]  # a lone block's sums are the totals
    steps.launches.append(Launch(spec, [*tensors, *direct, table(grid)]))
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
