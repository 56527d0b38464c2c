"""The launch of the `rows` kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.integers import (
    ceil_div,
    greatest,
    least,
    power_above,
    power_below,
    round_up,
)
from native_core.kit.plan import Launch, Reference, View, Zero
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import (
    LEVELS,
    VECTOR_BYTES,
    Level,
    levels_of,
    table,
)
from native_ops_norm.plan.layout import Layout, lay_out, transposed
from native_ops_norm.plan.operands import Norm
from native_ops_norm.spec import (
    COUNTER_BYTES,
    SUMMARY_BYTES,
    ChannelGrid,
    Finish,
    Recipe,
    RowGrid,
    RowsSpec,
)
from native_ops_norm.tiling import TRANSPOSED_THREADS, WARP, RowsTiling, rows_tiling, team_threads


class Channels(NamedTuple):
    """A group norm's channels."""

    grid: ChannelGrid = ChannelGrid()
    size: int = 1
    partials: Reference | None = None


def add_rows(
    steps: Steps,
    recipe: Recipe,
    layout: Layout,
    tiling: RowsTiling,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
    channels: Channels = Channels(),  # noqa: B008
) -> None:
    grid = _grid(recipe, layout, tiling, norm.is_safe)
    summaries = None
    if tiling.finish == "split":
        summaries = steps.scratch([grid.blocks * SUMMARY_BYTES], "uint8")
    elif tiling.finish == "waves":
        nbytes = grid.blocks * SUMMARY_BYTES + (grid.rows + 1) * COUNTER_BYTES
        steps.launches.append(Zero(summaries := steps.scratch([nbytes], "uint8")))
    levels = levels_of(layout.axes, recipe.itemsize, recipe.itemsize)
    chunk = Level.of(tiling.chunk, layout.step * recipe.itemsize)
    sizes = table(grid, channels.grid, Level.of(channels.size), chunk, *levels)
    inputs = [layout.sources[0].reference, layout.sources[-1].reference]
    tensors = [*inputs, *norm.parameters, norm.mean, norm.rstd, result, channels.partials]
    overlap = is_followed(recipe, tiling.finish) and steps.device.can_overlap
    spec = RowsSpec(recipe, tiling.width, tiling.finish, overlap, tiling.streams, layout.step > 1)
    steps.launches.append(Launch(spec, [*tensors, summaries, norm.eps, sizes]))
    steps.names.append("rows" + ("" if tiling.finish == "block" else f"+{tiling.finish}"))


def add_rows_of(
    steps: Steps,
    recipe: Recipe,
    views: Sequence[View],
    dim: int,
    width: int,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
) -> None:
    """Add the launch for rows of the dims from `dim` on. A layout that it cannot read is copied."""
    tiling = rows_tiling(recipe, width, prod(views[0].shape[dim:]), steps.device)
    levels = 1 if tiling.needs_its_warp(recipe) else LEVELS
    layout = transposed(views, dim, LEVELS) if tiling.can_transpose(recipe) else None
    layout = layout or lay_out(steps, views, dim, levels, [1, width if tiling.streams else 1])
    add_rows(steps, recipe, layout, tiling, result, norm)


def is_followed(recipe: Recipe, finish: Finish) -> bool:
    """Whether another launch of the same call follows this one."""
    return finish == "split" or (recipe.kind == "group" and recipe.backward)


def _grid(recipe: Recipe, layout: Layout, tiling: RowsTiling, is_safe: bool) -> RowGrid:
    width, lanes, chunk, finish, _ = tiling
    rows, length, inputs = layout.rows, layout.length, range(recipe.inputs)
    threads = team_threads(lanes) if finish == "block" else lanes
    threads, splits = TRANSPOSED_THREADS if layout.step > 1 else threads, ceil_div(length, chunk)
    blocks = rows * splits if finish in ("split", "waves") else ceil_div(rows, threads // lanes)

    copy_group, gathered = lanes, [not layout.suits(k, width, recipe.itemsize) for k in inputs]
    if layout.step > 1:  # an odd number of vectors puts a column's elements on different banks
        buffer_bytes = (chunk // width | 1) * VECTOR_BYTES
    elif recipe.loads_vectors(width):
        # An odd number of the team's loads keeps the teams of a warp on different banks.
        stride = least(lanes, 8) * VECTOR_BYTES
        buffer_bytes = (ceil_div(chunk * recipe.itemsize, stride) | 1) * stride
    else:
        has_gaps = [any(axis.strides[k] != length for axis in layout.axes) for k in inputs]
        if lanes < WARP and len(layout.axes) <= 1:
            if tiling.needs_its_warp(recipe) or not any(has_gaps):
                copy_group, gathered = WARP, [gathered[k] or has_gaps[k] for k in inputs]
        # One vector more for a run's alignment, and for the word that is read past it.
        buffer_bytes = (
            round_up(copy_group // lanes * chunk * recipe.itemsize, VECTOR_BYTES) + 2 * VECTOR_BYTES
        )
    bits = lanes.bit_length() - 1, copy_group.bit_length() - 1
    mask = sum(1 << k for k in inputs if gathered[k])
    first, second = (
        (length + sum((axis.size - 1) * axis.strides[k] for axis in layout.axes)) * recipe.itemsize
        for k in (0, -1)
    )
    copying = buffer_bytes, mask, first, second
    return RowGrid(rows, length, blocks, threads, *bits, splits, chunk, *copying, int(is_safe))


def channel_grid(groups: int, per_group: int, size: int, tiling: RowsTiling) -> ChannelGrid:
    """How threads share channels of `size` elements, for the weight and bias gradients."""
    lanes, chunk = tiling.lanes, tiling.chunk
    positions = ceil_div(least(size, chunk), tiling.width)
    sharing = least(power_below(lanes // ceil_div(chunk, size)), power_above(positions))
    together = least(greatest(sharing, least(power_below(positions // 4), lanes)), WARP)
    subgroups = greatest(sharing // together, 1)
    spans = least(ceil_div(size, chunk) + 1, ceil_div(per_group * size, chunk))
    return ChannelGrid(
        groups, per_group, together.bit_length() - 1, subgroups.bit_length() - 1, spans
    )
