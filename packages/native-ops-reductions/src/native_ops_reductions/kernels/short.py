"""Aligned rows of a few 16-byte loads: a lane for each load, and several rows for each lane.

Every load of a warp is contiguous, and each thread has `unroll` of them in flight however short the
rows are.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import Words, load_input, wide
from native_cutedsl.ptx import select
from native_ops_reductions.kernels.base import Reduction
from native_ops_reductions.kernels.job import Job, locate


class Short(Reduction):
    def launch(self, job: Job, stream: CUstream) -> None:
        self.short_rows(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(job.grid.threads, 1, 1),
            max_number_threads=(512, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def short_rows(self, job: Job) -> None:
        self.bind(job)
        grid = job.grid
        lanes = Int32(1) << grid.lane_bits
        lane = block.thread() & lanes - 1
        first = block.index() * grid.block_outputs + (block.thread() >> grid.lane_bits)
        rows = [first + u * (grid.threads >> grid.lane_bits) for u in range(self.spec.unroll)]

        loads = [self.load_row(job, row, lane) for row in rows]
        accs = [self.accumulator(words, lane, lane < grid.length) for words in loads]
        accs = self.joiner.over_lanes(accs, lanes)
        for u in cutlass.range_constexpr(len(rows)):
            self.write(job, accs[u], rows[u], (lane == 0) & (rows[u] < grid.outputs))

    def load_row(self, job: Job, row: Any, lane: Any) -> Words:
        address = job.source + wide(lane) * 16 + locate(job.kept[:1], row)[0]
        return load_input(address, 16, (lane < job.grid.length) & (row < job.grid.outputs))

    def accumulator(self, words: Words, lane: Any, loaded: Any) -> Fields:
        acc = self.joiner.typed(self.tile_of([words], lambda k: lane * self.spec.width + k))
        return tuple(select(loaded, a, b) for a, b in zip(acc, self.joiner.empty(), strict=True))
