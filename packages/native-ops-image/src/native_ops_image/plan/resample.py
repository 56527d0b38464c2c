"""The one launch that applies windows, or their transposes, to every plane of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.formats import format_strides
from native_core.kit.integers import ceil_div, gcd, greatest, least
from native_core.kit.plan import Context, Decline, Launch, Plan, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import Level, table
from native_ops_image import tiling, worth
from native_ops_image.plan.teams import launch_teams
from native_ops_image.plan.windows import MAX_LENGTH, Dim, Reach, unchanged
from native_ops_image.spec import (
    MAX_COUNT,
    SLOPE_BITS,
    THREADS,
    Batch,
    Combine,
    PixelsSpec,
    PlanesSpec,
    Strides,
    Table,
)
from native_ops_image.tiling import Tiling
from native_ops_image.variants import choose_unroll, widths_of

INVALID = Decline("the arguments are empty, invalid or unusual")
TOO_LARGE = Decline("a size or a stride does not fit 32 bits")
TOO_WIDE = Decline("a window has thousands of positions along one dim")

_FEWEST_COPIED = 1 << 18  # on a smaller source, a launch costs more than reading it out of order


class Resampling(NamedTuple):
    dims: Sequence[Dim]
    """From the last dim to the first."""
    is_transposed: bool
    combine: Combine
    source: View
    target: View
    """It only describes the result."""

    @property
    def reaches(self) -> list[Reach]:
        return [dim.reach(self.is_transposed) for dim in self.dims]

    @property
    def channel_dim(self) -> int:
        return -len(self.dims) - 1

    @property
    def channels(self) -> int:
        return self.target.shape[self.channel_dim]

    @property
    def planes(self) -> int:
        return prod(self.target.shape[: self.channel_dim + 1])

    @property
    def is_interleaved(self) -> bool:
        """Whether a pixel's channels are neighbours. A target of one pixel does not say."""
        has_one_pixel = all(reach.targets == 1 for reach in self.reaches)
        view = self.source if has_one_pixel else self.target
        return self.channels > 1 and view.strides[self.channel_dim] == 1

    @property
    def is_copy(self) -> bool:
        takes_one = all(dim.taps == 1 and dim.window.divisor == 1 for dim in self.dims)
        return self.combine == "sum" and takes_one and not self.is_transposed


class Walked(NamedTuple):
    """The tensors that a kernel walks together: the source, the target and any indices."""

    itemsizes: Sequence[int]
    aligns: Sequence[int]
    samples: Axis
    channels: Axis
    spatial: Sequence[Sequence[int]]
    """For each dim, from the last, its stride in each tensor."""

    def strides(self, width: int) -> list[Strides]:
        """With `width` channels in a piece."""
        channel = [width * stride for stride in self.channels.strides]
        rows = zip(self.itemsizes, self.samples.strides, channel, *self.spatial, strict=True)
        return [Strides(*(size * stride for stride in row)) for size, *row in rows]


def spatial_shape(at: Context, x: View) -> tuple[int, ...]:
    """For an op whose name has its rank, and whose input may lack a batch. Empty if it is bad."""
    rank = next(rank for rank in (1, 2, 3) if f"{rank}d" in at.op)
    return x.shape[-rank:] if len(x.shape) - rank in (1, 2) and x.numel > 0 else ()


def forward(
    at: Context, x: View, dims: Sequence[Dim | None], is_last: bool, combine: Combine = "sum"
) -> Plan | Decline:
    """`dims` are in the tensor's order. `is_last` makes the result channels-last."""
    if not (found := _complete(dims)):
        return INVALID
    target = _result(_output_shape(x.shape, found), x.dtype, is_last)
    return _resample(at, Resampling(found, False, combine, x, target), None)


