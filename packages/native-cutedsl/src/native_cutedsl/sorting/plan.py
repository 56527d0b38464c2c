"""Choosing and tiling a sort's kernel. Pure, and free of the DSL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import rows_innermost
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, power_below, round_up
from native_core.kit.kernels import Spec
from native_core.kit.plan import Copy, Launch, Reference, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import LEVELS, table
from native_cutedsl.sorting.layout import RowLayout, team_pitch
from native_cutedsl.sorting.spec import (
    BINS,
    HISTOGRAM_TILE,
    HISTOGRAMS,
    MAX_SETUP_BLOCKS,
    SORT_HEADER_BYTES,
    WARP,
    BatchOffsets,
    CountedSpec,
    HeldSpec,
    OnesweepGrid,
    OnesweepSpec,
    SortOptions,
    is_packed,
    is_ranged,
    tile_bytes,
)

MAX_SORT_LENGTH = 2**30 - 2**16
"""The most elements in a row, whose counts share a word with two flags, and the most rows."""

HELD_ITEMS, TILE_ITEMS = (8, 17, 34), (4, 16)
"""The values of `max_items` that kernels are compiled for."""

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
        sizes = layout.team_table(count, WARP * warps, items, _team_bytes(x.dtype, warps, items))
        spec = HeldSpec(x.dtype, next(max_items for max_items in HELD_ITEMS if items <= max_items))
        steps.launches.append(Launch(spec, [*arguments, table(sizes, options)]))
        steps.names.append("held")
    elif source.reference is x and _is_worth_packing(layout):
        _add_packed(steps, x, dim, options, out)
    else:
        _add_onesweep(steps, source, layout, options, out, None)


class TeamShape(NamedTuple):
    per_block: int
    warps: int
    items: int


def _team_bytes(dtype: str, warps: int, items: int) -> int:
    return warps * (4 * BINS + WARP * items * (4 if is_packed(dtype) else 8))


def choose_team(layout: RowLayout, device: Device) -> TeamShape | None:
    """None if a row does not fit a block, or if there are too few to keep the GPU busy."""
    n, rows, dtype = layout.row.size, layout.rows, layout.dtype
    steps, smem = ceil_div(n, WARP), device.smem - SORT_HEADER_BYTES
    if steps > 31 * HELD_ITEMS[-1] or (n > 12288 and rows * 4 < device.sms):
        return None
    # Enough rows side by side to fill a sector of indices, if they fit.
    fewest = ceil_div(steps, HELD_ITEMS[-1]) | 1
    fitting = smem // team_pitch(_team_bytes(dtype, fewest + 2, ceil_div(steps, fewest + 2)))
    busy = ceil_div(rows, device.sms)
    count = power_below(least(8, fitting, 32 // fewest, busy)) if layout.is_interleaved else 1
    wanted = greatest(ceil_div(steps, 16), least(16 * device.sms // rows, ceil_div(steps, 4)))
    # An SM has the registers for 32 warps. Two blocks hide each other's loads and barriers.
    shared = count == 1 and fitting > 1 and fewest < 16 and rows > device.sms
    warps = least(wanted | 1, 15 if shared else (32 // count - 1) | 1)
    items = ceil_div(steps, warps)
    count = greatest(count, least(4 // warps, busy))
    fits = count * team_pitch(_team_bytes(dtype, warps, items)) <= smem
    return TeamShape(count, warps, items) if fits and items <= HELD_ITEMS[-1] else None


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
    _add_onesweep(steps, source, layout, options, Results(values, indices, strides), out)
    steps.launches += [Copy(out.values, values), Copy(out.indices, indices)]


def _counters(dtype: str, rows: int, tiles: int) -> int:
    """Each row has a histogram for each pass, and a status for each bin of each of its tiles."""
    return rows * (ITEMSIZE[dtype] + tiles) * BINS


def choose_tiles(layout: RowLayout, rows: int, device: Device) -> OnesweepGrid:
    """The tiles for a launch of `rows` rows. Small tiles spread a small sort over the GPU."""
    n, dtype = layout.row.size, layout.dtype
    two_fit = 2 * (tile_bytes(dtype, 15, TILE_ITEMS[-1]) + 1024) <= device.smem
    warps = 15 if two_fit and rows * n >= 8192 * device.sms else 9
    max_items = greatest(least(rows * n // (WARP * warps * device.sms), TILE_ITEMS[-1]), 4)
    items = ceil_div(n, WARP * warps * ceil_div(n, WARP * warps * max_items))
    count = ceil_div(n, WARP * warps * items)
    chunk = round_up(ceil_div(n, ceil_div(3 * device.sms, rows)), HISTOGRAM_TILE)
    splits, counters = ceil_div(n, chunk), _counters(dtype, rows, count)
    wanted = rows * splits if is_ranged(dtype) else ceil_div(counters, 4096)
    setup_blocks = least(wanted, 3 * device.sms, MAX_SETUP_BLOCKS)
    return OnesweepGrid(warps, items, count, chunk, splits, setup_blocks)


class Batch(NamedTuple):
    """The rows of one launch of `onesweep`."""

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
    steps: Steps, layout: RowLayout, options: SortOptions, out: Results, idle: Results | None
) -> list[Batch]:
    """Where whole rows are kept, results that are not yet written serve as some of the buffers."""
    n, passes = layout.row.size, ITEMSIZE[layout.dtype]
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


def _add_onesweep(
    steps: Steps,
    source: Source,
    layout: RowLayout,
    options: SortOptions,
    out: Results,
    idle: Results | None,
) -> None:
    """`idle` is a second pair of results, of the size of `out`, that can serve as buffers."""
    batches = _batches(steps, layout, options, out, idle)
    tiled = [(batch, choose_tiles(layout, batch.rows, steps.device)) for batch in batches]
    counters = (_counters(layout.dtype, batch.rows, tiles.count) for batch, tiles in tiled)
    scratch = steps.scratch([HISTOGRAMS + 4 * greatest(*counters)], "uint8")
    rows, levels = layout.records()
    for batch, tiles in tiled:
        max_items = next(max_items for max_items in TILE_ITEMS if tiles.items <= max_items)
        spec = OnesweepSpec(layout.dtype, max_items, steps.device.can_overlap)
        sizes = table(rows._replace(count=batch.rows), tiles, options, batch.offsets, *levels)
        arguments = [source.reference, out.values, out.indices, *batch.buffers, scratch, sizes]
        steps.launches.append(Launch(spec, arguments))
    steps.names.append("onesweep")


def sort_specs(dtype: str, device: Device) -> list[Spec]:
    """Every kernel that `add_sort` can choose."""
    tiled = (OnesweepSpec(dtype, max_items, device.can_overlap) for max_items in TILE_ITEMS)
    return [CountedSpec(dtype), *(HeldSpec(dtype, max_items) for max_items in HELD_ITEMS), *tiled]
