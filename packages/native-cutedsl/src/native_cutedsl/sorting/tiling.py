"""How the work of each of a sort's kernels is divided among threads and blocks."""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, power_below, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import KEY_BYTES
from native_cutedsl.sorting.layout import RowLayout, team_pitch
from native_cutedsl.sorting.spec import (
    BINS,
    BUCKET_THREADS,
    HISTOGRAM_TILE,
    SORT_HEADER_BYTES,
    WARP,
    BucketsGrid,
    BucketsSpec,
    OnesweepGrid,
    is_packed,
    sorter_bytes,
    tile_bytes,
)

HELD_ITEMS, TILE_ITEMS = (8, 17, 34), (4, 16)
"""The values of `max_items` that kernels are compiled for."""

BUCKET_ITEMS = 4, 8
# A longer row needs a sample that takes longer to sort than the passes that it saves.
_MOST_SAMPLES = 2048


class TeamShape(NamedTuple):
    per_block: int
    warps: int
    items: int


def team_bytes(dtype: str, warps: int, items: int) -> int:
    return warps * (4 * BINS + WARP * items * (4 if is_packed(dtype) else 8))


def choose_team(layout: RowLayout, device: Device) -> TeamShape | None:
    """None if a row does not fit a block, or if there are too few to keep the GPU busy."""
    n, rows, dtype = layout.row.size, layout.rows, layout.dtype
    steps, smem = ceil_div(n, WARP), device.smem - SORT_HEADER_BYTES
    alone = 6144 if choose_buckets(layout, device) else 12288  # the most that one SM sorts sooner
    if steps > 31 * HELD_ITEMS[-1] or (n > alone and rows * 4 < device.sms):
        return None
    # Enough rows side by side to fill a sector of indices, if they fit.
    fewest = ceil_div(steps, HELD_ITEMS[-1]) | 1
    fitting = smem // team_pitch(team_bytes(dtype, fewest + 2, ceil_div(steps, fewest + 2)))
    busy = ceil_div(rows, device.sms)
    count = power_below(least(8, fitting, 32 // fewest, busy)) if layout.is_interleaved else 1
    wanted = greatest(ceil_div(steps, 16), least(16 * device.sms // rows, ceil_div(steps, 4)))
    # An SM has the registers for 32 warps. Two blocks hide each other's loads and barriers.
    shared = count == 1 and fitting > 1 and fewest < 16 and rows > device.sms
    warps = least(wanted | 1, 15 if shared else (32 // count - 1) | 1)
    items = ceil_div(steps, warps)
    count = greatest(count, least(4 // warps, busy))
    fits = count * team_pitch(team_bytes(dtype, warps, items)) <= smem
    return TeamShape(count, warps, items) if fits and items <= HELD_ITEMS[-1] else None


def tile_counters(dtype: str, rows: int, tiles: int) -> int:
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
    splits, counters = ceil_div(n, chunk), tile_counters(dtype, rows, count)
    clearing_blocks = least(ceil_div(counters, 4096), 3 * device.sms)
    blocks = least(rows * count, 32 // warps * device.sms)
    return OnesweepGrid(warps, items, count, chunk, splits, clearing_blocks, blocks)


def bucket_capacity(device: Device) -> int | None:
    """The keys that a block can sort, if two share an SM. None if so few would not repay it."""
    taken = 512 + sorter_bytes(BUCKET_THREADS, 0) + 8 * BUCKET_THREADS  # the driver's is first
    capacity = (device.smem // 2 - taken) // (2 * KEY_BYTES)
    return capacity if capacity >= 8 * BUCKET_THREADS else None


def choose_buckets(layout: RowLayout, device: Device) -> tuple[BucketsSpec, BucketsGrid] | None:
    """Other dtypes have fewer digits, or may turn out to, which makes `onesweep` as quick."""
    n, rows, capacity = layout.row.size, layout.rows, bucket_capacity(device)
    if layout.dtype != "float32" or not capacity or 32 * n > _MOST_SAMPLES * capacity:
        return None
    if greatest(4 * layout.row.stride, 8 * layout.row.out_stride) >= 2**31:
        return None
    # Where the GPU has room for more buckets, smaller ones end sooner.
    mean = least(greatest(rows * n // device.sms, BUCKET_THREADS), capacity // 2)
    bucket_bits = (ceil_div(n, mean) - 1).bit_length()
    # With 32 samples for each `capacity` of keys, at most one bucket in 1500 is too large.
    sample_bits = greatest((ceil_div(32 * n, capacity) - 1).bit_length(), bucket_bits + 2)
    is_small = rows * n <= BUCKET_ITEMS[0] * BUCKET_THREADS * 2 * device.sms
    spec = BucketsSpec(BUCKET_ITEMS[0 if is_small else 1], device.can_overlap)
    return spec, BucketsGrid(sample_bits, bucket_bits, ceil_div(n, spec.tile), capacity)
