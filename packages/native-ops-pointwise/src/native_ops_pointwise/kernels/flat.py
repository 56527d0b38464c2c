"""Threads take the result's elements in the order of its memory, in vectors where they can.

A position is divided into the loops' counters by multiplying. A thread starts all its loads before
it uses one, and reads an element before it writes it, so the result may be a source too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float64, Int32, Int64, Uint32, cute

from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.loops import split_by
from native_cutedsl.primitives.memory import Words, load_input, store_global, wide
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import compute, select
from native_ops_pointwise.kernels.formulas import cast, evaluate
from native_ops_pointwise.spec import FLAT_THREADS, FlatSpec, Grid, LevelStride, Part


class FlatJob(NamedTuple):
    sources: tuple[Any, ...]
    result: Any
    alpha: Any
    grid: Grid
    levels: tuple[Level, ...]
    strides: tuple[LevelStride, ...]
    """A stride for each level: first each source's, then those of the index along a `cat`'s dim,
    and then the result's."""
    parts: tuple[Part, ...]


class Loaded(NamedTuple):
    vector: Words
    element: Words
    """Loaded instead of the vector, if the source is broadcast along the innermost loop."""
    is_read: Boolean


class Flat:
    def __init__(self, spec: FlatSpec) -> None:
        self.spec, self.recipe, self.inputs = spec, spec.recipe, len(spec.recipe.sources)
        self.is_cat = spec.recipe.kind == "copy" and self.inputs > 1
        self.parts = self.inputs * self.is_cat

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        result: Int64,
        alpha: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        self.launch(self.read_job((first, second, third, fourth), result, alpha, table), stream)

    def launch(self, job: FlatJob, stream: CUstream) -> None:
        per_block = FLAT_THREADS * self.spec.unroll
        self.flat(job).launch(
            grid=((job.grid.count + (per_block - 1)) // per_block, 1, 1),
            block=(FLAT_THREADS, 1, 1),
            stream=stream,
        )

    def read_job(
        self, sources: Sequence[Int64], result: Int64, alpha: Any, table: Int64
    ) -> FlatJob:
        rank, parts = self.spec.rank, self.parts
        strides = rank * (self.inputs + (parts > 0) + 1)
        grid, *rest = read_records(
            table, [Grid, *[Level] * rank, *[LevelStride] * strides, *[Part] * parts]
        )
        result += wide(grid.start) * self.recipe.itemsizes[-1]
        records = rest[:rank], rest[rank : rank + strides], rest[rank + strides :]
        return FlatJob(
            tuple(sources[: parts or self.inputs]), result, alpha, grid, *map(tuple, records)
        )

    @cute.kernel
    def flat(self, job: FlatJob) -> None:
        self.compute_block(job)

    def compute_block(self, job: FlatJob) -> None:
        spec, itemsize = self.spec, self.recipe.itemsizes[-1]
        first = block.index() * (FLAT_THREADS * spec.unroll) + block.thread()
        pending = []
        for position in (first + u * FLAT_THREADS for u in range(spec.unroll)):
            offsets, inside = self.locate(job, position * spec.width), position < job.grid.count
            loaded = [self.load(job, k, offsets, inside) for k in range(self.inputs)]
            pending.append((offsets[-1], inside, loaded))
        for offset, inside, loaded in pending:
            words = self.results(job, loaded)
            store_global(job.result + wide(offset) * itemsize, words, inside, spec.width * itemsize)

    def locate(self, job: FlatJob, index: Int32) -> list[Int32]:
        counters = []
        for level in job.levels[:-1]:
            index, counter = split_by(level, index)
            counters.append(counter)
        counters.append(index)
        return [
            sum(counter * job.strides[first + d].stride for d, counter in enumerate(counters))
            for first in range(0, len(job.strides), self.spec.rank)
        ]

    def source(self, job: FlatJob, k: int, offsets: list[Int32]) -> Int64:
        return job.sources[k]

    def load(self, job: FlatJob, k: int, offsets: list[Int32], is_read: Boolean) -> Loaded:
        offset, itemsize, width = offsets[k], self.recipe.itemsizes[k], self.spec.width
        if self.is_cat:
            part = job.parts[k]
            is_read &= Uint32(offsets[-2] - part.start) < Uint32(part.size)
            offset += part.shift
        address = self.source(job, k, offsets) + wide(offset) * itemsize
        if width == 1:
            return Loaded(load_input(address, itemsize, is_read), [], is_read)
        is_broadcast = self.is_broadcast(job, k)
        vector = load_input(address, width * itemsize, is_read & ~is_broadcast)
        return Loaded(vector, load_input(address, itemsize, is_read & is_broadcast), is_read)

    def is_broadcast(self, job: FlatJob, k: int) -> Boolean:
        return job.strides[k * self.spec.rank].stride == 0

    def results(self, job: FlatJob, loaded: list[Loaded]) -> Words:
        recipe, width = self.recipe, self.spec.width
        operands = list(map(_as_vector, loaded, recipe.itemsizes))
        if not self.is_cat:
            return evaluate(recipe, operands, width, job.alpha)
        words = cast(operands[0], recipe.sources[0], recipe.result, width)
        for k in range(1, self.inputs):
            own = cast(operands[k], recipe.sources[k], recipe.result, width)
            words = [select(loaded[k].is_read, a, b) for a, b in zip(own, words, strict=True)]
        return words


def _as_vector(loaded: Loaded, itemsize: int) -> Words:
    """The vector, or the broadcast element repeated. The load that was skipped has left zeros."""
    vector, element, _ = loaded
    if not element:
        return vector
    if itemsize < 4:
        pattern = 0x1010 if itemsize == 2 else 0
        element = [compute("prmt.b32", Uint32, element[0], element[0], pattern)]
    return [word | element[k % len(element)] for k, word in enumerate(vector)]
