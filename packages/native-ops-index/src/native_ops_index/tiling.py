"""How each kernel's work is cut into blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.integers import ceil_div, greatest, least, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_ops_index.spec import (
    MOST_SHARED,
    RUN_UNROLL,
    STAGED_UNROLL,
    TALLY_THREADS,
    THREADS,
    Recipe,
    RunGrid,
)

if TYPE_CHECKING:
    from native_ops_index.plan.indexing import Indexing

LEAST_ROW_TO_SPREAD = 8
"""Pieces in a row, from which a thread that combines runs takes several."""

_CACHED_BYTES = 12 << 20  # what an H100's L2 cache keeps of a table, beside a stream of results
_STRIP = 32  # vectors: with narrower strips, the result's writes are scattered too finely
_SHARE_BYTES = 512 << 10  # of rows: the most for one block, if all its indices fall in one band
_ROW_BYTES_PER_BAND = 64  # each band reads the indices again, which then adds at most an eighth
_MOST_BANDED_BYTES = 1536  # on wider rows and sorted indices, that would leave us behind aten
_GROUP_BYTES = 100 << 10  # two blocks of staged rows share an SM, and hide each other's loads
_THREAD_BYTES = 192  # of staged rows, so that an SM has over a thousand threads
_LEAST_STAGED_BYTES = 512  # the L1 cache serves shorter rows in a few cycles too
_MOST_BINS = 12 << 10  # counters in 48 KiB, which every GPU allows
_MOST_LANES = 64


def pieces_for_a_thread(row_pieces: int, piece_bytes: int) -> int:
    """In a move. Finding a place costs more than moving a narrow piece, so a thread takes four, if
    its neighbours' then still fill whole sectors."""
    return 4 if piece_bytes <= 4 and row_pieces >= 32 * piece_bytes else 1


def in_cached_strips(indexing: Indexing, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Where rows are read several times from a table too large for the L2 cache, finish one strip
    of columns before the next. The first axis is in vectors."""
    if len(axes) != 2 or not _STRIP < axes[0].size <= 128 * _STRIP or axes[0].size % _STRIP:
        return axes
    row, chosen = axes
    rows = prod(index.size for index in indexing.indices)
    if chosen.stride or chosen.size < 2 * rows or rows * row.size * VECTOR_BYTES <= _CACHED_BYTES:
        return axes
    strips = Axis(row.size // _STRIP, tuple(_STRIP * stride for stride in row.strides))
    return row._replace(size=_STRIP), chosen, strips


class Banding(NamedTuple):
    share: int
    bands: int
    band_rows: int


def choose_bands(rows: int, row_bytes: int, count: int) -> Banding | None:
    """For `count` indices into a table of so many rows. None unless rows are chosen several times,
    and are too many for even a strip of each to stay in the L2 cache."""
    bands = ceil_div(rows * row_bytes, _CACHED_BYTES)
    if count < 2 * rows or rows * _STRIP * VECTOR_BYTES <= _CACHED_BYTES:
        return None
    if row_bytes > _MOST_BANDED_BYTES or not 1 < bands <= row_bytes // _ROW_BYTES_PER_BAND:
        return None
    share = least(_SHARE_BYTES // row_bytes, MOST_SHARED)
    return Banding(share, bands, ceil_div(rows, bands))


class Staging(NamedTuple):
    group: int
    threads: int


def choose_staging(
    length: int,
    itemsize: int,
    count: int,
    rows: Sequence[Axis],
    shares_index: bool,
    is_copied: bool,
    device: Device,
) -> Staging | None:
    """For rows of `length` elements, with `count` indices each. None if they do not fit shared
    memory, are too few to fill the GPU, or would mostly be read for nothing."""
    total, row_bytes = prod(axis.size for axis in rows), length * itemsize
    if 2 * count < length and not is_copied:
        return None
    if not _LEAST_STAGED_BYTES <= row_bytes <= device.smem or total < device.sms:
        return None
    group = 1
    if shares_index:  # a block with more threads than indices would leave them idle
        room = least(_GROUP_BYTES, device.smem // 2, count * _THREAD_BYTES // 2)
        group = greatest(least(room // row_bytes, total // (4 * device.sms), rows[0].size), 1)
    needed = ceil_div(count, STAGED_UNROLL)
    filling = 1024 * device.sms * group // total  # where there are few blocks
    threads = greatest(least(needed, greatest(filling, 128)), group * row_bytes // _THREAD_BYTES)
    return Staging(group, least(round_up(threads, 32), 1024))


def choose_tally(count: int, keys: int, device: Device) -> tuple[int, int]:
    """The counters in shared memory, and the blocks."""
    blocks = least(ceil_div(count, 4 * TALLY_THREADS), 2 * device.sms)
    return keys if keys <= least(_MOST_BINS, count // blocks) else 0, blocks


def choose_runs(recipe: Recipe, count: int, columns: int, row: int, device: Device) -> RunGrid:
    """For `count` entries, whose first `row` columns are neighbours in memory.

    Wide rows take one wave of blocks. Threads with narrow rows need short chunks, so that
    neighbours share the lines of the list and of the table. Either way the number of blocks is
    bounded, and so is the scratch for their partials.
    """
    least_chunk, waves = 2 * RUN_UNROLL, 1
    if row < 8:
        least_chunk, waves = (RUN_UNROLL, 32) if row == 1 else (2 * RUN_UNROLL, 8)
    lanes, tiles, slices = _shape_block(count, columns, least(row, _MOST_LANES), least_chunk)
    blocks = greatest(waves * recipe.blocks_per_sm * device.sms // tiles, 1)
    chunk = round_up(greatest(ceil_div(count + 1, blocks * slices), least_chunk), RUN_UNROLL)
    return RunGrid(count, chunk, slices, ceil_div(count + 1, chunk * slices), columns, lanes, tiles)


def choose_last_runs(count: int, columns: int) -> RunGrid:
    """One block for each tile, which leaves no partials."""
    lanes, tiles, slices = _shape_block(count, columns, 1, RUN_UNROLL)
    chunk = round_up(ceil_div(count + 1, slices), RUN_UNROLL)
    return RunGrid(count, chunk, slices, 1, columns, lanes, tiles)


def _shape_block(count: int, columns: int, wanted_lanes: int, chunk: int) -> tuple[int, int, int]:
    """Lanes, tiles and slices. A short list needs few slices, which leaves more lanes."""
    needed = ceil_div(count + 1, chunk)
    tiles = ceil_div(columns, greatest(wanted_lanes, THREADS // needed))
    lanes = ceil_div(columns, tiles)
    return lanes, tiles, least(THREADS // lanes, needed)
