"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway.

In aten, a sample's result does not depend on its batch. So the batch may decide who takes a call
only where we have aten's bits, which is in copies and maxima, or where aten adds with atomics and
so has no fixed bits. Every other rule looks at one sample.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from native_core.kit.integers import greatest, round_up
from native_core.kit.plan import Context, Decline
from native_ops_image.spec import ADAPTIVE, PLANES

if TYPE_CHECKING:
    from native_ops_image.plan import convolve, resample, sample

SMALL = Decline("too small to gain")
AS_QUICK = Decline("aten is as quick on images of this shape")
FEW_CHANNELS = Decline("aten is as quick on so few channels")
ATOMICS = Decline("aten's atomics can be quicker, outside deterministic mode")

_FEWEST_MOVED = 1 << 22
"""Elements. On fewer, writing our tables takes longer than we then save."""
_FEWEST_COPIED = 1 << 20
_FEWEST_SORTED = 1 << 20
"""One sample's points times its channels. aten then takes as long as our ten launches."""
_FILLS_THE_GPU = 1 << 18
"""Points. aten gives each one a thread."""

# aten's gradients that use no atomics. All the others raise in deterministic mode.
_REPEATABLE = "upsample_nearest", "_upsample_nearest", "avg_pool2d", "max_pool2d"


def no_gain_from_windows(at: Context, job: resample.Resampling) -> Decline | None:
    has_atomics = job.is_transposed and not at.op.startswith(_REPEATABLE)
    if has_atomics and at.deterministic:
        return None
    if "upsample" in at.op and job.source.shape == job.target.shape:  # aten just copies
        return AS_QUICK
    if has_atomics:
        # For a maximum, aten clears the result and then touches only one pixel of each window.
        return ATOMICS if job.combine == "chosen" or _waits_on_taps(job, job.source.numel) else None
    if job.combine != "sum":
        return _no_gain_on_maxima(job)
    if job.is_copy:
        return _no_gain_on_copy(at, job)
    if "nearest" in at.op:
        return _no_gain_on_nearest_gradient(job)
    if "avg_pool" in at.op and not job.is_transposed:
        along, *others = (reach.taps for reach in job.reaches)
        if along > 32 * prod(others):  # we add up a row of a window in one thread
            return AS_QUICK
        is_fixed = at.op == "avg_pool2d" and not job.is_interleaved
        reads_once = along * job.reaches[0].targets < 2 * job.reaches[0].sources
        if (
            is_fixed and prod(others) == 1 and along >= 4 and reads_once
        ):  # as `avg_pool1d` often does
            return AS_QUICK
        return None if job.is_interleaved or _fills_threads(job.channels) else FEW_CHANNELS
    return None


def _no_gain_on_copy(at: Context, job: resample.Resampling) -> Decline | None:
    sources, targets, is_resizing = job.source.numel, job.target.numel, "upsample" in at.op
    loops_over_samples = is_resizing and len(job.dims) != 2  # in each of aten's threads
    if loops_over_samples and job.target.shape[0] >= 64:
        return None
    if greatest(sources, targets) < _FEWEST_MOVED:
        return SMALL
    if not (job.channels >= 8 if job.is_interleaved else _fills_threads(job.planes)):
        return FEW_CHANNELS
    # aten is held up by its writes, and not by its reads.
    least_growth = 1 if loops_over_samples else 2
    is_as_quick = is_resizing and targets < least_growth * sources and not job.is_interleaved
    return AS_QUICK if is_as_quick else None


