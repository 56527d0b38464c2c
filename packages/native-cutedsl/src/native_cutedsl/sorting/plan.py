"""Choosing a sort's kernel, and its buffers. Pure, and free of the DSL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import rows_innermost
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, round_up
from native_core.kit.kernels import Spec
from native_core.kit.plan import Copy, Launch, Reference, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import KEY_BYTES, LEVELS, table
from native_cutedsl.sorting.layout import RowLayout
from native_cutedsl.sorting.spec import (
    HISTOGRAMS,
    WARP,
    BatchOffsets,
    BucketsGrid,
    BucketsSpec,
    CountedSpec,
    HeldSpec,
    OnesweepSpec,
    SortOptions,
)
from native_cutedsl.sorting.tiling import (
    BUCKET_ITEMS,
    HELD_ITEMS,
    TILE_ITEMS,
    bucket_capacity,
    choose_buckets,
    choose_team,
    choose_tiles,
    team_bytes,
    tile_counters,
)

MAX_SORT_LENGTH = 2**30 - 2**16
"""The most elements in a row, whose counts share a word with two flags, and the most rows."""

# By item size, the length beyond which comparing all pairs costs more than the passes.
_COUNTED = {1: 48, 2: 64, 4: 96, 8: 128}
_CACHED_BYTES = 24 << 20  # of results, whose scattered writes then meet in L2
# From this length aten sorts one row at a time, with scratch for that row alone.
_LONG_ROW = 1_000_000
# This many elements keep the GPU busy. A top-k sorts more in batches, which share their buffers.
_BATCH_ELEMENTS, _MAX_BATCHES = 1 << 23, 8


class Results(NamedTuple):
    values: Reference
    indices: Reference
    strides: Sequence[int]
    """The strides of both, which are dense."""


def add_sort(
    steps: Steps,
    x: View,
    dim: int,
    descending: bool,
    keep: int,
    out: Results,
    made_in: Reference | None = None,
) -> None:
    """Write the first `keep` of each sorted row. Rows and their count are at most
    `MAX_SORT_LENGTH`.

    For rows that an earlier launch has `made_in` scratch, `x` only describes them. Their other dims
    must merge into `LEVELS` loops.
    """
    options, device = SortOptions(int(descending), keep), steps.device
    layout = RowLayout.of(x, dim, x.strides, out.strides)
    source = Source(x if made_in is None else made_in, x.strides)
    if len(layout.batch) > LEVELS:
        source = steps.source(x, False, out.strides if keep == x.shape[dim] else None)
        layout = RowLayout.of(x, dim, source.strides, out.strides)

    n, arguments = layout.row.size, [source.reference, out.values, out.indices]
    if n <= _COUNTED[x.itemsize]:
        count, key_bytes = greatest(256 // n, 8 * layout.is_interleaved), max(x.itemsize, 4)
        sizes = layout.team_table(count, n, 1, (round_up(n, 4) + 2 * n) * key_bytes)
        steps.launches.append(Launch(CountedSpec(x.dtype), [*arguments, table(sizes, options)]))
        steps.names.append("counted")
    elif team := choose_team(layout, device):
        count, warps, items = team
        sizes = layout.team_table(count, WARP * warps, items, team_bytes(x.dtype, warps, items))
        spec = HeldSpec(x.dtype, next(max_items for max_items in HELD_ITEMS if items <= max_items))
        steps.launches.append(Launch(spec, [*arguments, table(sizes, options)]))
        steps.names.append("held")
    elif source.reference is x and _is_worth_packing(layout):
        _add_packed(steps, x, dim, options, out)
    else:
        _add_long(steps, source, layout, options, out, None)


def sorts_in_buckets(x: View, dim: int, device: Device) -> bool:
    """Whether `add_sort` takes that kernel, which is quick on few rows and skips the buckets that
    are not kept."""
    layout = RowLayout.of(x, dim, x.strides, x.strides)
    is_long = layout.row.size > _COUNTED[x.itemsize] and not choose_team(layout, device)
    return is_long and choose_buckets(layout, device) is not None


def _is_worth_packing(layout: RowLayout) -> bool:
    """Rows are sorted one after another, so a strided one uses part of each sector it touches."""
    nbytes = layout.rows * layout.row.size * (ITEMSIZE[layout.dtype] + 8)
    return layout.is_interleaved and layout.row.out_stride > 1 and nbytes > _CACHED_BYTES


def _add_packed(steps: Steps, x: View, dim: int, options: SortOptions, out: Results) -> None:
    shape = [*x.shape[:dim], options.keep, *x.shape[dim + 1 :]]
    source = steps.source(x, False, rows_innermost(x.shape, dim))
    strides = rows_innermost(shape, dim)
    values, indices = (steps.scratch(shape, dtype, strides) for dtype in (x.dtype, "int64"))
    layout = RowLayout.of(x, dim, source.strides, strides)
    _add_long(steps, source, layout, options, Results(values, indices, strides), out)
    steps.launches += [Copy(out.values, values), Copy(out.indices, indices)]


class Batch(NamedTuple):
    """The rows of one launch of `onesweep` or `buckets`."""

    rows: int
    buffers: Sequence[Reference | None]
    """The passes need up to three, of 8 bytes an element."""
    offsets: BatchOffsets


def _borrowing_batches(layout: RowLayout, out: Results) -> list[Batch]:
    """Batches whose buffers are the unwritten results of later rows, so that we need no more memory
    than aten. The rows that are left need buffers no larger than aten's for one row."""
    passes, batches, done = ITEMSIZE[layout.dtype], list[Batch](), 0
    if passes > 1 and layout.row.size >= _LONG_ROW and layout.has_contiguous_output:
        while layout.rows - done > (1 if passes > 4 else 2):
            rows = least(
                (layout.rows - done) // 2, _BATCH_ELEMENTS // _LONG_ROW
            )  # each row has counters
            offsets = BatchOffsets(done, done + rows, done, done + rows)
            batches.append(Batch(rows, (out.indices, out.indices, out.values), offsets))
            done += rows
    return batches


