"""Long rows: a radix select over the whole GPU, 11 bits a launch, whatever the data.

Each block counts its chunk of a row. It first reads the previous launch's histogram, to learn the
key's bits so far. A last launch finds the element itself: each block has left the counts of its
last digits, which tell in which chunk to look.

A *search* is for one rank of one row. All of a row's searches share the first pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint64, cute

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import Key, element_of, is_shared, key_of, key_type
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import (
    Words,
    add_global,
    increment_shared,
    load_global,
    load_input,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import HEADER_BYTES, LEVELS, WIDE, Level
from native_cutedsl.ptx import divide, join, larger, select, smaller, split
from native_cutedsl.sorting.spec import Rows
from native_cutedsl.sorting.teams import Row, load_element, row_at
from native_ops_sort.kernels.ranks import Job, Targets, target_ranks, write_found
from native_ops_sort.kernels.ties import find_nth
from native_ops_sort.spec import (
    DIGIT_BITS,
    PASS_THREADS,
    PASS_TILE,
    PassesSpec,
    Request,
    SplitGrid,
    ranks_in,
)

_BINS = 1 << DIGIT_BITS
_STATE_BYTES = 128
_HISTOGRAM = Histogram(PASS_THREADS)


class PassesJob(NamedTuple):
    common: Job
    scratch: Any
    rows: Rows
    grid: SplitGrid
    levels: tuple[Level, ...]


class Search(NamedTuple):
    row: Int32
    number: Int32
    """Which of the row's searches this is."""


