"""How the `columns` kernel's work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import is_run, loops
from native_core.kit.integers import ceil_div, greatest, least, power_above
from native_core.kit.plan import Launch, Reference, View
from native_core.kit.steps import Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import Level, table
from native_ops_norm.geometry import COLUMN_THREADS, ColumnGrid
from native_ops_norm.plans.operands import are_multiples
from native_ops_norm.spec import ColumnsSpec, Recipe

# Each column has a summary in registers, and more than four of them crowd out the tile.
WIDTH = 4

TILES = (1, 4), (1, 8), (1, 16), (WIDTH, 4), (WIDTH, 8)
"""Each width and depth that can be chosen."""

HELD = 32
"""On a dim of up to this length, only the depth of a tiling depends on anything else."""


class Tiling(NamedTuple):
    depth: int
    lanes: int
    """Threads of a block that lie side by side."""
    splits: int = 1


def choose_tiling(
    recipe: Recipe,
    width: int,
    length: int,
    inner: int,
    outer: int,
    device: Device,
    invariant: bool = False,
) -> Tiling:
    """`inner` is counted in loads."""
    load, columns = width * recipe.itemsize, inner * outer
    depth = 4 if length <= 4 else 8 if width > 1 or length <= 8 or invariant else 16
    steps = ceil_div(length, depth)
    # As many slices as hold the whole dim, if the block then still reads whole cache lines.
    narrowest = least(128 // load, power_above(inner))
    lanes = greatest(COLUMN_THREADS // power_above(steps), narrowest)
    blocks = ceil_div(columns, _block_columns(lanes, inner))
    tiles = ceil_div(steps, COLUMN_THREADS // lanes)
    splits = least(4 * device.sms // blocks, tiles // 2)
    return Tiling(depth, lanes, greatest(splits, 1))


def _block_columns(lanes: int, inner: int) -> int:
    """Whole runs of `inner` where one fits, so that no two blocks share a cache line."""
    run = least(inner, lanes)
    return lanes // run * run


def add_columns(
    steps: Steps,
    recipe: Recipe,
    views: Sequence[View],
    dim: int,
    result: Reference | None,
    invariant: bool,
) -> None:
    shape, itemsize = views[0].shape, recipe.itemsize
    outer, length, inner = prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :])
    sources = [
        steps.source(
            view,
            is_run(shape[dim + 1 :], view.strides[dim + 1 :])
            and len(loops(shape[:dim], view.strides)) <= 1,
        )
        for view in views
    ]
    down = [source.strides[dim] for source in sources]
    slabs = loops(shape[:dim], *(source.strides for source in sources))
    beyond = slabs[0].strides if slabs else ()
    aligned = are_multiples(WIDTH, itemsize, [s.align for s in sources], [inner, *down, *beyond])
    width = WIDTH if aligned else 1
    inner //= width

    depth, lanes, splits = choose_tiling(
        recipe, width, length, inner, outer, steps.device, invariant
    )
    in_all = ceil_div(length, depth * (COLUMN_THREADS // lanes))
    tiles = ceil_div(in_all, splits)
    splits = ceil_div(in_all, tiles)
    columns, taken = inner * outer, _block_columns(lanes, inner)
    grid = ColumnGrid(
        columns, lanes.bit_length() - 1, taken, ceil_div(columns, taken), splits, tiles
    )
    sizes = table(
        grid,
        Level.of(length, *(stride * itemsize for stride in down)),
        Level.of(inner, *(stride * itemsize for stride in beyond)),
    )
    summaries, spec = None, ColumnsSpec(recipe, width, depth, "block", unfused=invariant)
    if splits > 1:
        summaries = steps.scratch([splits, 1 if recipe.backward else 2, columns * width])
        spec = ColumnsSpec(recipe, width, depth, "split", steps.device.can_overlap)
    inputs = sources[0].reference, sources[-1].reference
    steps.launches.append(Launch(spec, [*inputs, result, summaries, sizes]))
    steps.names.append("columns+split" if summaries else "columns")