def _batches(
    steps: Steps,
    layout: RowLayout,
    options: SortOptions,
    out: Results,
    idle: Results | None,
    passes: int,
) -> list[Batch]:
    """Where whole rows are kept, results that are not yet written serve as some of the buffers."""
    n = layout.row.size
    keeps_all = options.keep == n
    batches = _borrowing_batches(layout, out) if keeps_all and not idle else []
    done = sum(batch.rows for batch in batches)
    spares: list[Reference | None] = [None] * 3
    if keeps_all:
        rows = layout.rows - done
        spares = [idle and idle.indices, out.indices, idle and idle.values]
    else:
        rows = ceil_div(
            layout.rows, least(ceil_div(layout.rows * n, _BATCH_ELEMENTS), _MAX_BATCHES)
        )
    buffers = [
        (spare or steps.scratch([rows * n], "int64")) if is_needed else None
        for spare, is_needed in zip(spares, (passes > 1, passes > 2, passes > 4), strict=True)
    ]
    while done < layout.rows:
        offsets = BatchOffsets(rows=done, second_buffer=done if keeps_all else 0)
        batches.append(Batch(least(rows, layout.rows - done), buffers, offsets))
        done += rows
    return batches


def _add_long(
    steps: Steps,
    source: Source,
    layout: RowLayout,
    options: SortOptions,
    out: Results,
    idle: Results | None,
) -> None:
    """`idle` is a second pair of results, of the size of `out`, that can serve as buffers."""
    tensors = [source.reference, out.values, out.indices]
    if choice := choose_buckets(layout, steps.device):
        batches = _batches(steps, layout, options, out, idle, passes=2)
        _add_buckets(steps, tensors, layout, options, batches, *choice)
    else:
        batches = _batches(steps, layout, options, out, idle, ITEMSIZE[layout.dtype])
        _add_onesweep(steps, tensors, layout, options, batches)


def _add_buckets(
    steps: Steps,
    tensors: Sequence[Reference],
    layout: RowLayout,
    options: SortOptions,
    batches: Sequence[Batch],
    spec: BucketsSpec,
    grid: BucketsGrid,
) -> None:
    buckets, (rows, levels) = 1 << grid.bucket_bits, layout.records()
    row_bytes = KEY_BYTES * buckets + 2 * (buckets + 1) * grid.tiles
    scratch = steps.scratch([greatest(*(batch.rows for batch in batches)) * row_bytes], "uint8")
    for batch in batches:
        sizes = table(rows._replace(count=batch.rows), grid, options, batch.offsets, *levels)
        steps.launches.append(Launch(spec, [*tensors, batch.buffers[0], scratch, sizes]))
    steps.names.append("buckets")


def _add_onesweep(
    steps: Steps,
    tensors: Sequence[Reference],
    layout: RowLayout,
    options: SortOptions,
    batches: Sequence[Batch],
) -> None:
    tiled = [(batch, choose_tiles(layout, batch.rows, steps.device)) for batch in batches]
    counters = (tile_counters(layout.dtype, batch.rows, tiles.count) for batch, tiles in tiled)
    scratch = steps.scratch([HISTOGRAMS + 4 * greatest(*counters)], "uint8")
    rows, levels = layout.records()
    for batch, tiles in tiled:
        max_items = next(max_items for max_items in TILE_ITEMS if tiles.items <= max_items)
        spec = OnesweepSpec(layout.dtype, max_items, steps.device.can_overlap)
        sizes = table(rows._replace(count=batch.rows), tiles, options, batch.offsets, *levels)
        steps.launches.append(Launch(spec, [*tensors, *batch.buffers, scratch, sizes]))
    steps.names.append("onesweep")


def sort_specs(dtype: str, device: Device) -> list[Spec]:
    """Every kernel that `add_sort` can choose."""
    tiled = (OnesweepSpec(dtype, max_items, device.can_overlap) for max_items in TILE_ITEMS)
    specs: list[Spec] = [
        CountedSpec(dtype),
        *(HeldSpec(dtype, most) for most in HELD_ITEMS),
        *tiled,
    ]
    if dtype == "float32" and bucket_capacity(device):
        specs += [BucketsSpec(items, device.can_overlap) for items in BUCKET_ITEMS]
    return specs
