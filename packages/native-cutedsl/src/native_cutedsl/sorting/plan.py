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
from native_cutedsl.sorting.layout import Lines, team_pitch
from native_cutedsl.sorting.spec import (
    BINS,
    HEADER_BYTES,
    HISTOGRAMS,
    MOST_SURVEYORS,
    SURVEY_TILE,
    WARP,
    CountedSpec,
    HeldSpec,
    Offsets,
    OnesweepSpec,
    Order,
    Tiles,
    is_packed,
    is_ranged,
    tile_bytes,
)

DTYPES = "float32", "bfloat16", "float16", "bool", "uint8", "int8", "int16", "int32", "int64"

LONGEST = 2**30 - 2**16
"""Of a row, whose counts share a word with two flags, and of the batch."""

HELD_ITEMS, TILE_ITEMS = (8, 17, 34), (4, 16)
"""The registers for items that kernels are compiled with."""

# By item size, the length beyond which comparing all pairs costs more than the passes.
_COUNTED = {1: 48, 2: 64, 4: 96, 8: 128}
_CACHED_BYTES = 24 << 20  # of results, whose scattered writes then meet in L2
# From this length aten sorts one row at a time, with scratch for that row alone.
_LONG_ROW = 1_000_000
# So many elements keep the GPU busy. A top-k sorts more in batches, which share their buffers.
_BATCH, _MOST_BATCHES = 1 << 23, 8


class Results(NamedTuple):
    values: Reference
    indices: Reference
    strides: Sequence[int]
    """Of both, which are dense."""


