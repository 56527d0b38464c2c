"""Which of selection's kernels takes a call, and how its work is divided among threads and
blocks."""

from __future__ import annotations

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, isqrt, least, power_below, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import KEY_BYTES
from native_cutedsl.sorting.layout import RowLayout, team_pitch
from native_cutedsl.sorting.spec import SORT_HEADER_BYTES, WARP
from native_ops_sort.spec import (
    BRACKET_BUCKETS,
    BRACKET_HEADER_BYTES,
    BRACKET_THREADS,
    DEVIATIONS,
    SPARE_SAMPLES,
    TEAM_BYTES,
    WARP_TILE,
    BracketGrid,
)

# Further queries wait their turn. So do rows, if their scratch would be larger than the input.
_QUERIES, _SMALL_SCRATCH_BYTES = 4, 48 << 20
# A bucket spans up to three gaps between samples. They reach this many average gaps less than once
# in a million searches.
_FINALISTS_EACH = 24


def team_bytes(layout: RowLayout) -> int:
    return TEAM_BYTES + round_up(layout.row.size, 4) * max(ITEMSIZE[layout.dtype], 4)


def choose_team(layout: RowLayout, device: Device) -> tuple[int, int] | None:
    """The teams of a block and the warps of each, or None if a row does not fit."""
    n, rows = layout.row.size, layout.rows
    fitting = (device.smem - SORT_HEADER_BYTES) // team_pitch(team_bytes(layout))
    if fitting == 0:
        return None
    busy = ceil_div(rows, device.sms)
    count = (
        power_below(least(32 // ITEMSIZE[layout.dtype], 16, fitting, busy))
        if layout.is_interleaved
        else 1
    )
    needed = greatest(ceil_div(n, 32 * WARP), least(16 * device.sms // rows, ceil_div(n, 8 * WARP)))
    warps = least(needed, 32 // count)
    return greatest(count, least(4 // warps, busy)), warps


def choose_bracket(layout: RowLayout, queries: int, device: Device) -> BracketGrid:
    n, queries, warps = layout.row.size, least(queries, _QUERIES), BRACKET_THREADS // WARP
    # A larger sample takes longer to sort, and leaves fewer candidates.
    most_bits = 12 if device.smem > 200_000 else 10
    sample_bits = least(greatest((n >> 8).bit_length() - 1, 10), most_bits)
    searches, tiles = layout.rows * queries, ceil_div(n, WARP_TILE * warps)
    splits = greatest(2 * device.sms // searches, 1)
    if searches > device.sms // 2:  # several waves, so that the last is not mostly idle
        splits = least(ceil_div(6 * device.sms, searches), ceil_div(tiles, 8))
    tiles = ceil_div(tiles, splits)
    splits = ceil_div(n, WARP_TILE * warps * tiles)

    # The bracket is widest at the median. In a sorted row, or a run of ties, the candidates come in
    # whole tiles. Where it spans two values that have many ties each, they come from two places.
    widest = DEVIATIONS * isqrt(1 << sample_bits) + 2 * SPARE_SAMPLES
    expected = tiles * WARP_TILE * widest >> sample_bits
    room = round_up(expected + expected // 4, WARP_TILE) + WARP_TILE // 2
    room = least(room, tiles * WARP_TILE)
    finalists = round_up(_FINALISTS_EACH * (n >> sample_bits), 2)
    block_bytes = 4 * BRACKET_BUCKETS + warps * KEY_BYTES * (room + 1)
    stride = BRACKET_HEADER_BYTES + KEY_BYTES * finalists + splits * block_bytes
    allowed = greatest(layout.rows * n * ITEMSIZE[layout.dtype], _SMALL_SCRATCH_BYTES)
    turns = ceil_div(layout.rows, greatest(allowed // (queries * stride), 1))
    at_once = ceil_div(layout.rows, turns), queries
    return BracketGrid(sample_bits, *at_once, splits, tiles, room, finalists, block_bytes, stride)
