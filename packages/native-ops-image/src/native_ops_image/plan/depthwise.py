"""The launches of a depthwise convolution, and of its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from native_core.kit.axes import is_run
from native_core.kit.integers import ceil_div, gcd, greatest, least
from native_core.kit.plan import (
    Context,
    Decline,
    Launch,
    Plan,
    Reference,
    View,
    contiguous_strides,
)
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import Level, table
from native_ops_image import worth
from native_ops_image.plan.filter_sums import FilterGradients
from native_ops_image.plan.resample import TOO_LARGE
from native_ops_image.spec import (
    DEPTHWISE_THREADS,
    MAX_COUNT,
    WARP,
    DepthwiseGrid,
    DepthwiseSpec,
    Extent,
    Role,
    Strides,
    Window,
)
from native_ops_image.variants import DEPTHWISE_LENGTHS, DEPTHWISE_STRIDES, depthwise_widths

if TYPE_CHECKING:
    from native_ops_image.plan.convolve import Convolution

UNSUITED = Decline("a depthwise filter must be 3, 5 or 7 square, with a stride of 1 or 2")

_MOST_TILES_EACH = 8
"""For a thread that adds up a filter's gradient. They repay its warp's joining of the sums."""
_WARPS_PER_SM = 48  # three waves


def forward(at: Context, job: Convolution, bias: View | None) -> Plan | Decline:
    if reason := _obstacle(job, job.x) or (None if at.force else worth.no_gain_from_depthwise(job)):
        return reason
    launches = _Launches(at, job)
    steps, shape = launches.steps, job.shape
    result = Source(steps.output(shape, job.x.dtype), contiguous_strides(shape))
    biases = bias and launches.packed(bias)
    launches.add("output", launches.rows_of(job.x), result, launches.packed(job.weight), biases)
    return steps.plan()


def backward(at: Context, job: Convolution, grad: View, mask: Sequence[bool]) -> Plan | Decline:
    if reason := _obstacle(job, job.x, grad):
        return reason
    launches, x = _Launches(at, job), job.x
    steps, grads = launches.steps, launches.rows_of(grad)
    shapes = x.shape, job.weight.shape, job.weight.shape[:1]
    of_input, of_filters, of_bias = map(steps.output_if, mask, shapes, [x.dtype] * 3)
    if of_filters or of_bias:
        gradients = FilterGradients(job.weight, of_filters, of_bias)
        launches.add_filter_gradient(launches.rows_of(x), grads, gradients)
    if of_input:  # last, so that the next op finds its end in the L2 cache
        result = Source(of_input, contiguous_strides(x.shape))
        launches.add("input_gradient", result, grads, launches.packed(job.weight))
    return steps.plan()


def _obstacle(job: Convolution, *operands: View) -> Decline | None:
    (across, down), (samples, channels, *_) = job.windows, job.x.shape
    if job.weight.shape[:2] != (channels, 1):
        return Decline("a depthwise convolution must have one filter for each channel")
    if across.length != down.length or across.length not in DEPTHWISE_LENGTHS:
        return UNSUITED
    if across.stride != down.stride or across.stride not in DEPTHWISE_STRIDES:
        return UNSUITED
    # No tensor has a larger plane than this, and no launch more tiles than there are such planes.
    rows, columns = (window.inputs + 2 * window.padding + 2 for window in (down, across))
    strides = [stride for view in operands for stride in view.strides[1:]]
    tiles = samples * channels * ceil_div(rows, 4) * columns
    nbytes = job.x.itemsize * greatest(rows * columns, *strides)
    return TOO_LARGE if greatest(tiles, nbytes, 64 * channels) > MAX_COUNT // 2 else None


class _Tiling(NamedTuple):
    """A kernel, and how its tiles cover a plane: across, and then down."""

    spec: DepthwiseSpec
    extents: Sequence[Extent]
    tiles: Sequence[int]


class _Launches:
    def __init__(self, at: Context, job: Convolution) -> None:
        self.job, self.steps = job, Steps(at.device)
        self.steps.names.append("depthwise")

    def rows_of(self, view: View) -> Source:
        """aten copies what is not contiguous. We need only each row to be."""
        return self.steps.source(view, view.strides[3] == 1 or view.shape[3] == 1)

    def packed(self, view: View) -> Reference:
        return self.steps.source(view, is_run(view.shape, view.strides)).reference

    def add(
        self,
        role: Role,
        inputs: Source,
        outputs: Source,
        filters: Reference,
        bias: Reference | None = None,
    ) -> None:
        tiling = self._tiling(role, inputs, outputs)
        tiles = prod(self.job.x.shape[:2]) * prod(tiling.tiles)
        grid = DepthwiseGrid(ceil_div(tiles, DEPTHWISE_THREADS), tiles)
        self._append(tiling, grid, inputs, outputs, filters, bias)

    def add_filter_gradient(self, inputs: Source, grads: Source, results: FilterGradients) -> None:
        tiling, steps = self._tiling("filter_gradient", inputs, grads), self.steps
        samples, channels, *_ = self.job.x.shape
        tiles = samples * prod(tiling.tiles)
        each = tiles * channels // (WARP * _WARPS_PER_SM * steps.device.sms)
        splits = ceil_div(tiles, WARP * least(greatest(each, 1), _MOST_TILES_EACH))
        chunk = WARP * ceil_div(tiles, WARP * splits)
        blocks = ceil_div(WARP * splits * channels, DEPTHWISE_THREADS)
        parts = steps.scratch([splits * results.sums])
        grid = DepthwiseGrid(blocks, tiles, splits, chunk)
        self._append(tiling, grid, inputs, grads, parts, None)
        results.add_parts(steps, parts, splits)

    def _tiling(self, role: Role, inputs: Source, outputs: Source) -> _Tiling:
        across, dtype, itemsize = self.job.windows[0], self.job.x.dtype, self.job.x.itemsize
        length, stride = int(across.length), int(across.stride)

        def widest(source: Source, columns: int) -> int:
            return gcd(source.align // itemsize, columns, *source.strides[:3])

        most = least(widest(inputs, across.inputs), stride * widest(outputs, across.outputs))
        is_centred = across.padding == length // 2
        widths = depthwise_widths(dtype, stride) if is_centred else [1]
        width = next(width for width in widths if width <= most)
        spec = DepthwiseSpec(role, dtype, length, stride, width)
        pairs = map(_cover_dim, [spec] * 2, self.job.windows, (spec.columns, spec.rows))
        extents, tiles = zip(*pairs, strict=True)
        return _Tiling(spec, extents, tiles)

    def _append(
        self,
        tiling: _Tiling,
        grid: DepthwiseGrid,
        inputs: Source,
        outputs: Source,
        filters: Reference,
        bias: Reference | None,
    ) -> None:
        spec, extents, tiles = tiling
        strides = [Strides.of(source.strides, self.job.x.itemsize) for source in (inputs, outputs)]
        sizes = table(*strides, grid, *extents, *map(Level.of, (*tiles, self.job.x.shape[1])))
        arguments = [inputs.reference, outputs.reference, filters, bias, sizes]
        self.steps.launches.append(Launch(spec, arguments))


def _cover_dim(spec: DepthwiseSpec, window: Window, outputs: int) -> tuple[Extent, int]:
    """For tiles of so many outputs. The kernel assumes a padding of half the length, so any other
    shifts the inputs."""
    shift = spec.length // 2 - window.padding
    if spec.role != "input_gradient":
        return Extent(window.inputs, window.outputs, 0, shift), ceil_div(window.outputs, outputs)
    first_output = (window.padding + spec.length // 2 * (spec.stride - 1)) // spec.stride
    first_output -= spec.length // 2
    first_input = first_output * spec.stride + shift
    tiles = ceil_div(window.inputs - first_input, outputs * spec.stride)
    return Extent(window.inputs, window.outputs, first_output, first_input), tiles
