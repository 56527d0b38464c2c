"""The launch of the `teams` kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from native_core.kit.integers import ceil_div, greatest, least, power_above, power_below
from native_core.kit.plan import Launch
from native_core.kit.steps import Source
from native_cutedsl.primitives.sizes import Level, table
from native_ops_image.spec import THREADS, Strides, TeamGrid, TeamsSpec, Window

if TYPE_CHECKING:
    from native_ops_image.plan.resample import Resampling, Walked

_TAPS_EACH = 16
"""For a thread. With fewer, finding the window and joining the team would be most of its work."""
_INTERLEAVED_TEAM = 32  # which leaves a block room for the channels of half a sector or more


def launch_teams(job: Resampling, walked: Walked, tensors: Sequence[Source]) -> Launch:
    """The order of a window's additions depends only on its size, and on the layout."""
    dims, kind = job.dims, job.dims[0].window.kind
    is_interleaved = job.source.strides[job.channel_dim] == 1 and job.channels >= 4
    most = _INTERLEAVED_TEAM if is_interleaved else THREADS
    team = least(power_below(greatest(prod(dim.taps for dim in dims) // _TAPS_EACH, 4)), most)
    across, beside = (
        least(power_above(dims[0].taps), team),
        THREADS // team if is_interleaved else 1,
    )
    outputs, bits = job.target.numel, (n.bit_length() - 1 for n in (team, across, beside))
    grid = TeamGrid(ceil_div(outputs, THREADS // team), outputs, *bits)

    windows = [*(dim.window for dim in dims), Window(kind, 1, 1)][:3]
    inner, outer = (walked.channels.size, 1) if is_interleaved else (1, walked.channels.size)
    levels = map(Level.of, (inner, *(window.outputs for window in windows), outer))
    strides = [*walked.strides(1), Strides(0, 0, 0)][:3]
    references = [*(tensor.reference for tensor in tensors), None][:3]
    spec = TeamsSpec(job.combine, job.source.dtype, kind)
    return Launch(spec, [*references, table(grid, *strides, *windows, *levels)])
