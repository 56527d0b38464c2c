"""Reduce across memory: neighbouring threads take neighbouring outputs.

A load holds one element of each of `width` outputs. A block is `across` threads wide, and its
`lanes` slices of threads stride down the reduced dims.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields, Slots
from native_cutedsl.primitives.memory import Words, shared_base
from native_cutedsl.ptx import select
from native_ops_reductions.kernels.base import Reduction
from native_ops_reductions.kernels.job import Job, locate_output
from native_ops_reductions.spec import COLUMN_THREADS


class Columns(Reduction):
    def launch(self, job: Job, stream: CUstream) -> None:
        slots = COLUMN_THREADS * self.spec.width
        step_bytes = self.spec.unroll * self.spec.width * self.spec.itemsize
        self.columns(job).launch(
            grid=(job.grid.blocks, job.grid.splits, 1),
            block=(COLUMN_THREADS, 1, 1),
            # With one field, the compiler would delay half of a long step, to save registers.
            min_blocks_per_mp=int(step_bytes >= 64 and self.spec.recipe.fields == 1),
            smem=select(job.grid.lane_bits > 0, cutlass.Int32(slots * self.joiner.nbytes), 0),
            stream=stream,
        )

    @cute.kernel
    def columns(self, job: Job) -> None:
        self.bind(job)
        block.follow_previous_launch(self.spec.overlap, is_followed=self.is_split(job))
        grid, width = job.grid, self.spec.width
        across = COLUMN_THREADS >> grid.lane_bits
        lane = block.thread() >> (COLUMN_THREADS.bit_length() - 1 - grid.lane_bits)
        output = block.index() * grid.block_outputs + (block.thread() & across - 1) * width
        active = output < grid.outputs
        base, out_offset = locate_output(job, output)

        accs = [self.joiner.empty() for _ in range(width)]
        accs = self.sweep(job, accs, base, lane, select(active, grid.length, 0))
        slots = Slots(shared_base(), COLUMN_THREADS * width)
        accs = self.joiner.over_slices(accs, across, COLUMN_THREADS, slots)
        if active & (lane == 0):
            self.write_neighbours(job, accs, output, out_offset)

    def accumulate(
        self, accs: list[Fields], loads: list[Words], at: Any, lanes: Any, origin: Any
    ) -> list[Fields]:
        columns = zip(*(self.values(words, len(accs)) for words in loads), strict=True)
        tiles = [self.trait.tile(c, lambda k: self.index_type(at + k * lanes)) for c in columns]
        return [self.joiner.add(acc, tile) for acc, tile in zip(accs, tiles, strict=True)]
