"""The launch of the `columns` kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import is_run, loops
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, least
from native_core.kit.plan import Launch, View
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import Level, table
from native_ops_norm.plan.operands import are_multiples
from native_ops_norm.spec import ColumnGrid, ColumnsSpec, Recipe, column_threads
from native_ops_norm.tiling import COLUMN_WIDTH, columns_tiling

# On fewer elements the GPU has threads to spare, and one column each ends sooner.
_SMALL = 1 << 20


def _block_columns(lanes: int, inner: int) -> int:
    """Whole runs of `inner` where one fits, so that no two blocks share a cache line."""
    run = least(inner, lanes)
    return lanes // run * run


def add_columns(
    steps: Steps, recipe: Recipe, views: Sequence[View], dim: int, is_safe: bool
) -> None:
    """Add the launch, and the op's output."""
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
    aligned = are_multiples(
        COLUMN_WIDTH, itemsize, [s.align for s in sources], [inner, *down, *beyond]
    )
    width = COLUMN_WIDTH if aligned and views[0].numel >= _SMALL else 1
    unroll, slices, tiles, splits = columns_tiling(length, inner)
    inner, lanes = inner // width, column_threads(width) // slices
    columns, taken = inner * outer, _block_columns(lanes, inner)
    blocks = ceil_div(columns, taken)
    grid = ColumnGrid(columns, lanes.bit_length() - 1, taken, blocks, splits, tiles, int(is_safe))
    sizes = table(
        grid,
        Level.of(length, *(stride * itemsize for stride in down)),
        Level.of(inner, *(stride * itemsize for stride in beyond)),
    )
    summaries, spec = None, ColumnsSpec(recipe, width, unroll, "block")
    if splits > 1:
        summaries = steps.scratch([splits, 1 if recipe.backward else 2, columns * width])
        spec = ColumnsSpec(recipe, width, unroll, "split", steps.device.can_overlap)
    result = steps.output(shape, recipe.result, align=width * ITEMSIZE[recipe.result])
    inputs = sources[0].reference, sources[-1].reference
    steps.launches.append(Launch(spec, [*inputs, result, summaries, sizes]))
    steps.names.append("columns+split" if summaries else "columns")
