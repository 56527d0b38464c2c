"""`grid_sample` in two dims, as aten's op or as cuDNN's.

A team of threads reads a point's channels, in pieces of four if their number allows it, from copies
in which they are neighbours. The gradient for the input sorts the points by cell, and needs no
atomics.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import loops
from native_core.kit.formats import channels_last_strides
from native_core.kit.integers import ceil_div, gcd, greatest, least, power_below
from native_core.kit.plan import Context, Decline, Launch, Plan, View, Zero, contiguous_strides
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import Level, table
from native_cutedsl.sorting.plan import MAX_SORT_LENGTH, Results, add_sort
from native_ops_image import worth
from native_ops_image.plan.resample import INVALID, TOO_LARGE
from native_ops_image.plan.windows import MAX_LENGTH
from native_ops_image.spec import (
    CHUNK,
    MAX_COUNT,
    RECORD_BYTES,
    REFLECTION,
    ZEROS,
    CellsSpec,
    CornersSpec,
    SampleSpec,
    Sampling,
    Strides,
)

_BILINEAR, _NEAREST = range(2)
_AS_CUDNN = _BILINEAR, ZEROS, True
_WIDTH, _WARP = 4, 32
_TEAM = 4
"""The usual one. A warp then has eight points or pixels, and writes whole sectors of each plane."""
_PIECES_EACH = 4
_CROWD = 4
"""Points for each cell. From here, a cell's four sums take less room than its points' gradients."""


class Sampler(NamedTuple):
    x: View
    grid: View
    mode: int
    padding: int
    aligns: bool

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:2], *self.grid.shape[1:3]

    @property
    def points(self) -> int:
        """Of one sample, as are `pixels` and `cells`."""
        return self.grid.shape[1] * self.grid.shape[2]

    @property
    def pixels(self) -> int:
        return self.x.shape[2] * self.x.shape[3]

    @property
    def cells(self) -> int:
        return (self.x.shape[2] + 1) * (self.x.shape[3] + 1)

    @property
    def is_nearest(self) -> bool:
        return self.mode == _NEAREST

    @property
    def has_pieces(self) -> bool:
        return self.x.shape[1] % _WIDTH == 0

    @property
    def has_teams(self) -> bool:
        return self.x.shape[1] >= _TEAM

    def team(self, width: int, most: int) -> int:
        """So many channels that a thread would have more than a few pieces get a larger one."""
        each = power_below(greatest(self.x.shape[1] // (width * _PIECES_EACH), 1))
        return least(greatest(each, least(power_below(self.x.shape[1] // width), _TEAM)), most)

    def records(
        self, image: Sequence[int], values: Sequence[int], width: int, team: int
    ) -> list[int]:
        """From the strides of the image, and those of the values with their points in one dim."""
        (samples, channels, height, across), size = self.x.shape, self.x.itemsize
        (sample, row, column, coordinate), pieces = self.grid.strides, channels // width
        strides = (
            (*image[:2], image[3], image[2]),
            (sample, coordinate, column, row),
            (*values[:2], _point_stride(self.output_shape, values)),
        )
        options = int(self.is_nearest), self.padding, int(self.aligns)
        counts = self.points, self.cells, self.pixels, across, ceil_div(pieces, team)
        return table(
            *(Strides(*(size * stride for stride in own)) for own in strides),
            Sampling(
                samples * self.points, height, across, pieces, team.bit_length() - 1, *options
            ),
            *map(Level.of, (self.grid.shape[2], *counts)),
        )


def sample(
    at: Context, x: View, grid: View, mode: int, padding: int, aligns: bool
) -> Plan | Decline:
    job = Sampler(x, grid, mode, padding, aligns)
    if reason := _fault(job) or (not at.force and worth.no_gain_from_sampling(job)):
        return reason
    steps = Steps(at.device)
    # Every width and team gives the same bits, so the batch may choose them.
    is_copied = x.strides[1] != 1 and worth.repays_a_copy(job)
    image = steps.source(x, not is_copied, channels_last_strides(x.shape))
    width = _WIDTH if _is_in_pieces(x) or (is_copied and job.has_pieces) else 1
    # A large team writes single elements, and so serves only to fill the GPU.
    filling = power_below(greatest(at.device.sms * 1024 // (x.shape[0] * job.points), 1))
    team = job.team(width, least(greatest(filling, _TEAM if image.strides[1] == 1 else 1), _WARP))
    output = steps.output(job.output_shape, x.dtype)
    records = job.records(image.strides, contiguous_strides(job.output_shape), width, team)
    arguments = [image.reference, grid, output, None, records]
    steps.launches.append(Launch(SampleSpec(x.dtype, width, False), arguments))
    steps.names.append("points")
    return steps.plan()


def sample_backward(
    at: Context,
    grad: View,
    x: View,
    grid: View,
    mode: int,
    padding: int,
    aligns: bool,
    mask: Sequence[bool],
) -> Plan | Decline:
    """As in aten, the grid gets its gradient whatever the mask."""
    job = Sampler(x, grid, mode, padding, aligns)
    if reason := _fault(job, grad) or (not at.force and worth.no_gain_from_cells(at, job, mask[0])):
        return reason
    steps, width = Steps(at.device), _WIDTH if job.has_pieces else 1
    image_gradient = steps.output_if(mask[0], x.shape, x.dtype)
    grid_gradient = steps.output(grid.shape, x.dtype)
    is_ready = len(loops(grad.shape[2:], grad.strides[2:])) < 2
    is_ready &= _suits_teams(job, grad)
    values = steps.source(grad, is_ready, channels_last_strides(grad.shape))

    if job.is_nearest:
        steps.launches.append(Zero(grid_gradient))
    else:
        # Where few of its pixels are read, single elements are quicker than a copy of them all.
        is_sparse = 8 * job.points < job.pixels
        image = steps.source(x, is_sparse or _suits_teams(job, x), channels_last_strides(x.shape))
        own_width = 1 if is_sparse else width
        team = job.team(own_width, _WARP) if job.has_teams else 1
        records = job.records(image.strides, values.strides, own_width, team)
        arguments = [image.reference, grid, values.reference, grid_gradient, records]
        steps.launches.append(Launch(SampleSpec(x.dtype, own_width, True), arguments))
    steps.names.append("points")
    if image_gradient is not None:
        _add_corners(steps, job, Source(image_gradient, contiguous_strides(x.shape)), values, width)
    return steps.plan()


def cudnn_sample(at: Context, x: View, grid: View) -> Plan | Decline:
    return sample(at, x, grid, *_AS_CUDNN)


def cudnn_sample_backward(at: Context, x: View, grid: View, grad: View) -> Plan | Decline:
    return sample_backward(at, grad, x, grid, *_AS_CUDNN, (True, True))


def _add_corners(steps: Steps, job: Sampler, target: Source, values: Source, width: int) -> None:
    (samples, channels, *_), dtype = job.x.shape, job.x.dtype
    points, cells, pieces = samples * job.points, samples * job.cells, channels // width
    team = job.team(width, _TEAM) if job.has_teams else 1
    sizes = job.records(target.strides, values.strides, width, team)
    unsorted, keys, order = (steps.scratch([points], t) for t in ("int32", "int32", "int64"))
    arguments = [job.grid, unsorted, None, None, None, cells, sizes]
    steps.launches.append(Launch(CellsSpec(dtype, False), arguments))
    listed = View((points,), (1,), "int32")
    add_sort(steps, listed, 0, False, points, Results(keys, order, (1,)), made_in=unsorted)

    records = steps.scratch([points * RECORD_BYTES], "uint8")
    starts = steps.scratch([cells + 1], "int32")
    arguments = [job.grid, keys, order, records, starts, cells, sizes]
    steps.launches.append(Launch(CellsSpec(dtype, True), arguments))

    chunks = ceil_div(points, CHUNK)
    is_crowded = int(job.points >= _CROWD * job.cells and (chunks + cells) * pieces <= MAX_COUNT)
    sums = steps.scratch([chunks + cells * is_crowded, 4 * channels])
    tensors = target.reference, values.reference, keys, records, starts, sums
    pixel_threads = samples * ceil_div(pieces, team) * job.pixels * team
    for of_chunks, threads in (True, chunks * pieces), (False, pixel_threads):
        spec = CornersSpec(dtype, width, of_chunks)
        steps.launches.append(Launch(spec, [*tensors, cells, is_crowded, threads, sizes]))
    steps.names.append("corners")


def _fault(job: Sampler, grad: View | None = None) -> Decline | None:
    x, grid = job.x, job.grid
    if job.mode not in (_BILINEAR, _NEAREST):
        return Decline("only the bilinear and nearest modes are supported")
    views = [x, grid, *([grad] if grad else [])]
    if any(len(view.shape) != 4 or view.numel == 0 or view.dtype != x.dtype for view in views):
        return INVALID
    if grid.shape[0] != x.shape[0] or grid.shape[3] != 2 or not ZEROS <= job.padding <= REFLECTION:
        return INVALID
    if grad and grad.shape != job.output_shape:
        return INVALID
    samples, channels, *lengths = x.shape
    points, row_bytes = samples * job.points, lengths[1] * channels * x.itemsize
    strides = [stride * x.itemsize for view in views for stride in view.strides[1:]]
    strides += [row_bytes, *(x.itemsize * n for n in (job.points, job.pixels))]
    counts = [points * job.team(1, _WARP)]
    if grad:
        counts += [
            samples * job.cells,
            ceil_div(points, CHUNK) * channels,
            x.numel + 3 * x.numel // channels,
        ]
    fits = greatest(*strides, *counts) <= MAX_COUNT and greatest(*lengths) <= MAX_LENGTH
    return None if fits and points <= MAX_SORT_LENGTH else TOO_LARGE


def _is_in_pieces(view: View) -> bool:
    """Whether every four channels can be loaded together."""
    others = (view.strides[dim] for dim in (0, 2, 3) if view.shape[dim] > 1)
    common = gcd(view.shape[1], view.align // view.itemsize, *others)
    return view.strides[1] == 1 and common % _WIDTH == 0


def _suits_teams(job: Sampler, view: View) -> bool:
    return _is_in_pieces(view) if job.has_pieces else view.strides[1] == 1 or not job.has_teams


def _point_stride(shape: Sequence[int], strides: Sequence[int]) -> int:
    return next((axis.stride for axis in loops(shape[2:], strides[2:])), 0)
