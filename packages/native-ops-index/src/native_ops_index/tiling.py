"""How each kernel's work is cut into blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.integers import ceil_div, greatest, least, round_up
from native_cutedsl.device import Device
from native_ops_index.spec import (
    RUN_UNROLL,
    STAGED_UNROLL,
    TALLY_THREADS,
    THREADS,
    Recipe,
    RunGrid,
)

if TYPE_CHECKING:
    from native_ops_index.plan.indexing import Indexing

LEAST_ROW_TO_SPREAD = 3
_NARROW_LANES = 8
_NARROW_WAVES = 8
_WIDE_WAVES = 1
_LEAST_CHUNK = 8
_MOST_LANES = 64
_CACHED_BYTES = 12 << 20
_STRIP = 32
_GROUP_BYTES = 100 << 10
_STAGED_LEAST = 512
_STAGED_SPARSE = 32
_THREAD_BYTES = 192
_MOST_BINS = 12 << 10


def in_cached_strips(indexing: Indexing, axes: Sequence[Axis]) -> Sequence[Axis]:
    """Where rows are read several times from a table too large for the L2 cache, finish one strip
    of columns before the next. The first axis is in vectors."""
    if len(axes) != 2 or axes[0].size <= _STRIP or axes[0].size % _STRIP:
        return axes
    row, chosen = axes
    rows = prod(index.size for index in indexing.indices)
    if chosen.stride or chosen.size < 2 * rows or rows * row.size * 16 <= _CACHED_BYTES:
        return axes
    strips = Axis(row.size // _STRIP, tuple(_STRIP * stride for stride in row.strides))
    return row._replace(size=_STRIP), chosen, strips


class Staging(NamedTuple):
    group: int
    threads: int


def choose_staging(
    row_bytes: int,
    count: int,
    rows: Sequence[Axis],
    shares_index: bool,
    is_copied: bool,
    device: Device,
) -> Staging | None:
    """For rows with `count` indices each. None if they do not fit shared memory or gain nothing."""
    total = prod(axis.size for axis in rows)
    is_sparse = count * _STAGED_SPARSE < row_bytes and not is_copied
    if is_sparse or not _STAGED_LEAST <= row_bytes <= device.smem or total < device.sms // 2:
        return None
    group = 1
    if shares_index:
        group = greatest(
            least(
                least(_GROUP_BYTES, device.smem // 2) // row_bytes,
                total // (4 * device.sms),
                rows[0].size,
            ),
            1,
        )
    threads = greatest(
        least(ceil_div(count, STAGED_UNROLL), 128), group * row_bytes // _THREAD_BYTES
    )
    return Staging(group, least(round_up(greatest(threads, 1), 32), 1024))


def choose_tally(count: int, keys: int, device: Device) -> tuple[int, int]:
    """The counters in shared memory, and the blocks."""
    blocks = least(ceil_div(count, 4 * TALLY_THREADS), 2 * device.sms)
    return keys if keys <= least(_MOST_BINS, count // blocks) else 0, blocks


def choose_runs(recipe: Recipe, count: int, columns: int, row: int, device: Device) -> RunGrid:
    """For `count` entries, whose first `row` columns are neighbours in memory.

    The number of blocks is bounded, and so is the scratch for their partials.
    """
    lanes, tiles, slices = _shape_block(count, columns, least(row, _MOST_LANES))
    waves = _NARROW_WAVES if lanes < _NARROW_LANES else _WIDE_WAVES
    blocks = greatest(waves * recipe.blocks_per_sm * device.sms // tiles, 1)
    chunk = round_up(greatest(ceil_div(count + 1, blocks * slices), _LEAST_CHUNK), RUN_UNROLL)
    return RunGrid(count, chunk, slices, ceil_div(count + 1, chunk * slices), columns, lanes, tiles)


def choose_last_runs(count: int, columns: int) -> RunGrid:
    """One block for each tile, which leaves no partials."""
    lanes, tiles, slices = _shape_block(count, columns, 1)
    chunk = round_up(ceil_div(count + 1, slices), RUN_UNROLL)
    return RunGrid(count, chunk, slices, 1, columns, lanes, tiles)


def _shape_block(count: int, columns: int, wanted_lanes: int) -> tuple[int, int, int]:
    """Lanes, tiles and slices. A short list needs few slices, which leaves more lanes."""
    needed = ceil_div(count + 1, _LEAST_CHUNK)
    tiles = ceil_div(columns, greatest(wanted_lanes, THREADS // needed))
    lanes = ceil_div(columns, tiles)
    return lanes, tiles, least(THREADS // lanes, needed)