def backward(
    at: Context,
    grad: View,
    shape: Sequence[int],
    dims: Sequence[Dim | None],
    is_last: bool,
    indices: View | None = None,
) -> Plan | Decline:
    """`shape` is that of the forward op's input, and `indices` are those of its maxima."""
    if not (found := _complete(dims)) or grad.shape != _output_shape(shape, found):
        return INVALID
    if indices and (indices.shape != grad.shape or indices.dtype != "int64"):
        return INVALID
    target = _result(tuple(shape), grad.dtype, is_last)
    return _resample(
        at, Resampling(found, True, "chosen" if indices else "sum", grad, target), indices
    )


def _complete(dims: Sequence[Dim | None]) -> list[Dim]:
    return [dim for dim in reversed(dims) if dim] if all(dims) else []


def _output_shape(shape: Sequence[int], dims: Sequence[Dim]) -> tuple[int, ...]:
    return (*shape[: -len(dims)], *(dim.window.outputs for dim in reversed(dims)))


def _result(shape: tuple[int, ...], dtype: str, is_last: bool) -> View:
    return View(shape, format_strides(shape, is_last), dtype)


def _resample(at: Context, job: Resampling, indices: View | None) -> Plan | Decline:
    reaches, target = job.reaches, job.target
    if greatest(*(n for reach in reaches for n in reach[:2])) > MAX_LENGTH:
        return TOO_LARGE
    if job.combine != "sum" and prod(dim.window.inputs for dim in job.dims) > MAX_COUNT:
        return TOO_LARGE
    has_teams = tiling.suits_teams(job)
    if not (at.force or has_teams) and (reason := worth.no_gain_from_windows(at, job)):
        return reason

    steps = Steps(at.device)
    tensors = [steps.source(job.source, True) if has_teams else _in_order(steps, job, job.source)]
    for dtype in (target.dtype, "int64")[: 1 + (job.combine == "largest")]:
        output = steps.output(target.shape, dtype, strides=target.strides)
        tensors.append(Source(output, target.strides))
    if indices:
        tensors.append(_in_order(steps, job, indices))
    launch = _team_launch(job, tensors) if has_teams else _launch(at, job, tensors)
    if isinstance(launch, Decline):
        return launch
    steps.launches.append(launch)
    steps.names.append(type(launch.spec).__name__.removesuffix("Spec").lower())
    return steps.plan()


def _team_launch(job: Resampling, tensors: Sequence[Source]) -> Launch | Decline:
    walked, plane = _walk(job, tensors), prod(dim.window.inputs for dim in job.dims)
    strides = (stride for own in walked.strides(1) for stride in own[1:])
    fits = greatest(job.target.numel, plane, *strides) <= MAX_COUNT
    return launch_teams(job, walked, tensors) if fits else TOO_LARGE


def _in_order(steps: Steps, job: Resampling, view: View) -> Source:
    """A copy, if neighbouring threads would read far apart and most of the tensor is needed."""
    inner = job.channel_dim if job.is_interleaved else -1
    reads = job.target.numel * prod(reach.taps for reach in job.reaches)
    is_scattered = view.shape[inner] > 1 and view.strides[inner] > 1
    if not (is_scattered and _FEWEST_COPIED <= view.numel <= reads):
        return steps.source(view, True)
    is_last = job.is_interleaved and len(view.shape) == len(job.dims) + 2
    return steps.source(view, False, _result(view.shape, view.dtype, is_last).strides)


def _walk(job: Resampling, tensors: Sequence[Source]) -> Walked:
    """Samples and channels become one axis where the strides allow it."""
    axes = [
        Axis(size, tuple(steps))
        for size, *steps in zip(job.target.shape, *(t.strides for t in tensors), strict=True)
    ][::-1]
    rank, nothing = len(job.dims), Axis(1, (0,) * len(tensors))
    channels, samples, *_ = *merged(axes[rank:]), nothing, nothing
    itemsizes = (job.source.itemsize, job.source.itemsize, 8)[: len(tensors)]
    spatial = [axis.strides for axis in axes[:rank]]
    return Walked(itemsizes, [t.align for t in tensors], samples, channels, spatial)


