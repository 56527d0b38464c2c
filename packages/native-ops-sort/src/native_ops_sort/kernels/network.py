"""Rows of up to 32: a thread sorts one row's keys in its registers, with a fixed network."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from cutlass import Float32, Float64, Int32, Int64, cute

from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import Key, is_nan, key_of, last_key
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.sizes import LEVELS, WIDE, Level
from native_cutedsl.ptx import count_if, larger, select, smaller
from native_cutedsl.sorting.spec import Rows
from native_cutedsl.sorting.teams import Row, load_element, row_at
from native_ops_sort.kernels.ranks import Job, target_ranks, write_found
from native_ops_sort.spec import NETWORK_THREADS, NetworkSpec, Request


def comparators(size: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's odd-even merge sort, for a size that is a power of two."""
    run = 1
    while run < size:
        gap = run
        while gap:
            for low in range(gap % run, size - gap):
                is_low = (low - gap % run) // gap % 2 == 0
                if is_low and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap
            gap //= 2
        run *= 2


class Network:
    def __init__(self, spec: NetworkSpec) -> None:
        self.spec, self.dtype = spec, spec.dtype

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        quantiles: Int64,
        q: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        rows, request, *levels = read_records(table, [Rows, Request, *[Level] * LEVELS], WIDE)
        job = Job(source, values, indices, quantiles, Float32(q), request)
        self.network(job, rows, tuple(levels)).launch(
            grid=((rows.count - 1) // NETWORK_THREADS + 1, 1, 1),
            block=(NETWORK_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
            stream=stream,
        )

    @cute.kernel
    def network(self, job: Job, rows: Rows, levels: tuple[Level, ...]) -> None:
        number = block.index() * NETWORK_THREADS + block.thread()
        if number < rows.count:
            self.select(job, row_at(job.source, rows, levels, number), rows.length)

    def select(self, job: Job, row: Row, n: Int32) -> None:
        dtype, exist = self.dtype, [k < n for k in range(self.spec.size)]
        loads = [load_element(row, dtype, Int32(k), exists) for k, exists in enumerate(exist)]
        pairs = zip(loads, exist, strict=True)
        keys = [select(exists, key_of(words, dtype), last_key(dtype)) for words, exists in pairs]
        # The padding has NaN's key.
        nans = larger(
            reduce(count_if, [is_nan(key, dtype) for key in keys], n - len(keys)), Int32(0)
        )
        ordered = list(keys)
        for low, high in comparators(len(keys)):
            a, b = ordered[low], ordered[high]
            ordered[low], ordered[high] = smaller(a, b), larger(a, b)

        def answer(query: list[Int32], nothing: Fields) -> Fields:
            targets = target_ranks(job, self.spec.mode, n, nans, query[0])
            indices = [_index_of(rank, keys, ordered) for rank in targets.ranks]
            found = [(load_element(row, dtype, index, None), index) for index in indices]
            write_found(job, dtype, row, query[0], targets, found, n > 0)
            return nothing

        if self.spec.mode == "element":
            answer([Int32(0)], ())
        else:
            sweep(Walk(Int32(0), job.request.queries, Int32(1)), answer, ())


def _index_of(rank: Int32, keys: list[Key], ordered: list[Key]) -> Int32:
    choices = ordered
    for bit in range(len(keys).bit_length() - 1):
        is_odd = rank & 1 << bit != 0
        choices = [select(is_odd, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    (key,) = choices
    # The ranks of its ties go up with their indices. Count the indices that come before its own.
    reached, index = reduce(count_if, [other < key for other in keys], Int32(0)), Int32(0)
    for other in keys:
        reached = count_if(reached, other == key)
        index = count_if(index, reached <= rank)
    return index
