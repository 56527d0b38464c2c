"""The launches that combine a dense tensor's values into a table, repeatably."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, gcd, greatest, least, round_up
from native_core.kit.plan import Decline, Launch, Reference, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import LEVELS, levels_of, table
from native_cutedsl.sorting.plan import MAX_SORT_LENGTH, Results, add_sort
from native_ops_index import tiling
from native_ops_index.plan.indexing import (
    DENSE,
    INDICES,
    TABLE,
    TOO_INTRICATE,
    TOO_LARGE,
    Indexing,
    in_pieces,
    is_column,
    lay_out_nest,
    widest_piece,
)
from native_ops_index.spec import (
    MAX_COUNT,
    RUN_UNROLL,
    KeysSpec,
    Kind,
    Recipe,
    RunOptions,
    RunSource,
    RunsSpec,
    TallySpec,
)
from native_ops_index.variants import combined_piece_bytes, most_pieces


class Bagging(NamedTuple):
    """Each index belongs to a bag, and the dense tensor has one row for each bag."""

    numbers: View
    sizes: View | None
    """To divide by."""
    weights: View | None


class Scatter(NamedTuple):
    indexing: Indexing
    kind: Kind
    dtype: str
    table: Source
    dense: Source
    include_self: bool = True
    scale: float = 1.0
    padding: int | None = None
    """An index whose values are left out."""
    bags: Bagging | None = None

    @property
    def columns(self) -> tuple[Axis, ...]:
        """The axes that the indices do not depend on. One sort serves all their positions."""
        axes = filter(is_column, self.indexing.axes(self.dense.strides))
        return merged(sorted(axes, key=lambda axis: axis.strides[TABLE]))

    @property
    def entries(self) -> list[Axis]:
        """The other axes, whose positions are sorted. Ties keep the order of the dims."""
        return [axis for axis in self.indexing.axes(self.dense.strides) if not is_column(axis)]


def count_keys(indexing: Indexing, axes: Sequence[Axis]) -> tuple[int, int]:
    """The elements of the table from one key to the next, and how many keys these axes can give."""
    steps = [(axis.size, axis.strides[TABLE]) for axis in axes]
    steps += [(index.size, index.stride) for index in indexing.indices]
    unit = greatest(gcd(*(stride for _, stride in steps)), 1)
    return unit, sum((size - 1) * stride for size, stride in steps) // unit + 1


def add_tally(steps: Steps, scatter: Scatter) -> Decline | None:
    """For sums of integers."""
    indexing, itemsize = scatter.indexing, ITEMSIZE[scatter.dtype]
    axes = merged(indexing.axes(scatter.dense.strides))
    unit, keys = count_keys(indexing, axes)
    if isinstance(nest := lay_out_nest(indexing, axes, itemsize, unit), Decline):
        return nest
    if greatest(keys, unit * itemsize) > MAX_COUNT:
        return TOO_LARGE
    tensors = scatter.table.reference, scatter.dense.reference, *nest.indices
    numbers = nest.total, unit * itemsize, *tiling.choose_tally(nest.total, keys, steps.device)
    spec = TallySpec(nest.shape, scatter.dtype)
    steps.launches.append(Launch(spec, [*tensors, *numbers, nest.sizes]))
    steps.names.append("tally")
    return None


class SortedList(NamedTuple):
    keys: Reference
    positions: Reference
    length: int
    key_unit: int
    """Elements of the table from one key to the next."""


def add_sorted(steps: Steps, scatter: Scatter) -> Decline | None:
    """Make a key for each entry, sort the keys, and combine each run of equal ones."""
    if isinstance(entries := _add_key_sort(steps, scatter), Decline):
        return entries
    return _add_runs(steps, scatter, entries)


def _add_key_sort(steps: Steps, scatter: Scatter) -> SortedList | Decline:
    indexing, entries, itemsize = scatter.indexing, scatter.entries, ITEMSIZE[scatter.dtype]
    unit, key_count = count_keys(indexing, entries)
    without_dense = (Axis(n, (strides[TABLE], 0, *strides[INDICES])) for n, strides in entries)
    if isinstance(nest := lay_out_nest(indexing, merged(without_dense), itemsize, unit), Decline):
        return nest
    if nest.total > MAX_SORT_LENGTH or greatest(key_count, unit * itemsize) > MAX_COUNT:
        return TOO_LARGE

    room = round_up(nest.total, RUN_UNROLL)
    unsorted, keys, positions = (steps.scratch([room], t) for t in ("int32", "int32", "int64"))
    padding = (0, 0) if scatter.padding is None else (1, scatter.padding)
    arguments = [unsorted, *nest.indices, nest.total, *padding, nest.sizes]
    steps.launches.append(Launch(KeysSpec(nest.shape), arguments))
    listed, results = View((nest.total,), (1,), "int32"), Results(keys, positions, (1,))
    add_sort(steps, listed, 0, False, nest.total, results, made_in=unsorted)
    return SortedList(keys, positions, nest.total, unit)


def _add_runs(steps: Steps, scatter: Scatter, entries: SortedList) -> Decline | None:
    itemsize, bags = ITEMSIZE[scatter.dtype], scatter.bags
    rows = merged(Axis(axis.size, (axis.strides[DENSE],)) for axis in scatter.entries)
    recipe, columns = _cut_into_pieces(scatter)
    if len(rows) > LEVELS or len(columns) > LEVELS:
        return TOO_INTRICATE
    if prod(axis.size for axis in columns) > MAX_COUNT:
        return TOO_LARGE

    # A thread's pieces lie `spacing` apart, so only so many columns of a row need a thread.
    row, *outer = columns or [Axis(1, (0, 0))]
    spacing = ceil_div(row.size, recipe.pieces)
    columns = row._replace(size=spacing), *outer
    width = prod(axis.size for axis in columns)
    neighbours = spacing if row.strides[TABLE] * itemsize == recipe.piece_bytes else 1
    grid = tiling.choose_runs(recipe, entries.length, width, neighbours, steps.device)
    levels = table(*levels_of(columns, itemsize, itemsize), *levels_of(rows, itemsize))
    gaps = (spacing * row.strides[side] * itemsize for side in (TABLE, DENSE))
    options = RunOptions(entries.key_unit * itemsize, int(scatter.include_self), row.size, *gaps)
    if bags:
        weight_stride = bags.weights.strides[0] * itemsize if bags.weights else 0
        options = options._replace(bag_itemsize=bags.numbers.itemsize, weight_stride=weight_stride)

    def launch(source: RunSource, grid: Sequence[int], *lists: Reference | None) -> None:
        tensors = scatter.table.reference, *lists, *(bags or [None] * len(Bagging._fields))
        spec = RunsSpec(recipe, source, steps.device.can_overlap)
        steps.launches.append(Launch(spec, [*tensors, scatter.scale, table(grid, options, levels)]))

    partials = partial_keys = None
    if has_partials := grid.blocks > 1:
        partials = steps.scratch([2 * grid.blocks * width * recipe.slot_bytes], "uint8")
        partial_keys = steps.scratch([round_up(2 * grid.blocks, RUN_UNROLL)], "int32")
    inputs = scatter.dense.reference, entries.keys, entries.positions
    launch("bags" if bags else "values", grid, *inputs, partials, partial_keys)
    if has_partials:
        last_grid = tiling.choose_last_runs(2 * grid.blocks, width)
        launch("partials", last_grid, partials, partial_keys, None, None, None)
    steps.names.append("runs")
    return None


def _cut_into_pieces(scatter: Scatter) -> tuple[Recipe, tuple[Axis, ...]]:
    """The recipe, and the column axes with a piece at each step."""
    columns, itemsize = scatter.columns, ITEMSIZE[scatter.dtype]
    align = least(scatter.table.align, scatter.dense.align)
    widest = widest_piece(scatter.indexing, [*columns, *scatter.entries], itemsize, align)
    choices = combined_piece_bytes(scatter.kind, itemsize, bool(scatter.bags))
    piece_bytes = next(choice for choice in choices if choice <= widest)
    columns = in_pieces(columns, piece_bytes // itemsize)
    pieces = most_pieces(scatter.kind, piece_bytes, bool(scatter.bags))
    if not columns or columns[0].size < tiling.LEAST_ROW_TO_SPREAD:
        pieces = 1
    dtype = "uint8" if scatter.kind == "last" else scatter.dtype
    return Recipe(scatter.kind, dtype, piece_bytes, pieces), columns
