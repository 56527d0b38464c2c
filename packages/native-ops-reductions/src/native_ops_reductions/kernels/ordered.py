"""Every layout of a reduction, in the one order that `plan/invariant.py` describes.

A thread is a strand of one row, or of a few neighbouring columns. Layouts differ only in how it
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
    MAX_ORDERED_THREADS,
    MERGE_THREADS,
    MERGE_UNROLL,
    Spec,
)

Fetch = Callable[[Int32, int], list[list[Any]]]
"""From a place in the row and a count, to so many elements of each of the thread's outputs."""


class Ordered(Reduction):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.is_across = spec.family == "columns"
        self.outputs = spec.vector if self.is_across else 1  # of a thread
        self.most_threads = COLUMN_THREADS if self.is_across else MAX_ORDERED_THREADS

    def launch(self, job: Job, stream: CUstream) -> None:
        grid = job.grid
        if self.spec.family == "staged":
            kernel = self.ordered_staged_rows(job)
            smem = staged_bytes(job, self.spec.itemsize)
        else:
            kernel = self.ordered_lines(job)
            slots = self.most_threads * self.outputs * self.joiner.nbytes
            smem = select(self.spacing(job)[1] > warp.SIZE, Int32(slots), 0)
        kernel.launch(
            grid=(grid.blocks, grid.splits, 1),
            block=(grid.threads, 1, 1),
            max_number_threads=(self.most_threads, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=smem,
            stream=stream,
        )

    def spacing(self, job: Job) -> tuple[Int32, Int32]:
        """The threads from one strand of an output to the next, and those that all of them span."""
        bits = job.grid.lane_bits
        if self.is_across:
            return Int32(COLUMN_THREADS) >> bits, select(bits > 0, Int32(COLUMN_THREADS), 0)
        return Int32(1), Int32(1) << bits

    @cute.kernel
    def ordered_lines(self, job: Job) -> None:
        self.bind(job)
        block.follow_previous_launch(self.spec.overlap, is_followed=self.merges(job))
        grid, thread = job.grid, block.thread()
        apart, span = self.spacing(job)
        lane, member = thread & span - 1, thread >> grid.lane_bits
        if cutlass.const_expr(self.is_across):
            lane = thread >> (COLUMN_THREADS.bit_length() - 1 - grid.lane_bits)
            member = (thread & apart - 1) * self.outputs
        output = block.index() * grid.block_outputs + member
        live = output < grid.outputs
        base, place = locate_output(job, output)

        strand = (self.split() << grid.lane_bits) + lane
        accs = self.follow(job, partial(self.fetch, job, base), strand, live)
        slots = Slots(shared_base(), self.most_threads * self.outputs)
        accs = self.joiner.in_order(accs, apart, span, slots)
        if live & (lane == 0):
            self.write_neighbours(job, accs, output, place)
        forbid_fusing()

    @cute.kernel
    def ordered_staged_rows(self, job: Job) -> None:
        self.bind(job)
        grid = job.grid
        start, row_bytes, first, rows = stage_rows(job, self.spec.itemsize)

        span = self.spacing(job)[1] & warp.SIZE - 1  # so the compiler too knows that it fits a warp
        strand, done = block.thread() & span - 1, Int32(0)
        while done < rows:  # every thread takes every turn, since they join their strands
            row = done + (block.thread() >> grid.lane_bits)
            fetch = partial(self.fetch_staged, start + row * row_bytes)
            accs = self.follow(job, fetch, strand, row < rows)
            accs = self.joiner.in_order(accs, Int32(1), span, Slots(start, 2))
            self.write(job, accs[0], first + row, (row < rows) & (strand == 0))
            done += grid.threads >> grid.lane_bits
        forbid_fusing()

    def follow(self, job: Job, fetch: Fetch, strand: Int32, live: Any) -> list[Fields]:
        """The accumulators of one strand."""
        tile, length = self.spec.tile, select(live, job.grid.length, 0)
        strands = job.grid.splits << job.grid.lane_bits

        def absorb(count: int, places: list[Int32], accs: Any) -> Any:
            for at, columns in [(at, fetch(at, count)) for at in places]:
                tiles = [self.trait.tile(c, partial(self.index_from, at)) for c in columns]
                accs = list(map(self.joiner.add, accs, tiles))
            return accs

        walk = Walk(strand * tile, length & -tile, strands * tile, self.spec.unroll)
        empty: Any = [self.joiner.empty()] * self.outputs
        accs = sweep(walk, partial(absorb, tile), empty)
        rest = select(strand == 0, length, 0)
        for count in (tile >> bit for bit in range(1, tile.bit_length())):
            accs = when(rest & count != 0, partial(absorb, count, [length & -2 * count]), accs)
        return list(accs)

    def index_from(self, at: Int32, position: Any) -> Any:
        return self.index_type(at + position)

    def fetch(self, job: Job, base: Any, at: Int32, count: int) -> list[list[Any]]:
        vector, size = self.spec.vector, self.spec.itemsize
        if self.is_across or vector == 1:
            rows = [self.values(self.load(job, base, at + k), vector) for k in range(count)]
            return [list(column) for column in zip(*rows, strict=True)]
        first, width = base + locate(job.reduced, at)[0], min(count, vector)
        loads = [load_input(first + k * size, width * size) for k in range(0, count, width)]
        return [[value for words in loads for value in self.values(words, width)]]

    def fetch_staged(self, address: Int32, at: Int32, count: int) -> list[list[Any]]:
        size = self.spec.itemsize
        loads = [load_shared(address + (at + k) * size, size) for k in range(count)]
        return [[self.values(words, 1)[0] for words in loads]]

    def join_splits(self, job: Job, output: Any, split: Any, live: Any) -> Fields:
        """The rest of the tree. A thread starts with a few neighbours, or with all if few."""
        grid, add = job.grid, self.joiner.add
        first = select(live, split * MERGE_UNROLL, grid.splits)
        accs: Any = [self.partial(job, first + k, output) for k in range(MERGE_UNROLL)]
        while len(accs) > 1:
            joins = grid.splits > MERGE_UNROLL // len(accs)
            joined = zip(accs[::2], map(add, accs[::2], accs[1::2]), strict=True)
            accs = [tuple(map(partial(select, joins), both, own)) for own, both in joined]
        slots = Slots(shared_base(), MERGE_THREADS)
        apart = Int32(MERGE_THREADS) >> grid.merge_bits
        return self.joiner.in_order(accs, apart, Int32(MERGE_THREADS), slots)[0]