def add_sort(steps: Steps, x: View, dim: int, descending: bool, keep: int, out: Results) -> None:
    """Write the first `keep` of each sorted row. Rows and their count are at most `LONGEST`."""
    order, device = Order(int(descending), keep), steps.device
    lines = Lines.of(x, dim, x.strides, out.strides)
    source = Source(x, x.strides)
    if len(lines.batch) > LEVELS:
        source = steps.source(x, False, out.strides if keep == x.shape[dim] else None)
        lines = Lines.of(x, dim, source.strides, out.strides)

    n, arguments = lines.row.size, [source.reference, out.values, out.indices]
    if n <= _COUNTED[x.itemsize]:
        count, key_bytes = greatest(256 // n, 8 * lines.lie_across), max(x.itemsize, 4)
        layout = lines.layout(count, n, 1, (round_up(n, 4) + 2 * n) * key_bytes)
        steps.launches.append(Launch(CountedSpec(x.dtype), [*arguments, table(layout, order)]))
        steps.names.append("counted")
    elif team := choose_team(lines, device):
        count, warps, items = team
        layout = lines.layout(count, WARP * warps, items, _team_bytes(x.dtype, warps, items))
        spec = HeldSpec(x.dtype, next(most for most in HELD_ITEMS if items <= most))
        steps.launches.append(Launch(spec, [*arguments, table(layout, order)]))
        steps.names.append("held")
    elif source.reference is x and _is_worth_packing(lines):
        _add_packed(steps, x, dim, order, out)
    else:
        _add_onesweep(steps, source, lines, order, out, None)


class Team(NamedTuple):
    in_block: int
    warps: int
    items: int


def _team_bytes(dtype: str, warps: int, items: int) -> int:
    return warps * (4 * BINS + WARP * items * (4 if is_packed(dtype) else 8))


def choose_team(lines: Lines, device: Device) -> Team | None:
    """None if a row does not fit a block, or if there are too few to keep the GPU busy."""
    n, rows, dtype = lines.row.size, lines.rows, lines.dtype
    steps, room = ceil_div(n, WARP), device.smem - HEADER_BYTES
    if steps > 31 * HELD_ITEMS[-1] or (n > 12288 and rows * 4 < device.sms):
        return None
    # Enough rows side by side to fill a sector of indices, if they fit.
    fewest = ceil_div(steps, HELD_ITEMS[-1]) | 1
    fitting = room // team_pitch(_team_bytes(dtype, fewest + 2, ceil_div(steps, fewest + 2)))
    busy = ceil_div(rows, device.sms)
    count = power_below(least(8, fitting, 32 // fewest, busy)) if lines.lie_across else 1
    wanted = greatest(ceil_div(steps, 16), least(16 * device.sms // rows, ceil_div(steps, 4)))
    # An SM has the registers for 32 warps. Two blocks hide each other's loads and barriers.
    shared = count == 1 and fitting > 1 and fewest < 16 and rows > device.sms
    warps = least(wanted | 1, 15 if shared else (32 // count - 1) | 1)
    items = ceil_div(steps, warps)
    count = greatest(count, least(4 // warps, busy))
    fits = count * team_pitch(_team_bytes(dtype, warps, items)) <= room
    return Team(count, warps, items) if fits and items <= HELD_ITEMS[-1] else None


def _is_worth_packing(lines: Lines) -> bool:
    """Rows are sorted one after another, so a strided one uses part of each sector it touches."""
    nbytes = lines.rows * lines.row.size * (ITEMSIZE[lines.dtype] + 8)
    return lines.lie_across and lines.row.out_stride > 1 and nbytes > _CACHED_BYTES


def _add_packed(steps: Steps, x: View, dim: int, order: Order, out: Results) -> None:
    shape = [*x.shape[:dim], order.keep, *x.shape[dim + 1 :]]
    source, strides = (
        steps.source(x, False, rows_innermost(x.shape, dim)),
        rows_innermost(shape, dim),
    )
    values, indices = (steps.scratch(shape, dtype, strides) for dtype in (x.dtype, "int64"))
    lines = Lines.of(x, dim, source.strides, strides)
    _add_onesweep(steps, source, lines, order, Results(values, indices, strides), out)
    steps.launches += [Copy(out.values, values), Copy(out.indices, indices)]


def _counters(dtype: str, rows: int, tiles: int) -> int:
    """Each row has a histogram for each pass, and a status for each bin of each of its tiles."""
    return rows * (ITEMSIZE[dtype] + tiles) * BINS


def choose_tiles(lines: Lines, rows: int, device: Device) -> Tiles:
    """For so many of the rows. Small tiles spread a small sort over the GPU."""
    n, dtype = lines.row.size, lines.dtype
    two_fit = 2 * (tile_bytes(dtype, 15, TILE_ITEMS[-1]) + 1024) <= device.smem
    warps = 15 if two_fit and rows * n >= 8192 * device.sms else 9
    most = greatest(least(rows * n // (WARP * warps * device.sms), TILE_ITEMS[-1]), 4)
    items = ceil_div(n, WARP * warps * ceil_div(n, WARP * warps * most))
    count = ceil_div(n, WARP * warps * items)
    stretch = round_up(ceil_div(n, ceil_div(3 * device.sms, rows)), SURVEY_TILE)
    stretches, counters = ceil_div(n, stretch), _counters(dtype, rows, count)
    wanted = rows * stretches if is_ranged(dtype) else ceil_div(counters, 4096)
    surveyors = least(wanted, 3 * device.sms, MOST_SURVEYORS)
    return Tiles(warps, items, count, stretch, stretches, surveyors)


class Batch(NamedTuple):
    """The rows of one launch of `onesweep`."""

    rows: int
    buffers: Sequence[Reference | None]
    """The passes need up to three, of 8 bytes an element."""
    offsets: Offsets


def _borrowing_batches(lines: Lines, out: Results) -> list[Batch]:
    """Each is sorted in the results of later rows, so that we need no more memory than aten. They
    leave rows whose buffers are no larger than aten's for one row."""
    passes, batches, done = ITEMSIZE[lines.dtype], list[Batch](), 0
    if passes > 1 and lines.row.size >= _LONG_ROW and lines.are_written_in_order:
        while lines.rows - done > (1 if passes > 4 else 2):
            rows = least((lines.rows - done) // 2, _BATCH // _LONG_ROW)  # each row has counters
            offsets = Offsets(done, done + rows, done, done + rows)
            batches.append(Batch(rows, (out.indices, out.indices, out.values), offsets))
            done += rows
    return batches


def _batches(
    steps: Steps, lines: Lines, order: Order, out: Results, idle: Results | None
) -> list[Batch]:
    """Where whole rows are kept, results that are not yet written serve as some of the buffers."""
    n, passes = lines.row.size, ITEMSIZE[lines.dtype]
    keeps_all = order.keep == n
    batches = _borrowing_batches(lines, out) if keeps_all and not idle else []
    done = sum(batch.rows for batch in batches)
    spares: list[Reference | None] = [None] * 3
    if keeps_all:
        rows, spares = lines.rows - done, [idle and idle.indices, out.indices, idle and idle.values]
    else:
        rows = ceil_div(lines.rows, least(ceil_div(lines.rows * n, _BATCH), _MOST_BATCHES))
    buffers = [
        (spare or steps.scratch([rows * n], "int64")) if is_needed else None
        for spare, is_needed in zip(spares, (passes > 1, passes > 2, passes > 4), strict=True)
    ]
    while done < lines.rows:
        offsets = Offsets(rows=done, second_buffer=done if keeps_all else 0)
        batches.append(Batch(least(rows, lines.rows - done), buffers, offsets))
        done += rows
    return batches


def _add_onesweep(
    steps: Steps, source: Source, lines: Lines, order: Order, out: Results, idle: Results | None
) -> None:
    """`idle` is other results than `out`, of the same size, which nothing needs until later."""
    batches = _batches(steps, lines, order, out, idle)
    tiled = [(batch, choose_tiles(lines, batch.rows, steps.device)) for batch in batches]
    counters = (_counters(lines.dtype, batch.rows, tiles.count) for batch, tiles in tiled)
    scratch = steps.scratch([HISTOGRAMS + 4 * greatest(*counters)], "uint8")
    rows, levels = lines.records()
    for batch, tiles in tiled:
        most = next(most for most in TILE_ITEMS if tiles.items <= most)
        spec = OnesweepSpec(lines.dtype, most, steps.device.can_overlap)
        sizes = table(rows._replace(count=batch.rows), tiles, order, batch.offsets, *levels)
        arguments = [source.reference, out.values, out.indices, *batch.buffers, scratch, sizes]
        steps.launches.append(Launch(spec, arguments))
    steps.names.append("onesweep")


def sort_specs(dtype: str, device: Device) -> list[Spec]:
    """Every kernel that `add_sort` can choose."""
    tiled = (OnesweepSpec(dtype, most, device.can_overlap) for most in TILE_ITEMS)
    return [CountedSpec(dtype), *(HeldSpec(dtype, most) for most in HELD_ITEMS), *tiled]
