"""Which of selection's kernels takes a call, and how its work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import Axis, is_run, rows_innermost
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest, least, power_below, round_up
from native_core.kit.plan import Launch, Reference, View
from native_core.kit.steps import Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import LEVELS, table
from native_cutedsl.sorting.lines import Lines, team_pitch
from native_cutedsl.sorting.spec import HEADER_BYTES, WARP
from native_ops_sort.spec import (
    MOST_PARTS,
    NETWORK_SIZES,
    PASS_TILE,
    TEAM_BYTES,
    Goal,
    NarrowingSpec,
    NetworkSpec,
    Parts,
    PassesSpec,
    Wanted,
    ranks_in,
)


class Question(NamedTuple):
    goal: Goal
    wanted: Wanted
    q: View | float = 0.0


def add_selection(
    steps: Steps,
    x: View,
    dim: int | None,
    asked: Question,
    outputs: Sequence[Reference | None],
    places: Sequence[int],
) -> None:
    """`places` are the outputs' strides, with one for each of the input's dims."""
    device = steps.device
    if dim is None:
        source = steps.source(x, is_run(x.shape, x.strides))
        lines = Lines(x.dtype, Axis(x.numel, (1, 0)), ())
    else:
        lines = Lines.of(x, dim, x.strides, places)
        walks = lines.row.stride == 1 or choose_team(lines, device) is not None
        source = steps.source(x, walks and len(lines.batch) <= LEVELS, rows_innermost(x.shape, dim))
        lines = Lines.of(x, dim, source.strides, places)

    goal, wanted, q = asked
    arguments = [source.reference, *outputs, *((q, 0.0) if isinstance(q, View) else (None, q))]
    n, (rows, levels) = lines.row.size, lines.records()
    if n <= NETWORK_SIZES[-1]:
        size = next(size for size in NETWORK_SIZES if n <= size)
        sizes = table(rows, wanted, *levels)
        name, launch = "network", Launch(NetworkSpec(x.dtype, goal, size), [*arguments, sizes])
    elif team := choose_team(lines, device):
        sizes = table(lines.layout(team[0], WARP * team[1], 0, _team_bytes(lines)), wanted)
        name, launch = "narrowing", Launch(NarrowingSpec(x.dtype, goal), [*arguments, sizes])
    else:
        spec, size = PassesSpec(x.dtype, goal, device.can_overlap), choose_part(lines, device)
        count = ceil_div(n, size)
        pitch = spec.passes * spec.pass_bytes + 4 * spec.last_bins * count
        scratch = steps.scratch([lines.rows * wanted.queries * ranks_in(goal) * pitch], "uint8")
        sizes = table(rows, wanted, Parts(count, size, pitch), *levels)
        name, launch = "passes", Launch(spec, [*arguments, scratch, sizes])
    steps.launches.append(launch)
    steps.names.append(name)


def _team_bytes(lines: Lines) -> int:
    return TEAM_BYTES + round_up(lines.row.size, 4) * max(ITEMSIZE[lines.dtype], 4)


def choose_team(lines: Lines, device: Device) -> tuple[int, int] | None:
    """The teams of a block and the warps of each, or None if a row does not fit."""
    n, rows = lines.row.size, lines.rows
    fitting = (device.smem - HEADER_BYTES) // team_pitch(_team_bytes(lines))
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
