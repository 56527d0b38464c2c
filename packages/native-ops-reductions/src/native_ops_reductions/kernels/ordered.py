"""Every layout of a reduction, in the one order that `plan/invariant.py` describes.

A thread is one lane of a row, or of a few neighbouring columns. Layouts differ only in how it
fetches a tile: in vectors along memory, from its block's copy of short rows, or a load at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields, Slots
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import load_input, load_shared, shared_base
from native_cutedsl.ptx import forbid_fusing, select
from native_ops_reductions.kernels.base import Reduction
from native_ops_reductions.kernels.job import Job, locate, locate_output
from native_ops_reductions.kernels.staged import stage_rows, staged_bytes
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    COMBINE_THREADS,
    COMBINE_UNROLL,
    MAX_ORDERED_THREADS,
    ReductionSpec,
)

Fetch = Callable[[Int32, int], list[list[Any]]]
"""`fetch(position, count)` gives `count` elements from there, for each of the thread's outputs."""


class Ordered(Reduction):
    def __init__(self, spec: ReductionSpec) -> None:
        super().__init__(spec)
        self.is_across = spec.family == "columns"
        self.outputs = spec.width if self.is_across else 1  # of a thread
        self.max_threads = COLUMN_THREADS if self.is_across else MAX_ORDERED_THREADS

    def launch(self, job: Job, stream: CUstream) -> None:
        grid = job.grid
        if self.spec.family == "staged":
            kernel = self.ordered_staged_rows(job)
            smem = staged_bytes(job, self.spec.itemsize)
        else:
            kernel = self.ordered(job)
            slots = self.max_threads * self.outputs * self.joiner.nbytes
            smem = select(self.spacing(job)[1] > warp.SIZE, Int32(slots), 0)
        kernel.launch(
            grid=(grid.blocks, grid.splits, 1),
            block=(grid.threads, 1, 1),
            max_number_threads=(self.max_threads, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=smem,
            stream=stream,
        )

    def spacing(self, job: Job) -> tuple[Int32, Int32]:
        """The distance in threads between an output's neighbouring lanes, and the span of them
        all."""
        bits = job.grid.lane_bits
        if self.is_across:
            return Int32(COLUMN_THREADS) >> bits, select(bits > 0, Int32(COLUMN_THREADS), 0)
        return Int32(1), Int32(1) << bits

    @cute.kernel
    def ordered(self, job: Job) -> None:
        self.bind(job)
        block.follow_previous_launch(self.spec.overlap, is_followed=self.is_split(job))
        grid, thread = job.grid, block.thread()
        apart, span = self.spacing(job)
        lane, member = thread & span - 1, thread >> grid.lane_bits
        if cutlass.const_expr(self.is_across):
            lane = thread >> (COLUMN_THREADS.bit_length() - 1 - grid.lane_bits)
            member = (thread & apart - 1) * self.outputs
        output = block.index() * grid.block_outputs + member
        active = output < grid.outputs
        base, out_offset = locate_output(job, output)

        row_lane = (self.split() << grid.lane_bits) + lane
        accs = self.accumulate_lane(job, partial(self.fetch, job, base), row_lane, active)
        slots = Slots(shared_base(), self.max_threads * self.outputs)
        accs = self.joiner.in_order(accs, apart, span, slots)
        if active & (lane == 0):
            self.write_neighbours(job, accs, output, out_offset)
        forbid_fusing()

    @cute.kernel
    def ordered_staged_rows(self, job: Job) -> None:
        self.bind(job)
        grid = job.grid
        start, row_bytes, first, rows = stage_rows(job, self.spec.itemsize)

        span = self.spacing(job)[1] & warp.SIZE - 1  # so the compiler too knows that it fits a warp
        row_lane, done = block.thread() & span - 1, Int32(0)
        while done < rows:  # every thread takes every step, since lanes join their results
            row = done + (block.thread() >> grid.lane_bits)
            fetch = partial(self.fetch_staged, start + row * row_bytes)
            accs = self.accumulate_lane(job, fetch, row_lane, row < rows)
            accs = self.joiner.in_order(accs, Int32(1), span, Slots(start, 2))
            self.write(job, accs[0], first + row, (row < rows) & (row_lane == 0))
            done += grid.threads >> grid.lane_bits
        forbid_fusing()

    def accumulate_lane(self, job: Job, fetch: Fetch, row_lane: Int32, active: Any) -> list[Fields]:
        """The accumulators of one lane of a row."""
        tile, length = self.spec.tile, select(active, job.grid.length, 0)
        row_lanes = job.grid.splits << job.grid.lane_bits

        def accumulate(count: int, positions: list[Int32], accs: Any) -> Any:
            for at, columns in [(at, fetch(at, count)) for at in positions]:
                tiles = [self.trait.tile(c, partial(self.index_from, at)) for c in columns]
                accs = list(map(self.joiner.add, accs, tiles))
            return accs

        walk = Walk(row_lane * tile, length & -tile, row_lanes * tile, self.spec.unroll)
        empty: Any = [self.joiner.empty()] * self.outputs
        accs = sweep(walk, partial(accumulate, tile), empty)
        rest = select(row_lane == 0, length, 0)
        for count in (tile >> bit for bit in range(1, tile.bit_length())):
            accs = when(rest & count != 0, partial(accumulate, count, [length & -2 * count]), accs)
        return list(accs)

    def index_from(self, at: Int32, position: Any) -> Any:
        return self.index_type(at + position)

    def fetch(self, job: Job, base: Any, at: Int32, count: int) -> list[list[Any]]:
        width, size = self.spec.width, self.spec.itemsize
        if self.is_across or width == 1:
            rows = [self.values(self.load(job, base, at + k), width) for k in range(count)]
            return [list(column) for column in zip(*rows, strict=True)]
        first, per_load = base + locate(job.reduced, at)[0], min(count, width)
        loads = [load_input(first + k * size, per_load * size) for k in range(0, count, per_load)]
        return [[value for words in loads for value in self.values(words, per_load)]]

    def fetch_staged(self, address: Int32, at: Int32, count: int) -> list[list[Any]]:
        size = self.spec.itemsize
        loads = [load_shared(address + (at + k) * size, size) for k in range(count)]
        return [[self.values(words, 1)[0] for words in loads]]

    def join_splits(self, job: Job, output: Any, split: Any, active: Any) -> Fields:
        """The top of the tree, over the splits. Each thread first joins up to `COMBINE_UNROLL`."""
        grid, add = job.grid, self.joiner.add
        first = select(active, split * COMBINE_UNROLL, grid.splits)
        accs: Any = [self.partial(job, first + k, output) for k in range(COMBINE_UNROLL)]
        while len(accs) > 1:
            joins = grid.splits > COMBINE_UNROLL // len(accs)
            joined = zip(accs[::2], map(add, accs[::2], accs[1::2]), strict=True)
            accs = [tuple(map(partial(select, joins), both, own)) for own, both in joined]
        slots = Slots(shared_base(), COMBINE_THREADS)
        apart = Int32(COMBINE_THREADS) >> grid.combine_bits
        return self.joiner.in_order(accs, apart, Int32(COMBINE_THREADS), slots)[0]
