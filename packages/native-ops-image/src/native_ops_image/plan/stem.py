"""The launches of a convolution of an image that has only a few channels, and of its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from native_core.kit.formats import (
    channels_last_strides,
    format_strides,
    is_channels_last,
    suggests_channels_last,
)
from native_core.kit.integers import ceil_div, gcd, greatest, round_up
from native_core.kit.plan import Context, Decline, Launch, Plan, View
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_image import worth
from native_ops_image.plan.filter_sums import FilterGradients
from native_ops_image.plan.resample import INVALID, TOO_LARGE
from native_ops_image.spec import (
    ALONG_CHANNELS,
    ALONG_PLANES,
    BY_ELEMENTS,
    MAX_COUNT,
    MOST_PADDED_LENGTH,
    STEM_CHANNELS,
    STEM_COLUMNS,
    STEM_GRADIENT_BLOCKS,
    STEM_TAPS,
    STEM_THREADS,
    STEP_BYTES,
    TAP_BYTES,
    WARP,
    StemFiltersSpec,
    StemGradientSpec,
    StemGrid,
    StemSpec,
    Strides,
)
from native_ops_image.variants import STEM_WIDTHS

if TYPE_CHECKING:
    from native_ops_image.plan.convolve import Convolution

_ITEMSIZE = 2
_VECTOR = VECTOR_BYTES // _ITEMSIZE
_LEAST_CHUNK = 4 * WARP  # pixels, which repay a warp's storing of its sums


def forward(at: Context, job: Convolution) -> Plan | Decline:
    if reason := _obstacle(job) or (None if at.force else worth.no_gain_from_stem(job)):
        return reason
    steps, overlap = Steps(at.device), at.device.can_overlap
    strides = format_strides(job.shape, job.is_channels_last)
    result = steps.output(job.shape, job.x.dtype, strides=strides)
    count, width = ceil_div(job.taps, STEM_TAPS), _width(job)
    scratch = steps.scratch([count * (STEM_TAPS * TAP_BYTES + _tiles(job) * STEP_BYTES)], "uint8")

    access = _access(View(job.shape, strides, job.x.dtype))
    blocks = _tiles(job) * ceil_div(job.pixels, STEM_THREADS)
    grid = StemGrid(blocks, job.pixels, job.shape[1], job.taps, count, access)
    sizes = _sizes(job, job.weight.strides, strides, grid)
    steps.launches += (
        Launch(StemFiltersSpec(width, overlap), [job.weight, scratch, sizes]),
        Launch(StemSpec(job.x.dtype, width, overlap), [job.x, result, scratch, sizes]),
    )
    steps.names.append("stem")
    return steps.plan()


def backward(at: Context, job: Convolution, grad: View, mask: Sequence[bool]) -> Plan | Decline:
    if mask[0]:
        return Decline("the gradient for an image of few channels stays on cuDNN")
    if reason := _obstacle(job, grad) or (None if at.force else worth.no_gain_from_stem_sums(job)):
        return reason
    access, channels = _access(grad), job.shape[1]
    if access == BY_ELEMENTS and channels % _VECTOR:
        return Decline("neither the gradient's channels nor its planes are whole vectors")

    steps, dtype = Steps(at.device), job.x.dtype
    strides = format_strides(job.weight.shape, _has_channels_last_gradient(job))
    steps.output_if(False, job.x.shape, dtype)
    of_weight = steps.output(job.weight.shape, dtype, strides=strides)
    gradients = FilterGradients(job.weight, of_weight, steps.output_if(mask[2], [channels], dtype))
    source = steps.source(grad, access != BY_ELEMENTS, channels_last_strides(grad.shape))

    # One wave of warps, whose sums then take as much scratch as their registers.
    count, warps = ceil_div(job.taps + 1, STEM_COLUMNS), STEM_THREADS // WARP
    most = greatest(STEM_GRADIENT_BLOCKS * warps * at.device.sms // (count * _tiles(job)), 1)
    chunk = round_up(greatest(ceil_div(job.pixels, most), _LEAST_CHUNK), WARP)
    splits = ceil_div(job.pixels, chunk)
    blocks = ceil_div(splits * count * _tiles(job), warps)
    grid = StemGrid(blocks, job.pixels, channels, job.taps, count, access, splits, chunk)

    parts = steps.scratch([splits * gradients.sums])
    sizes = _sizes(job, strides, source.strides, grid)
    spec = StemGradientSpec(dtype, access != ALONG_PLANES)
    steps.launches.append(Launch(spec, [job.x, source.reference, parts, sizes]))
    gradients.add_parts(steps, parts, splits)
    steps.names.append("stem")
    return steps.plan()


def _obstacle(job: Convolution, *others: View) -> Decline | None:
    x, weight = job.x, job.weight
    if weight.shape[1] != x.shape[1]:
        return INVALID
    if x.itemsize != _ITEMSIZE:
        return Decline("a float32 convolution that is not depthwise stays on cuDNN")
    if any(window.length > MOST_PADDED_LENGTH and window.padding > 0 for window in job.windows):
        return Decline(f"a padded filter is longer than {MOST_PADDED_LENGTH}")
    reaches = [
        sum(n * step for n, step in zip(weight.shape[1:], view.strides[1:], strict=True))
        for view in (x, weight)
    ]
    strides = [stride for view in others for stride in view.strides[1:]]
    filters = _tiles(job) * STEM_CHANNELS * (job.taps + STEM_COLUMNS)
    result_row, warp_pixels = job.shape[1] * job.shape[3], job.pixels * _tiles(job)
    longest = greatest(warp_pixels, result_row, filters, *reaches, *strides)
    return TOO_LARGE if _ITEMSIZE * longest > MAX_COUNT else None


def _tiles(job: Convolution) -> int:
    return ceil_div(job.shape[1], STEM_CHANNELS)


def _has_channels_last_gradient(job: Convolution) -> bool:
    """The filters' gradient follows the image, once torch has given that the call's layout. One
    that a dim of one lets pass for that layout keeps its own strides."""
    return job.is_channels_last and (suggests_channels_last(job.x) or not is_channels_last(job.x))


def _access(view: View) -> int:
    """Which way a result or its gradient has whole vectors. Its rows must follow one another."""
    (_, channels, rows, columns), (sample, channel, down, across) = view.shape, view.strides
    if view.align < VECTOR_BYTES or (rows > 1 and down != columns * across):
        return BY_ELEMENTS
    if across == 1 and gcd(rows * columns, sample, channel) % _VECTOR == 0:
        return ALONG_PLANES
    if channel == 1 and gcd(channels, sample, across) % _VECTOR == 0:
        return ALONG_CHANNELS
    return BY_ELEMENTS


def _width(job: Convolution) -> int:
    """The most neighbouring taps that are always aligned, and enter the padding together."""
    x, across = job.x, job.windows[0]
    if x.strides[3] != 1:
        return 1
    sizes = across.inputs, across.length, across.stride, across.padding
    most = gcd(x.align // _ITEMSIZE, *sizes, *x.strides[:3])
    return next(width for width in STEM_WIDTHS if width <= most)


def _sizes(
    job: Convolution, of_weights: Sequence[int], of_result: Sequence[int], grid: StemGrid
) -> list[int]:
    (across, down), tensors = job.windows, (job.x.strides, of_weights, of_result)
    levels = across.length, down.length, across.outputs, across.outputs * down.outputs, _tiles(job)
    strides = (Strides.of(own, _ITEMSIZE) for own in tensors)
    return table(*strides, grid, across, down, *map(Level.of, levels))
