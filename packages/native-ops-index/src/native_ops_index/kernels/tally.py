"""Scattered sums of integers. Their order does not matter, so atomics are repeatable.

Most such sums are counts. Where the table fits, a block counts its ones in shared memory, and adds
its totals to the table at the end. Any other value is added to the table at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import NUMBERS, Number, get
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    advance,
    increment_shared,
    load_input,
    load_shared,
    shared_base,
    store_shared,
)
from native_cutedsl.ptx import emit
from native_ops_index.kernels.nest import Nest, places_in_table, read_nest, start_place
from native_ops_index.spec import TALLY_THREADS, TallySpec

_UNROLL = 4


class TallyJob(NamedTuple):
    table: Any
    dense: Any
    nest: Nest
    key_bytes: Any
    bins: Any
    """Counters in shared memory: one for each key, or none."""
    blocks: Any


class Tally:
    def __init__(self, spec: TallySpec) -> None:
        self.shape, self.number = spec.nest, NUMBERS[spec.dtype]

    @cute.jit
    def __call__(
        self,
        table: Int64,
        dense: Int64,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        count: Int32,
        key_bytes: Int32,
        bins: Int32,
        blocks: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        nest = read_nest(self.shape, count, [first, second, third, fourth], sizes)
        self.count(TallyJob(table, dense, nest, key_bytes, bins, blocks)).launch(
            grid=(blocks, 1, 1), block=(TALLY_THREADS, 1, 1), smem=4 * bins, stream=stream
        )

    @cute.kernel
    def count(self, job: TallyJob) -> None:
        self.count_all(job)

    def count_all(self, job: TallyJob) -> None:
        def clear(bins: list[Int32], nothing: Fields) -> Fields:
            store_shared(shared_base() + 4 * bins[0], [0])
            return nothing

        def flush(bins: list[Int32], nothing: Fields) -> Fields:
            count = Int32(load_shared(shared_base() + 4 * bins[0], 4)[0])
            self.add(job, bins[0], self.number(count), count != 0)
            return nothing

        each_bin, tile = Walk(block.thread(), job.bins, TALLY_THREADS), _UNROLL * TALLY_THREADS
        sweep(each_bin, clear, ())
        block.sync()
        tiles = Walk(block.index() * tile + block.thread(), job.nest.count, job.blocks * tile)
        sweep(tiles, lambda first, _: self.count_tile(job, first[0]), ())
        block.sync()
        sweep(each_bin, flush, ())

    def count_tile(self, job: TallyJob, first: Int32) -> Fields:
        numbers = [first + k * TALLY_THREADS for k in range(_UNROLL)]
        dtype = self.shape.index_dtype
        places = [start_place(job.nest, dtype, n, Int64(0), job.dense) for n in numbers]
        values = [get(load_input, place.dense, self.number, place.exists) for place in places]
        for key, value in zip(map(Int32, places_in_table(job.nest, places)), values, strict=True):
            is_counted = (value == 1) & (job.bins > 0)
            increment_shared(shared_base() + 4 * key, is_counted)
            self.add(job, key, value, ~is_counted & (value != 0))  # a skipped load gives 0
        return ()

    def add(self, job: TallyJob, key: Int32, value: Number, where: Boolean) -> None:
        text = f"@$2 red.global.add.u{self.number.width} [$0], $1;"
        emit(text, [], advance(job.table, key, job.key_bytes), value, Boolean(where))