def _no_gain_on_maxima(job: resample.Resampling) -> Decline | None:
    """aten is quickest on the forward op of a contiguous image with a fixed window."""
    sources, targets = job.source.numel, job.target.numel
    is_plain = not (job.is_transposed or job.is_interleaved or job.dims[0].window.kind == ADAPTIVE)
    if greatest(sources, targets) < (_FEWEST_MOVED if is_plain else _FEWEST_MOVED // 4):
        return SMALL
    if not (job.channels >= 4 if job.is_interleaved else _fills_threads(job.planes)):
        return FEW_CHANNELS
    if job.is_transposed:
        return None
    window = prod(reach.taps for reach in job.reaches)
    if window > 64 and targets < 1 << 19:  # with four channels each, our threads are too few
        return AS_QUICK
    is_near_floor = is_plain and job.source.itemsize == 4 and len(job.dims) == 2
    return AS_QUICK if is_near_floor and window * targets < 2 * sources else None


def _no_gain_on_nearest_gradient(job: resample.Resampling) -> Decline | None:
    """aten gives a thread to each element of one sample. That is slow if they are few, or have
    little to add up, or very much."""
    if prod(job.target.shape[1:]) <= 1 << 15:
        return SMALL if _waits_on_taps(job, prod(job.source.shape[1:])) else None
    along = job.reaches[0]
    is_moderate = 2 * along.sources > 5 * along.targets and along.sources < 12 * along.targets
    if len(job.dims) == 1 or is_moderate:
        return AS_QUICK
    return None if job.channels >= 8 and _fills_threads(job.channels) else FEW_CHANNELS


def _waits_on_taps(job: resample.Resampling, elements: int) -> bool:
    """On a small channels-last gradient, our few threads each read many taps, one after another."""
    return job.is_interleaved and elements < 1 << 17 and job.source.numel > 8 * job.target.numel


def _fills_threads(planes: int) -> bool:
    """A thread does the work of `PLANES`, however many exist."""
    return 3 * round_up(planes, PLANES) <= 4 * planes


def no_gain_from_sampling(job: sample.Sampler) -> Decline | None:
    """We gain by reading a point's channels together, or by sharing many of them among threads.
    With one or two, finding the point is most of the work, and we do that more quickly."""
    channels = job.x.shape[1]
    if channels <= 2:
        return None
    if job.x.strides[1] == 1:
        return None if channels >= (12 if job.is_nearest else 8) else FEW_CHANNELS
    if channels >= 56:  # aten's threads are too few, unless one image has very many points
        return None if job.points < _FILLS_THE_GPU or repays_a_copy(job) else AS_QUICK
    has_reuse = job.points >= 2 * job.pixels and not job.is_nearest
    return None if channels >= 32 and has_reuse else AS_QUICK


def repays_a_copy(job: sample.Sampler) -> bool:
    """Of the image, to channels-last. Without it, each element of a point is in another sector."""
    samples, channels, *_ = job.x.shape
    is_large = channels >= 64 or samples * channels * job.points >= _FEWEST_COPIED
    return channels >= 32 and is_large and job.points >= 2 * job.pixels


def no_gain_from_cells(at: Context, job: sample.Sampler, wants_image: bool) -> Decline | None:
    """One sort must serve many channels, and we visit every pixel however few the points. aten is
    at its best on a smooth warp of contiguous float32 planes, and its half-precision atomics are
    slow. Its gradient for the grid does not depend on the batch, so this may not."""
    channels, is_half = job.x.shape[1], job.x.itemsize == 2
    if at.deterministic or (channels >= 384 and 16 * job.points >= job.pixels):
        return None
    if job.is_nearest or 2 * job.points < job.pixels:
        return ATOMICS
    if not wants_image:
        return None if channels >= 56 else FEW_CHANNELS
    is_crowded = job.points >= 4 * job.pixels and channels * job.points >= _FEWEST_SORTED
    if is_crowded and channels >= (4 if is_half else 16):
        return None
    if job.has_pieces and channels >= 60 and (is_half or job.x.strides[1] == 1):
        return None
    return None if is_half and channels >= 190 else ATOMICS


MOST_STEM_CHANNELS = 4
"""Of the input. With more, cuDNN's own use of the tensor cores wastes little."""


def no_gain_from_stem(job: convolve.Convolution) -> Decline | None:
    if prod(job.shape[1:]) < 1 << 10:  # a usual batch of these does not repay our second launch
        return SMALL
    # Channels-last, we would store channels that are no whole vectors element by element.
    return AS_QUICK if job.is_channels_last and job.shape[1] % 8 else None


def no_gain_from_stem_sums(job: convolve.Convolution) -> Decline | None:
    """The gradient for the filters adds up the whole batch, whose size may therefore decide.

    Our warps' partial sums grow with the filters, and only many pixels repay them. cuDNN is at its
    best channels-last, and on four channels, which it need not pad. It is slow on one channel.
    """
    if prod(job.shape) < 1 << 17:
        return SMALL
    channels = job.x.shape[1]
    many_weights, few_pixels = (1 << 13, 1 << 18) if job.is_channels_last else (1 << 15, 12_000)
    if channels == 1 or job.weight.numel < many_weights:
        return None
    return AS_QUICK if channels == 4 or job.pixels < few_pixels else None


def no_gain_from_depthwise(job: convolve.Convolution) -> Decline | None:
    """For the forward op. A thread does the work of at least four rows, however many exist."""
    return AS_QUICK if job.shape[2] < 3 else None
