"""Which of selection's kernels takes a call, and how its work is dealt to threads and blocks."""

from __future__ import annotations

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, power_below, round_up
from native_cutedsl.device import Device
from native_cutedsl.sorting.layout import Lines, team_pitch
from native_cutedsl.sorting.spec import HEADER_BYTES, WARP
from native_ops_sort.spec import (
    MOST_PARTS,
    PASS_TILE,
    TEAM_BYTES,
)


def team_bytes(lines: Lines) -> int:
    return TEAM_BYTES + round_up(lines.row.size, 4) * max(ITEMSIZE[lines.dtype], 4)


def choose_team(lines: Lines, device: Device) -> tuple[int, int] | None:
    """The teams of a block and the warps of each, or None if a row does not fit."""
    n, rows = lines.row.size, lines.rows
    fitting = (device.smem - HEADER_BYTES) // team_pitch(team_bytes(lines))
    if fitting == 0:
        return None
    busy = ceil_div(rows, device.sms)
    count = (
        power_below(least(32 // ITEMSIZE[lines.dtype], 16, fitting, busy))
        if lines.lie_across
        else 1
    )
    wanted = greatest(ceil_div(n, 32 * WARP), least(16 * device.sms // rows, ceil_div(n, 8 * WARP)))
    warps = least(wanted, 32 // count)
    return greatest(count, least(4 // warps, busy)), warps


def choose_part(lines: Lines, device: Device) -> int:
    """The elements that one block counts. One wave of blocks keeps the atomics few."""
    parts = least(greatest(2 * device.sms // lines.rows, 1), MOST_PARTS)
    if lines.rows > device.sms // 2:  # several waves, so that the last is not mostly idle
        parts = ceil_div(8 * device.sms, lines.rows)
    return greatest(round_up(ceil_div(lines.row.size, parts), 512), PASS_TILE)
