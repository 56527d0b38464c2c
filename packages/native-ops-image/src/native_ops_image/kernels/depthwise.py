"""A depthwise convolution of contiguous rows, and its gradients.

A thread has a small tile of one plane. It loads all that the tile's filters cover, so each element
serves several products, and the L1 cache serves the rims that neighbouring tiles share.

A product with a position outside the image is skipped, and the others are fused into the sum in the
order of their taps. So the result and the input's gradient have the bits of aten's own kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import advance, load_input, store_global
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import emit, larger, smaller
from native_ops_image.kernels.tables import Tensor
from native_ops_image.spec import (
    DEPTHWISE_THREADS,
    WIDE,
    DepthwiseGrid,
    DepthwiseSpec,
    Extent,
    Strides,
)


class DepthwiseJob(NamedTuple):
    inputs: Tensor
    outputs: Tensor
    """Either may be a gradient, and one of them the result."""
    filters: Any
    """Or for their gradient, the warps' sums."""
    bias: Any
    grid: DepthwiseGrid
    across: Extent
    down: Extent
    levels: tuple[Level, ...]
    """They divide a tile's number: by the tiles across, those down, and the channels."""


class Tap(NamedTuple):
    """One product along one dim. Positions count from the tile's start."""

    output: int
    input: int
    weight: int


class Element(NamedTuple):
    value: Float32
    exists: Boolean


