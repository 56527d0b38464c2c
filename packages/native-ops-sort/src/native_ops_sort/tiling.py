"""Which of selection's kernels takes a call, and how its work is divided among threads and
blocks."""

from __future__ import annotations

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, power_below, round_up
from native_cutedsl.device import Device
from native_cutedsl.sorting.layout import RowLayout, team_pitch
from native_cutedsl.sorting.spec import SORT_HEADER_BYTES, WARP
from native_ops_sort.spec import (
    MAX_SPLITS,
    PASS_TILE,
    TEAM_BYTES,
)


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


def choose_chunk(layout: RowLayout, device: Device) -> int:
    """The elements that one block counts. One wave of blocks keeps the atomics few."""
    splits = least(greatest(2 * device.sms // layout.rows, 1), MAX_SPLITS)
    if layout.rows > device.sms // 2:  # several waves, so that the last is not mostly idle
        splits = ceil_div(8 * device.sms, layout.rows)
    return greatest(round_up(ceil_div(layout.row.size, splits), 512), PASS_TILE)
