"""Batch or group norm of a tensor whose channels lie side by side, as in channels-last.

It is a matrix with a column for each channel, or for each channel of several pixels, if that makes
whole vectors or cache lines. A batch of small planes is such a matrix too, with a row for each
sample. A thread keeps to a few neighbouring columns. One launch summarises tiles of rows from last
to first, and another writes them from first to last, so each starts on what L2 still holds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.joins import Fields, Slots, tree
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    Words,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import divide, select, smaller
from native_ops_norm.kernels.batch.formulas import Term, formula_for
from native_ops_norm.kernels.batch.job import BatchJob, BatchKernel
from native_ops_norm.spec import PIXEL_THREADS, PixelGrid, PixelsSpec


class Seat(NamedTuple):
    """Where a thread works."""

    sample: Int32
    down: Int32
    """Its block's place among those that share the rows."""
    block_column: Int32
    lane: Int32
    column: Int32
    rows: Int32
    """Rows that have its columns: none, if those lie past the last."""


class Pixel(NamedTuple):
    row: Int32
    is_inside: Boolean
    vectors: list[Words]


class Pixels(BatchKernel):
    """`BatchJob.inner` is the columns after which the channels start again."""

    grid_type = PixelGrid

    def __init__(self, spec: PixelsSpec) -> None:
        self.spec, self.recipe, self.formula = spec, spec.recipe, formula_for(spec.recipe)

    def launch(self, job: BatchJob, stream: CUstream) -> None:
        grid, summaries = job.grid, (self.spec.width + 1) * self.formula.joiner.nbytes
        self.start(
            self.pixels(job),
            [grid.samples * grid.down * grid.across],
            PIXEL_THREADS,
            stream,
            smem=PIXEL_THREADS * (16 if self.spec.stage == "write" else summaries),
            min_blocks_per_mp=self.spec.resident,
        )

    @cute.kernel
    def pixels(self, job: BatchJob) -> None:
        getattr(self, self.spec.stage)(job)

    def summarise(self, job: BatchJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        grid, formula, width = job.grid, self.formula, self.spec.width
        seat = self.seat(job, grid.samples * grid.down * grid.across - 1 - block.index())
        channels = [self.channel(job, seat, seat.column + k) for k in range(width)]
        centres = [channel.centre() for _, channel in channels]

        def accumulate(tiles: list[Int32], state: Fields) -> Fields:
            sums, before = state
            pixels = self.load(job, seat, grid.tiles - 1 - tiles[0])
            count = Float32(sum(Int32(pixel.is_inside) for pixel in pixels))
            rows = [[Term(v, pixel.is_inside) for v in self.elements(pixel)] for pixel in pixels]
            columns = zip(sums, centres, zip(*rows, strict=True), strict=True)
            return [formula.add(*column, before, count) for column in columns], before + count

        zero, walk = Float32(0), Walk(seat.down, grid.tiles, grid.down)
        sums, count = sweep(walk, accumulate, ([(zero, zero)] * width, zero))
        summary = self.join_columns(job, [formula.summary(own, count) for own in sums])
        column, is_own = self.own_column(job, seat)
        pixel, channel = self.channel(job, seat, column)
        part = channel.part_at(pixel * grid.down + seat.down)
        channel.store_summary(part, channel.partial(summary), is_own)

    def join_columns(self, job: BatchJob, summaries: list[Fields]) -> Fields:
        """From each thread's summaries of its columns, to the block's of each `own_column`."""
        joiner, width, thread = self.formula.joiner, self.spec.width, block.thread()
        arrays = [shared_base() + 4 * k * width * PIXEL_THREADS for k in range(len(joiner.types))]
        for array, values in zip(arrays, zip(*summaries, strict=True), strict=True):
            put(store_shared, array + 4 * width * thread, values, "float32")
        block.sync()
        places = (4 * (thread + k * PIXEL_THREADS) for k in range(width))
        items = [tuple(get(load_shared, array + at, Float32) for array in arrays) for at in places]
        slots = Slots(shared_base() + width * PIXEL_THREADS * joiner.nbytes, PIXEL_THREADS)
        columns = Int32(width) << job.grid.lane_bits
        return joiner.over_slices([tree(joiner.add, items)], columns, PIXEL_THREADS, slots)[0]

    def own_column(self, job: BatchJob, seat: Seat) -> tuple[Int32, Boolean]:
        """The block's first threads each see to one of its columns. Also whether this one does."""
        column = seat.block_column + block.thread()
        is_early = block.thread() < Int32(self.spec.width) << job.grid.lane_bits
        return column, is_early & (column < job.grid.columns)

    def write(self, job: BatchJob) -> None:
        self.wait_unless_summarised(job)
        seat, width = self.seat(job, block.index()), self.spec.width
        pixels = self.load(job, seat, seat.down)
        self.share_constants(job, seat)
        places = (self.constants_at(job, seat.lane, k) for k in range(width))
        constants = [tuple(unpack(load_shared(at, 16), "float32", 4)) for at in places]
        for pixel in pixels:
            columns = zip(self.elements(pixel), constants, strict=True)
            results = [self.formula.result(job, *column) for column in columns]
            target = self.address(job, -1, seat, pixel.row)
            put(store_global, target, results, self.recipe.dtype, pixel.is_inside)

    def share_constants(self, job: BatchJob, seat: Seat) -> None:
        """A thread for each of the block's columns leaves its constants in shared memory."""
        thread, width = block.thread(), self.spec.width
        column, is_own = self.own_column(job, seat)

        def work_out(nothing: Fields) -> Fields:
            pixel, channel = self.channel(job, seat, column)
            given = channel.given()
            block.follow_previous_launch(self.spec.overlap)
            summary = channel.load_summary(channel.summary_at(), job.settings.summarises != 0)
            constants = channel.constants(given, summary, (seat.down == 0) & (pixel == 0))
            at = self.constants_at(job, thread >> width.bit_length() - 1, thread & width - 1)
            put(store_shared, at, constants, "float32")
            return nothing

        when(is_own, work_out, ())
        block.sync()

    def constants_at(self, job: BatchJob, lane: Int32, k: Int32 | int) -> Int32:
        """Neighbouring lanes read neighbouring banks."""
        return shared_base() + 16 * ((Int32(k) << job.grid.lane_bits) + lane)

    def seat(self, job: BatchJob, index: Int32) -> Seat:
        grid, width = job.grid, self.spec.width
        rest, across = divide(index, grid.across)
        sample, down = divide(rest, grid.down)
        first, lane = across * width << grid.lane_bits, block.thread() & (1 << grid.lane_bits) - 1
        column = first + lane * width
        rows = select(column < grid.last_columns, grid.rows, grid.rows - 1)
        return Seat(sample, down, first, lane, column, select(column < grid.columns, rows, 0))

    def channel(self, job: BatchJob, seat: Seat, column: Int32) -> tuple[Int32, Any]:
        """Which of its channel's columns this one is, and that channel's formula."""
        grid = job.grid
        repeat, rest = split_by(job.inner, smaller(column, grid.columns - 1))
        channel, place = split_by(Level(grid.area, grid.magic, grid.shift), rest)
        return repeat * grid.area + place, self.formula(self.recipe, job, seat.sample, channel)

    def address(self, job: BatchJob, k: int, seat: Seat, row: Int32) -> Any:
        base, strides = (*job.inputs, job.result)[k], job.strides[k]
        base += wide(seat.sample) * strides.sample_bytes + wide(seat.column) * self.recipe.itemsize
        return base + wide(row) * strides.row_bytes

    def load(self, job: BatchJob, seat: Seat, tile: Int32) -> list[Pixel]:
        slices, nbytes = PIXEL_THREADS >> job.grid.lane_bits, self.spec.width * self.recipe.itemsize
        first, pixels = (
            tile * slices * self.spec.unroll + (block.thread() >> job.grid.lane_bits),
            [],
        )
        for row in (first + u * slices for u in range(self.spec.unroll)):
            is_inside = row < seat.rows
            vectors = [
                load_global(
                    self.address(job, k, seat, row), nbytes, is_inside & (job.inputs[k] != 0)
                )
                for k in range(self.recipe.inputs)
            ]
            pixels.append(Pixel(row, is_inside, vectors))
        return pixels

    def elements(self, pixel: Pixel) -> list[Fields]:
        """For each of the thread's columns, an element of each input."""
        vectors = (unpack(words, self.recipe.dtype, self.spec.width) for words in pixel.vectors)
        return list(zip(*vectors, strict=True))
