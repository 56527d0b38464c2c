"""Reduce along memory: from one thread to the whole GPU on each row.

A row that is one run of memory is read 16 bytes at a time wherever it starts: its unaligned ends
are taken element by element. A row made of several runs is read with the widest load that divides
them all.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, cluster, warp
from native_cutedsl.primitives.joins import Fields, Slots
from native_cutedsl.primitives.memory import Words, load_input, shared_base, wide
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import MAX_CLUSTER
from native_cutedsl.ptx import select
from native_ops_reductions.kernels.base import Reduction
from native_ops_reductions.kernels.job import Job, locate_output
from native_ops_reductions.spec import MAX_ROW_THREADS, ReductionSpec


class Rows(Reduction):
    def __init__(self, spec: ReductionSpec) -> None:
        super().__init__(spec)
        self.one_run = spec.levels == 1 and spec.width > 1
        self.clustered = spec.finish == "cluster"
        self.slots = MAX_ROW_THREADS // warp.SIZE * (MAX_CLUSTER if self.clustered else 1)

    def launch(self, job: Job, stream: CUstream) -> None:
        self.rows(job).launch(
            grid=(job.grid.blocks, job.grid.splits, 1),
            block=(job.grid.threads, 1, 1),
            max_number_threads=(MAX_ROW_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
            cluster=(1, job.grid.splits, 1) if self.clustered else None,
            smem=self.slots * self.joiner.nbytes,
            stream=stream,
        )

    @cute.kernel
    def rows(self, job: Job) -> None:
        self.bind(job)
        if cutlass.const_expr(self.clustered):
            cluster.announce()
        block.follow_previous_launch(self.spec.overlap, is_followed=self.is_split(job))
        lanes = Int32(1) << job.grid.lane_bits
        lane = block.thread() & lanes - 1
        row = block.index() * job.grid.block_outputs + (block.thread() >> job.grid.lane_bits)
        active = row < job.grid.outputs
        base, out_offset = locate_output(job, row)

        acc = self.joiner.empty()
        if active:
            if cutlass.const_expr(self.one_run):
                acc = self.sweep_run(job, base, lane, lanes)
            else:
                acc = self.sweep(job, [acc], base, lane, job.grid.length)[0]

        acc = self.joiner.over_lanes([acc], lanes)[0]
        slots = Slots(shared_base(), self.slots)
        is_leader = active & (lane == 0)
        if cutlass.const_expr(self.clustered):
            acc = self.joiner.over_cluster(acc, job.grid.threads >> 5, job.grid.splits, slots)
            is_leader &= self.split() == 0
        elif lanes > warp.SIZE:
            acc = self.joiner.over_block(acc, job.grid.threads >> 5, slots)

        if is_leader:
            self.write_neighbours(job, [acc], row, out_offset)

    @cute.jit
    def sweep_run(self, job: Job, base: Any, lane: Any, lanes: Any) -> Fields:
        row = RowWalk.at(base, job.grid.count, self.spec.recipe.source)
        ragged = select(self.split() == 0, row.ragged_count(), 0)

        # Issued early, so that a short row waits for memory once and not twice.
        at = row.ragged_index(lane)
        words = row.load_element(at, lane < ragged)
        body = row.vector_address(0)
        acc = self.sweep(job, [self.joiner.empty()], body, lane, row.vectors, row.head)[0]
        k = lane
        while k < ragged:
            value = self.values(words, 1)[0]
            acc = self.joiner.typed(self.trait.reduce(acc, value, self.index_type(at)))
            k += lanes
            at = row.ragged_index(k)
            words = row.load_element(at, k < ragged)
        return acc

    def load(self, job: Job, base: Any, load_index: Any, where: Any = None) -> Words:
        if self.one_run:
            return load_input(base + wide(load_index) * 16, 16, where)
        return super().load(job, base, load_index, where)