def _choose_kernel(
    at: Context, job: Resampling, walked: Walked, reaches: Sequence[Reach]
) -> tuple[PixelsSpec | PlanesSpec, Tiling]:
    dtype, rank, is_interleaved = job.source.dtype, max(len(job.dims), 2), job.is_interleaved
    samples, channels = walked.samples.size, walked.channels.size
    if job.combine == "sum" and tiling.suits_planes(reaches, samples, channels, is_interleaved):
        planes = PlanesSpec(dtype, _column_width(walked, reaches[0]), rank)
        if tile := tiling.choose_lines(reaches, samples, channels, planes.width, at.device):
            return replace(planes, unroll=choose_unroll(planes, reaches[1].taps)), tile

    width = _channel_width(walked, widths_of(job.combine, dtype))
    pixels = PixelsSpec(job.combine, dtype, width, rank)
    tile = tiling.choose_pixels(
        reaches, samples, channels // width, pixels.pieces, is_interleaved, at.device
    )
    innermost = reaches[1 if job.combine == "sum" else 0]
    return replace(pixels, unroll=choose_unroll(pixels, innermost.taps)), tile


def _launch(at: Context, job: Resampling, tensors: Sequence[Source]) -> Launch | Decline:
    walked, dims = _walk(job, tensors), [*job.dims, unchanged(1), unchanged(1)][:3]
    reaches = [dim.reach(job.is_transposed) for dim in dims]
    spec, tile = _choose_kernel(at, job, walked, reaches)
    if tile.shared_bytes > tiling.MOST_SHARED_BYTES:
        return TOO_WIDE

    channel_width = spec.width if isinstance(spec, PixelsSpec) else 1
    tiles = [ceil_div(reach.targets, rows) for reach, rows in zip(reaches, tile.rows, strict=True)]
    units, table_rows = walked.samples.size * tile.groups, sum(tile.rows[: spec.rank])
    divides = not job.is_transposed and any(dim.window.divisor != 1 for dim in dims)
    batch = Batch(
        blocks=prod(tiles) * ceil_div(units, tile.block_units),
        shared_bytes=tile.shared_bytes,
        units=units,
        block_units=tile.block_units,
        pieces=walked.channels.size // channel_width,
        table_shares=greatest(THREADS // table_rows, 1),
        is_transposed=int(job.is_transposed),
        divides=int(divides),
        is_copy=int(job.is_copy),
    )
    strides = [*walked.strides(channel_width), Strides(0, 0, 0)][:3]
    if greatest(*batch, *(n for own in strides for n in own[1:])) > MAX_COUNT:
        return TOO_LARGE
    tables = map(_table, reaches, tile.rows, tiling.table_offsets(reaches, tile.rows))
    levels = map(Level.of, (*tiles, table_rows, tile.groups, tile.lanes, *tile.rows[:2]))
    records = batch, *strides, *(dim.window for dim in dims), *tables, *levels, tile.lines
    references = [*(tensor.reference for tensor in tensors), None][:3]
    return Launch(spec, [*references, *(dim.scale for dim in dims), table(*records)])


def _table(reach: Reach, rows: int, offset: int) -> Table:
    slope = (reach.sources << SLOPE_BITS) // reach.targets
    before, after = (least(margin, reach.sources) for margin in (reach.before, reach.after))
    return Table(offset, rows, reach.targets - rows, slope, before, after)


def _column_width(walked: Walked, along: Reach) -> int:
    """The source's columns that can be loaded together."""
    (step, *others), axes = (row[0] for row in walked.spatial), (walked.samples, walked.channels)
    if step != 1:
        return 1
    align = walked.aligns[0] // walked.itemsizes[0]
    common = gcd(along.sources, align, *others, *(axis.stride for axis in axes))
    return next(width for width in (4, 2, 1) if common % width == 0)


def _channel_width(walked: Walked, widths: Sequence[int]) -> int:
    """The channels that can be loaded and stored together, in every tensor."""
    if any(stride != 1 for stride in walked.channels.strides):
        return 1
    aligns = (align // size for align, size in zip(walked.aligns, walked.itemsizes, strict=True))
    common = gcd(walked.channels.size, *aligns, *table(walked.samples.strides, *walked.spatial))
    return next(width for width in widths if common % width == 0)