class Patch(NamedTuple):
    """A tile's surroundings in one plane of the inputs or of the outputs."""

    plane: Int64
    row_bytes: Int32
    first: tuple[Int32, Int32]
    """The row and the column at which the tile starts, which may be outside the plane."""
    shape: tuple[Int32, Int32]
    dtype: str
    width: int

    def holds(self, row: int, column: int) -> Boolean:
        """Whether the piece that starts there is in the plane."""
        (top, left), (rows, columns) = self.first, self.shape
        return (Uint32(top + row) < Uint32(rows)) & (Uint32(left + column) < Uint32(columns))

    def address(self, row: int, column: int) -> Int64:
        """That of the nearest piece in the plane. A load of it needs no predicate, of which there
        are so few that the compiler would put off each load until its use."""
        (top, left), (rows, columns) = self.first, self.shape
        left = larger(smaller(left + column, columns - self.width), 0)
        start = advance(self.plane, left, Int32(ITEMSIZE[self.dtype]))
        return advance(start, larger(smaller(top + row, rows - 1), 0), self.row_bytes)

    def load(self, rows: Iterable[int], columns: Iterable[int]) -> dict[tuple[int, int], Element]:
        """Of a piece on the rim, only the aligned part that holds these columns is loaded."""
        pieces = groupby(sorted(set(columns)), lambda column: column // self.width)
        spans = [(self.width * number, _aligned_span(list(own))) for number, own in pieces]
        elements, itemsize = {}, ITEMSIZE[self.dtype]
        for row, (piece, span) in product(sorted(set(rows)), spans):
            address = self.address(row, piece) + (span[0] - piece) * itemsize
            values = unpack(load_input(address, len(span) * itemsize), self.dtype, len(span))
            for column, value in zip(span, values, strict=True):
                elements[row, column] = Element(value, self.holds(row, piece))
        return elements

    def store(self, rows: Sequence[Sequence[Float32]]) -> None:
        for row, values in enumerate(rows):
            for column in range(0, len(values), self.width):
                piece, exists = values[column : column + self.width], self.holds(row, column)
                put(store_global, self.address(row, column), piece, self.dtype, exists)


class Depthwise:
    def __init__(self, spec: DepthwiseSpec) -> None:
        self.spec = spec
        self.down, self.across = _taps(spec, spec.rows), _taps(spec, spec.columns)

    @cute.jit
    def __call__(
        self,
        inputs: Int64,
        outputs: Int64,
        filters: Int64,
        bias: Int64,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        job = _read_job((inputs, outputs), filters, bias, sizes)
        self.convolve(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(DEPTHWISE_THREADS, 1, 1),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            max_number_threads=(DEPTHWISE_THREADS, 1, 1),
            min_blocks_per_mp=3,  # or the compiler delays loads, to save registers
            stream=stream,
        )

    @cute.kernel
    def convolve(self, job: DepthwiseJob) -> None:
        self.run(job)

    def run(self, job: DepthwiseJob) -> None:
        thread = block.index() * DEPTHWISE_THREADS + block.thread()
        if self.spec.role == "filter_gradient":
            self.add_chunk(job, thread >> 5)
        else:
            when(thread < job.grid.tiles, lambda _: self.make_tile(job, thread), ())

    def patches(
        self, job: DepthwiseJob, sample: Int32, channel: Int32, row: Int32, column: Int32
    ) -> tuple[Patch, Patch]:
        """Those of the inputs and of the outputs, for the tile in this row and column of tiles."""
        spec, down, across = self.spec, job.down, job.across
        top, left = row * spec.rows, column * spec.columns

        def patch(tensor: Tensor, first: Any, shape: Any, width: int) -> Patch:
            (plane,) = tensor.pieces(tensor.pixel(sample), [channel])
            return Patch(plane, tensor.strides.y, first, shape, spec.dtype, width)

        first_input = down.first_input + top * spec.stride, across.first_input + left * spec.stride
        first_output = down.first_output + top, across.first_output + left
        return (
            patch(job.inputs, first_input, (down.inputs, across.inputs), spec.width),
            patch(job.outputs, first_output, (down.outputs, across.outputs), spec.output_width),
        )

    def make_tile(self, job: DepthwiseJob, number: Int32) -> tuple[()]:
        spec, itemsize, length = self.spec, ITEMSIZE[self.spec.dtype], self.spec.length
        number, column = split_by(job.levels[0], number)
        number, row = split_by(job.levels[1], number)
        sample, channel = split_by(job.levels[2], number)
        source, target = self.patches(job, sample, channel, row, column)
        down, across = self.down, self.across
        if spec.role == "input_gradient":
            source, target = target, source
            down, across = ([Tap(i, o, w) for o, i, w in taps] for taps in (down, across))

        elements = source.load((tap.input for tap in down), (tap.input for tap in across))
        start = advance(job.filters, channel, Int32(length**2 * itemsize))
        loads = [load_input(start + k * itemsize, itemsize) for k in range(length**2)]
        has_bias = job.bias != 0 if spec.role == "output" else False
        loads.append(load_input(advance(job.bias, channel, Int32(itemsize)), itemsize, has_bias))
        *weights, bias = (unpack(words, spec.dtype, 1)[0] for words in loads)

        sums = {(y.output, x.output): bias for y, x in product(down, across)}
        # Row by row of the source, in the direction in which each sum's taps come in order.
        sign = -1 if spec.role == "input_gradient" else 1
        for y, x in sorted(product(down, across), key=lambda t: [sign * tap.input for tap in t]):
            (value, exists), place = elements[y.input, x.input], (y.output, x.output)
            weight = weights[y.weight * length + x.weight]
            sums[place] = _add_product(sums[place], weight, value, exists)
        rows, columns = (sorted({tap.output for tap in taps}) for taps in (down, across))
        target.store([[sums[y, x] for x in columns] for y in rows])
        return ()

    def add_chunk(self, job: DepthwiseJob, number: Int32) -> None:
        """A warp's part of one channel's sums: one for each weight, and then the bias's."""
        grid, down, across, length = job.grid, self.down, self.across, self.spec.length
        split, channel = split_by(job.levels[2], number)

        def add_tile(numbers: list[Int32], before: list[Float32]) -> list[Float32]:
            number, column = split_by(job.levels[0], numbers[0])
            sample, row = split_by(job.levels[1], number)
            inputs, outputs = self.patches(job, sample, channel, row, column)
            grads = outputs.load((tap.output for tap in down), (tap.output for tap in across))
            elements = inputs.load((tap.input for tap in down), (tap.input for tap in across))
            sums = list(before)
            for y, x in sorted(product(down, across), key=lambda t: (t[0].input, t[0].output)):
                grad, element = grads[y.output, x.output], elements[y.input, x.input]
                k, exists = y.weight * length + x.weight, grad.exists & element.exists
                sums[k] = _add_product(sums[k], grad.value, element.value, exists)
            for grad in grads.values():
                sums[-1] = _add_product(sums[-1], grad.value, Float32(1), grad.exists)
            return sums

        start = split * grid.chunk
        walk = Walk(start + warp.lane(), smaller(start + grid.chunk, grid.tiles), Int32(warp.SIZE))
        sums = sweep(walk, add_tile, [Float32(0)] * (length**2 + 1))
        start = advance(job.filters, number, Int32(4 * len(sums)))
        writes = (warp.lane() == 0) & (split < grid.splits)
        for k, own in enumerate(sums):
            total = warp.butterfly(own, Float32.__add__)
            put(store_global, start + 4 * k, [total], "float32", writes)


def _taps(spec: DepthwiseSpec, outputs: int) -> list[Tap]:
    """All that make a tile of so many outputs, or the gradient of the inputs that lie under it."""
    every = [
        Tap(output, output * spec.stride + weight - spec.length // 2, weight)
        for output in range(-spec.length, outputs + spec.length)
        for weight in range(spec.length)
    ]
    if spec.role == "input_gradient":
        return [tap for tap in every if 0 <= tap.input < outputs * spec.stride]
    return [tap for tap in every if 0 <= tap.output < outputs]


def _aligned_span(columns: Sequence[int]) -> range:
    """The fewest that include these, are a power of two, and start at a multiple of that."""
    count = 1 << (columns[0] ^ columns[-1]).bit_length()
    return range(columns[0] & -count, (columns[0] & -count) + count)


def _add_product(total: Float32, a: Float32, b: Float32, where: Boolean) -> Float32:
    text = "@$1 fma.rn.f32 $0, $2, $3, $0;"
    return emit(text, [Float32], Boolean(where), a, b, total, effects=False, updates=True)[0]


def _read_job(starts: Sequence[Int64], filters: Int64, bias: Int64, sizes: Int64) -> DepthwiseJob:
    kinds = [Strides, Strides, DepthwiseGrid, Extent, Extent, Level, Level, Level]
    records = read_records(sizes, kinds, WIDE)
    inputs, outputs = map(Tensor, starts, records)
    grid, across, down, *levels = records[2:]
    return DepthwiseJob(inputs, outputs, filters, bias, grid, across, down, tuple(levels))
