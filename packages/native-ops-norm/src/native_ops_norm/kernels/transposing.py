"""A softmax over the channels of a channels-last tensor, whose result aten makes contiguous.

A block copies some pixels to shared memory as they lie. Neighbouring threads then take neighbouring
pixels, so that they write each channel's plane together, and a pixel's *slices* share its channels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    advance,
    await_copies,
    load_shared,
    shared_base,
    start_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level
from native_cutedsl.ptx import smaller
from native_ops_norm.kernels import copies
from native_ops_norm.kernels.fold import InMemory
from native_ops_norm.kernels.formulas import Element, formula_of
from native_ops_norm.spec import (
    TRANSPOSING_HEADER_BYTES,
    TRANSPOSING_THREADS,
    TransposingGrid,
    TransposingSpec,
)

_SUMMARY_BYTES = TRANSPOSING_HEADER_BYTES // TRANSPOSING_THREADS


class TransposingJob(NamedTuple):
    source: Any
    result: Any
    grid: TransposingGrid
    plane: Level
    """Divides by the pixels of a sample."""
    row_vectors: Level
    """Divides by those of a pixel, if pixels are padded."""


class Transposing:
    def __init__(self, spec: TransposingSpec) -> None:
        self.recipe = spec.recipe
        self.formula = formula_of(spec.recipe)(spec.recipe.result == "float32", None)

    @cute.jit
    def __call__(self, source: Int64, result: Int64, table: Int64, stream: CUstream) -> None:
        grid, plane, row_vectors = read_records(table, [TransposingGrid, Level, Level])
        self.transposing(TransposingJob(source, result, grid, plane, row_vectors)).launch(
            grid=(((grid.pixels - 1) >> grid.lane_bits) + 1, 1, 1),
            block=(TRANSPOSING_THREADS, 1, 1),
            smem=TRANSPOSING_HEADER_BYTES + (grid.pitch << grid.lane_bits) + VECTOR_BYTES,
            stream=stream,
        )

    @cute.kernel
    def transposing(self, job: TransposingJob) -> None:
        self.map_pixels(job)

    def map_pixels(self, job: TransposingJob) -> None:
        """A thread past the last pixel works on stale shared memory, and writes nothing."""
        grid, source, result = job.grid, self.recipe.source, self.recipe.result
        first, lanes = block.index() << grid.lane_bits, Int32(1) << grid.lane_bits
        lane, slices = block.thread() & lanes - 1, Int32(TRANSPOSING_THREADS) >> grid.lane_bits
        row = self.fetch(job, first, smaller(grid.pixels - first, lanes)) + lane * grid.pitch
        walk = Walk(block.thread() >> grid.lane_bits, grid.length, slices, 4)

        def read(channel: Int32) -> list[Element]:
            words = load_shared(row + channel * ITEMSIZE[source], ITEMSIZE[source])
            return [Element(*unpack(words, source, 1))]

        def read_summary(thread: Int32) -> list[Fields]:
            words = load_shared(shared_base() + thread * _SUMMARY_BYTES, _SUMMARY_BYTES)
            return [tuple(unpack(words, "float32", 2))]

        own = self.formula.summarise(InMemory(read, walk), None)
        put(store_shared, shared_base() + block.thread() * _SUMMARY_BYTES, own, "float32")
        block.sync()
        summaries = InMemory(read_summary, Walk(lane, Int32(TRANSPOSING_THREADS), lanes))
        constants = self.formula.finalise(self.formula.combine(summaries))

        sample, pixel = split_by(job.plane, first + lane)
        index = wide(sample) * wide(grid.length) * wide(job.plane.size) + wide(pixel)
        target, exists = job.result + index * ITEMSIZE[result], first + lane < grid.pixels

        def write(channels: list[Int32], nothing: Fields) -> Fields:
            for channel, (element,) in [(channel, read(channel)) for channel in channels]:
                address = advance(target, channel, job.plane.size * ITEMSIZE[result])
                put(
                    store_global, address, [self.formula.result(element, constants)], result, exists
                )
            return nothing

        sweep(walk, write, ())

    def fetch(self, job: TransposingJob, first: Int32, pixels: Int32) -> Int32:
        """The first pixel's address in shared memory. It ends with a barrier."""
        itemsize, threads = self.recipe.itemsize, Int32(TRANSPOSING_THREADS)
        row_bytes, buffer = job.grid.length * itemsize, shared_base() + TRANSPOSING_HEADER_BYTES
        source, limit = (advance(job.source, at, row_bytes) for at in (first, job.grid.pixels))

        def as_it_lies(buffer: Int32) -> Int32:
            nbytes = pixels * row_bytes
            return copies.fetch(source, nbytes, buffer, block.thread(), threads, limit, itemsize)

        def copy_vector(vectors: list[Int32], buffer: Int32) -> Int32:
            slot = vectors[0] + split_by(job.row_vectors, vectors[0])[0]
            start_copy(
                buffer + slot * VECTOR_BYTES, advance(source, vectors[0], Int32(VECTOR_BYTES))
            )
            return buffer

        vectors = Walk(block.thread(), pixels * job.row_vectors.size, threads)
        buffer = when(job.grid.pitch == row_bytes, as_it_lies, buffer)
        buffer = when(
            job.grid.pitch != row_bytes, lambda at: sweep(vectors, copy_vector, at), buffer
        )
        await_copies()
        block.sync()
        return buffer
