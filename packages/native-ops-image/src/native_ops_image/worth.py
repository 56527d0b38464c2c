"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway.

In aten, a sample's result does not depend on its batch. So the batch may decide who takes a call
only where we have aten's bits. Every other rule looks at one sample alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from native_core.kit.integers import greatest
from native_core.kit.plan import Context, Decline

if TYPE_CHECKING:
    from native_ops_image.plan import resample, sample

SMALL = Decline("too small to gain")
AS_QUICK = Decline("aten is as quick on samples of this shape")
ATOMICS = Decline("aten's atomics can be quicker, outside deterministic mode")

_FEWEST_MOVED = 1 << 19
_FEWEST_COPIED = 1 << 20


def no_gain_from_windows(at: Context, job: resample.Job) -> Decline | None:
    if at.deterministic and job.is_transposed:
        return None
    has_atens_bits = job.is_copy or job.combine != "sum"
    if has_atens_bits and greatest(job.source.numel, job.target.numel) < _FEWEST_MOVED:
        return SMALL
    return None


def no_gain_from_sampling(job: sample.Job) -> Decline | None:
    return None if job.has_pieces else AS_QUICK


def repays_a_copy(job: sample.Job) -> bool:
    """Of the image, to channels-last."""
    samples, channels, *_ = job.x.shape
    return job.points >= 2 * job.pixels and samples * channels * job.points >= _FEWEST_COPIED


def no_gain_from_cells(at: Context, job: sample.Job, wants_image: bool) -> Decline | None:
    if at.deterministic:
        return None
    return None if job.has_pieces else ATOMICS
