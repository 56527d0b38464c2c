"""How the `columns` kernel's work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import is_run, loops
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, isqrt, least, power_above
from native_core.kit.plan import Launch, View
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import Level, table
from native_ops_norm.geometry import ColumnGrid, column_threads
from native_ops_norm.plans.operands import are_multiples
from native_ops_norm.spec import ColumnsSpec, Recipe

# Each column has a summary in registers, and more than four of them crowd out the tile.
WIDTH = 4
DEPTHS = 4, 8

HELD = 32
"""A dim of up to this length is read once, and its tiling depends on nothing else."""

# With so many slices, a block's lanes still read 64 bytes or more side by side.
_SLICES = 16
# A block walks down so many tiles, or more, before a second launch costs less than the wait.
_UNSPLIT_TILES, _SPLIT_TILES = 8, 4
# On fewer elements the GPU has threads to spare, and one column each ends sooner.
_SMALL = 1 << 20


class Tiling(NamedTuple):
    """It fixes the order of a column's additions."""

    depth: int
    slices: int
    tiles: int
    """That each block walks down."""
    splits: int


def choose_tiling(length: int, inner: int) -> Tiling:
    """`inner` is the product of the later dims, and may be the batch. It counts only where it does
    for aten: on a long dim, few columns leave threads over, which then share each column."""
    depth = DEPTHS[0] if length <= DEPTHS[0] else DEPTHS[1]
    steps = ceil_div(length, depth)
    slices = least(power_above(steps), greatest(column_threads(1) // power_above(inner), _SLICES))
    tiles = in_all = ceil_div(steps, slices)
    if in_all > _UNSPLIT_TILES:
        # Every split reads the summaries of all, which stay about an eighth of its own elements.
        tiles = greatest(isqrt(4 * in_all // slices), _SPLIT_TILES)
    return Tiling(depth, slices, tiles, ceil_div(in_all, tiles))


def _block_columns(lanes: int, inner: int) -> int:
    """Whole runs of `inner` where one fits, so that no two blocks share a cache line."""
    run = least(inner, lanes)
    return lanes // run * run


def add_columns(steps: Steps, recipe: Recipe, views: Sequence[View], dim: int) -> None:
    """With the op's output."""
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
    width = WIDTH if aligned and views[0].numel >= _SMALL else 1
    depth, slices, tiles, splits = choose_tiling(length, inner)
    inner, lanes = inner // width, column_threads(width) // slices
    columns, taken = inner * outer, _block_columns(lanes, inner)
    grid = ColumnGrid(
        columns, lanes.bit_length() - 1, taken, ceil_div(columns, taken), splits, tiles
    )
    sizes = table(
        grid,
        Level.of(length, *(stride * itemsize for stride in down)),
        Level.of(inner, *(stride * itemsize for stride in beyond)),
    )
    summaries, spec = None, ColumnsSpec(recipe, width, depth, "block")
    if splits > 1:
        summaries = steps.scratch([splits, 1 if recipe.backward else 2, columns * width])
        spec = ColumnsSpec(recipe, width, depth, "split", steps.device.can_overlap)
    result = steps.output(shape, recipe.result, align=width * ITEMSIZE[recipe.result])
    inputs = sources[0].reference, sources[-1].reference
    steps.launches.append(Launch(spec, [*inputs, result, summaries, sizes]))
    steps.names.append("columns+split" if summaries else "columns")