class Passes:
    def __init__(self, spec: PassesSpec) -> None:
        self.spec, self.dtype, self.key = spec, spec.dtype, key_type(spec.dtype)
        self.ranks = ranks_in(spec.mode)

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        quantiles: Int64,
        q: Float64,
        scratch: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        rows, request, grid, *levels = read_records(
            table, [Rows, Request, SplitGrid, *[Level] * LEVELS], WIDE
        )
        common = Job(source, values, indices, quantiles, Float32(q), request)
        job = PassesJob(common, scratch, rows, grid, tuple(levels))
        results = rows.count * request.queries
        self.launch(self.clear(job), results * self.ranks * self.spec.passes, stream, follows=False)
        self.launch(self.first_pass(job), rows.count * grid.splits, stream)
        for number in cutlass.range(1, self.spec.passes, unroll=1):
            self.launch(self.later_pass(job, number), results * grid.splits, stream)
        self.launch(self.finish(job), results, stream)

    def launch(self, kernel: Any, blocks: Int32, stream: CUstream, follows: bool = True) -> None:
        kernel.launch(
            grid=(blocks, 1, 1),
            block=(PASS_THREADS, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=HEADER_BYTES + 4 * _BINS * self.ranks,
            use_pdl=follows and self.spec.overlap,
            stream=stream,
        )

    # Scratch.

    def area(self, job: PassesJob, search: Search, number: Any) -> Int64:
        """A search's scratch for pass `number`: the state before the pass, and its histogram."""
        index = search.row * job.common.request.queries * self.ranks + search.number
        return job.scratch + wide(index) * job.grid.stride + Int64(number * self.spec.pass_bytes)

    def histogram(self, job: PassesJob, search: Search, number: Any) -> Int64:
        own = Search(search.row, select(number == 0, 0, search.number))
        return self.area(job, own, number) + _STATE_BYTES

    def block_counts(self, job: PassesJob, search: Search, chunk_index: Int32) -> Int64:
        own = search if self.spec.passes > 1 else Search(search.row, Int32(0))
        return self.area(job, own, self.spec.passes) + wide(chunk_index) * (4 * self.spec.last_bins)

    @cute.kernel
    def clear(self, job: PassesJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        index, number = divide(block.index(), self.spec.passes)
        bins = self.area(job, Search(Int32(0), index), number) + _STATE_BYTES
        store_global(bins + 16 * wide(block.thread()), [0] * 4)

    # Counting.

    def shift(self, number: Any) -> Key:
        """The lowest bit of the digit of pass `number`."""
        return self.key(
            larger(Int32(8 * ITEMSIZE[self.dtype] - DIGIT_BITS * (number + 1)), Int32(0))
        )

    @cute.kernel
    def first_pass(self, job: PassesJob) -> None:
        row, chunk_index = divide(block.index(), job.grid.splits)
        self.clear_bins(1)
        self.count(job, row, chunk_index, 0, [None])
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        self.flush(job, [Search(row, Int32(0))], chunk_index, 0)

    @cute.kernel
    def later_pass(self, job: PassesJob, number: Int32) -> None:
        self.take_pass(job, number)

    def take_pass(self, job: PassesJob, number: Int32) -> None:
        rest, query = divide(block.index(), job.common.request.queries)
        row, chunk_index = divide(rest, job.grid.splits)
        self.clear_bins(self.ranks)
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        searches, prefixes = [Search(row, query * self.ranks + k) for k in range(self.ranks)], []
        for search, rank in zip(searches, self.targets(job, row, query).ranks, strict=True):
            prefix, rank = self.advance(job, search, number - 1, rank)
            is_leader = (chunk_index == 0) & (block.thread() == 0)
            store_global(
                self.area(job, search, number), [*split(Uint64(prefix)), rank, 0], is_leader
            )
            prefixes.append(prefix)
        self.count(job, row, chunk_index, number, prefixes)
        self.flush(job, searches, chunk_index, number)

    def targets(self, job: PassesJob, row: Int32, query: Int32) -> Targets:
        nans = Int32(0)
        if self.dtype in FLOATS:  # nothing else has their first digit
            bins = self.histogram(job, Search(row, Int32(0)), 0)
            nans = Int32(load_global(bins + 4 * (_BINS - 1), 4)[0])
        return target_ranks(job.common, self.spec.mode, job.rows.length, nans, query)

    def advance(
        self, job: PassesJob, search: Search, number: Any, rank: Int32
    ) -> tuple[Key, Int32]:
        """The key's bits after pass `number`, and its rank among the keys that have them."""
        counts = load_global(self.histogram(job, search, number) + 16 * wide(block.thread()), 16)
        low, high, saved, _ = load_global(self.area(job, search, number), 16, Int32(number) > 0)
        rank = select(number > 0, Int32(saved), rank)
        digit, before, _, _ = _HISTOGRAM.locate(list(map(Int32, counts)), rank + 1)
        return self.key(join(low, high)) | self.key(digit) << self.shift(number), rank - before

    def clear_bins(self, searches: int) -> None:
        for k in range(searches):
            store_shared(_bins(k) + 16 * block.thread(), [0] * 4)
        block.sync()

    def count(
        self,
        job: PassesJob,
        number: Int32,
        chunk_index: Int32,
        pass_number: Any,
        prefixes: list[Key],
    ) -> None:
        """Count the digits in a chunk of row `number`. Passes alternate in direction, to reuse
        L2."""
        row = row_at(job.common.source, job.rows, job.levels, number)
        start = chunk_index * job.grid.chunk
        length, shift = smaller(row.length - start, job.grid.chunk), self.shift(pass_number)
        last, itemsize = (length - 1) & -PASS_TILE, ITEMSIZE[self.dtype]
        beyond = None if prefixes[0] is None else self.key(1) << self.shift(pass_number - 1)

        def tile(at: list[Int32], nothing: Fields) -> Fields:
            first = select(Int32(pass_number) & 1 == 1, last - at[0], at[0]) + block.thread()
            address, left = row.start + wide(start + first) * itemsize, length - first
            offsets = range(0, PASS_TILE, PASS_THREADS)
            loads = [load_input(address + k * itemsize, itemsize, k < left) for k in offsets]
            for offset, element in zip(offsets, loads, strict=True):
                key = key_of(element, self.dtype)
                for k, prefix in enumerate(prefixes):
                    rest, counts = key, offset < left
                    if prefix is not None:
                        rest = key ^ prefix
                        counts &= rest < beyond
                    increment_shared(_bins(k) + 4 * Int32(rest >> shift), counts)
            return nothing

        sweep(Walk(Int32(0), length, Int32(PASS_TILE)), tile, ())
        block.sync()

    def flush(
        self, job: PassesJob, searches: list[Search], chunk_index: Int32, number: Any
    ) -> None:
        is_last = Int32(number) == self.spec.passes - 1
        for k, search in enumerate(searches):
            totals = self.histogram(job, search, number)
            block_counts = self.block_counts(job, search, chunk_index)
            for bin in (block.thread() + first for first in range(0, _BINS, PASS_THREADS)):
                (count,) = load_shared(_bins(k) + 4 * bin, 4)
                add_global(totals + 4 * wide(bin), count, count != 0)
                store_global(
                    block_counts + 4 * wide(bin), [count], is_last & (bin < self.spec.last_bins)
                )

    # The element.

    @cute.kernel
    def finish(self, job: PassesJob) -> None:
        block.follow_previous_launch(self.spec.overlap)
        self.answer(job, *divide(block.index(), job.common.request.queries))

    def answer(self, job: PassesJob, number: Int32, query: Int32) -> None:
        row = row_at(job.common.source, job.rows, job.levels, number)
        targets = self.targets(job, number, query)
        searches = [Search(number, query * self.ranks + k) for k in range(self.ranks)]
        found = [self.find(job, row, *pair) for pair in zip(searches, targets.ranks, strict=True)]
        write_found(job.common, self.dtype, row, query, targets, found, block.thread() == 0)

    def find(self, job: PassesJob, row: Row, search: Search, rank: Int32) -> tuple[Words, Int32]:
        """The element of `rank`, and its index. The row is searched only if the call returns
        indices, or if the key does not determine the element's bits."""
        key, nth = self.advance(job, search, self.spec.passes - 1, rank)

        def matches(index: Int32, exists: Boolean) -> Boolean:
            return exists & (
                key_of(load_element(row, self.dtype, index, exists), self.dtype) == key
            )

        def look(_: tuple[Words, Int32]) -> tuple[Words, Int32]:
            digit, own = Int32(key) & self.spec.last_bins - 1, block.thread()
            (ties,) = load_global(
                self.block_counts(job, search, own) + 4 * wide(digit), 4, own < job.grid.splits
            )
            bin, before, _, _ = _HISTOGRAM.locate([Int32(ties), *[Int32(0)] * 3], nth + 1)
            start, size = (bin >> 2) * job.grid.chunk, job.grid.chunk
            warps, end = Int32(PASS_THREADS // 32), smaller(start + size, row.length)
            index = find_nth(matches, start, size, end, nth - before, warps, block.warp_index())
            block.sync()  # before its shared memory is used again
            return load_element(row, self.dtype, index, None), index

        is_needed = (job.common.indices != 0) | is_shared(key, self.dtype)
        return when(is_needed, look, (element_of(key, self.dtype), Int32(0)))


def _bins(search: int) -> Int32:
    return shared_base() + HEADER_BYTES + 4 * _BINS * search
