"""Threads take the result's elements in the order of its memory, in vectors where they can.

A place is divided into the loops' counters by multiplying. A thread starts all its loads before it
uses one, and reads an element before it writes it, so the result may be a source too.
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
from native_ops_pointwise.spec import FLAT_THREADS, FlatSpec, Part, Span, Step


class Job(NamedTuple):
    sources: tuple[Any, ...]
    result: Any
    alpha: Any
    span: Span
    levels: tuple[Level, ...]
    steps: tuple[Step, ...]
    """For each level: of each source, then of the places along a `cat`'s dim, and of the result."""
    parts: tuple[Part, ...]


class Loaded(NamedTuple):
    vector: Words
    element: Words
    """In its place, if the source is broadcast along the innermost loop."""
    is_read: Boolean


class Flat:
    def __init__(self, spec: FlatSpec) -> None:
        self.spec, self.recipe, self.inputs = spec, spec.recipe, len(spec.recipe.sources)
        self.joins = spec.recipe.kind == "copy" and self.inputs > 1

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
        job = self.read_job((first, second, third, fourth), result, alpha, table)
        each = FLAT_THREADS * self.spec.turns
        self.flat(job).launch(
            grid=((job.span.count + (each - 1)) // each, 1, 1),
            block=(FLAT_THREADS, 1, 1),
            stream=stream,
        )

    def read_job(self, sources: Sequence[Int64], result: Int64, alpha: Any, table: Int64) -> Job:
        rank, steps = self.spec.rank, self.spec.rank * (self.inputs + self.joins + 1)
        parts = self.inputs * self.joins
        span, *rest = read_records(table, [Span, *[Level] * rank, *[Step] * steps, *[Part] * parts])
        result += wide(span.start) * self.recipe.itemsizes[-1]
        records = rest[:rank], rest[rank : rank + steps], rest[rank + steps :]
        return Job(tuple(sources[: self.inputs]), result, alpha, span, *map(tuple, records))

    @cute.kernel
    def flat(self, job: Job) -> None:
        self.take_turns(job)

    def take_turns(self, job: Job) -> None:
        spec, itemsize = self.spec, self.recipe.itemsizes[-1]
        first = block.index() * (FLAT_THREADS * spec.turns) + block.thread()
        turns = []
        for place in (first + turn * FLAT_THREADS for turn in range(spec.turns)):
            offsets, inside = self.locate(job, place * spec.width), place < job.span.count
            loaded = [self.load(job, k, offsets, inside) for k in range(self.inputs)]
            turns.append((offsets[-1], inside, loaded))
        for offset, inside, loaded in turns:
            words = self.results(job, loaded)
            store_global(job.result + wide(offset) * itemsize, words, inside, spec.width * itemsize)

    def locate(self, job: Job, index: Int32) -> list[Int32]:
        counters = []
        for level in job.levels[:-1]:
            index, counter = split_by(level, index)
            counters.append(counter)
        counters.append(index)
        return [
            sum(counter * job.steps[first + d].stride for d, counter in enumerate(counters))
            for first in range(0, len(job.steps), self.spec.rank)
        ]

    def load(self, job: Job, k: int, offsets: list[Int32], is_read: Boolean) -> Loaded:
        offset, itemsize, width = offsets[k], self.recipe.itemsizes[k], self.spec.width
        if self.joins:
            part = job.parts[k]
            is_read &= Uint32(offsets[-2] - part.start) < Uint32(part.size)
            offset += part.shift
        address = job.sources[k] + wide(offset) * itemsize
        if width == 1:
            return Loaded(load_input(address, itemsize, is_read), [], is_read)
        spreads = self.spreads(job, k)
        vector = load_input(address, width * itemsize, is_read & ~spreads)
        return Loaded(vector, load_input(address, itemsize, is_read & spreads), is_read)

    def spreads(self, job: Job, k: int) -> Boolean:
        return job.steps[k * self.spec.rank].stride == 0

    def results(self, job: Job, loaded: list[Loaded]) -> Words:
        recipe, width = self.recipe, self.spec.width
        operands = list(map(_whole, loaded, recipe.itemsizes))
        if not self.joins:
            return evaluate(recipe, operands, width, job.alpha)
        words = cast(operands[0], recipe.sources[0], recipe.result, width)
        for k in range(1, self.inputs):
            own = cast(operands[k], recipe.sources[k], recipe.result, width)
            words = [select(loaded[k].is_read, a, b) for a, b in zip(own, words, strict=True)]
        return words


def _whole(loaded: Loaded, itemsize: int) -> Words:
    """The load that was skipped has left zeros."""
    vector, element, _ = loaded
    if not element:
        return vector
    if itemsize == 2:
        element = [compute("prmt.b32", Uint32, element[0], element[0], 0x1010)]
    return [word | element[k % len(element)] for k, word in enumerate(vector)]
