"""Join the partial summaries of each channel or group, in an order that the sizes fix.

If the call has no result of the full size, this launch is its last, and writes the small tensors.
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.ptx import divide, select, smaller
from native_ops_norm.kernels.batch.formulas import formula_for
from native_ops_norm.kernels.batch.job import BatchJob, BatchKernel, join_team
from native_ops_norm.spec import COMBINE_THREADS, CombineGrid, CombineSpec, plane_header_bytes

_UNROLL = 4


class Combine(BatchKernel):
    """`BatchJob.inner` is the parts in a run."""

    grid_type = CombineGrid

    def __init__(self, spec: CombineSpec) -> None:
        self.spec, self.formula = spec, formula_for(spec.recipe)

    def launch(self, job: BatchJob, stream: CUstream) -> None:
        teams = job.grid.threads >> job.grid.lane_bits
        self.start(
            self.combine(job),
            [(job.grid.sums + teams - 1) // teams],
            job.grid.threads,
            stream,
            smem=plane_header_bytes("block"),
            max_number_threads=(COMBINE_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
        )

    @cute.kernel
    def combine(self, job: BatchJob) -> None:
        self.run(job)

    def run(self, job: BatchJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=job.result != 0)
        grid, lanes = job.grid, Int32(1) << job.grid.lane_bits
        index = block.index() * (grid.threads >> grid.lane_bits) + (
            block.thread() >> grid.lane_bits
        )
        lane = block.thread() & lanes - 1
        is_leader, index = (index < grid.sums) & (lane == 0), smaller(index, grid.sums - 1)
        sample, group = divide(index, job.settings.groups)
        channel = self.formula(self.spec.recipe, job, sample, group * job.per_group.size)

        summary = join_team(channel.joiner, self.add_own(job, channel, index, lane, lanes), lanes)
        channel.store_summary(channel.summary_at(), summary, is_leader & (job.result != 0))

        def finish(nothing: Fields) -> Fields:
            channel.constants(channel.given(), summary, is_leader)
            return nothing

        when(job.result == 0, finish, ())

    def add_own(self, job: BatchJob, first: Any, index: Int32, lane: Int32, lanes: Int32) -> Fields:
        grid, joiner = job.grid, self.formula.joiner
        items = grid.runs * job.inner.size

        def read(item: Int32) -> Fields:
            """Zeros, which are the empty summary, past the last."""
            run, part = split_by(job.inner, item)
            address = first.slot(index * grid.sum_slots + run * grid.run_slots + part)
            summary: Fields = first.load_summary(address, item < items)
            if not self.spec.recipe.backward:
                return summary
            own = self.formula(self.spec.recipe, job, first.sample, first.channel + run)
            weight = select((grid.weighs != 0) & (item < items), job.small.weight, 0)
            factor = own.parameter(weight, 1.0)
            return tuple(field * factor for field in summary)

        def accumulate(positions: list[Int32], so_far: Fields) -> Fields:
            batch = [read(positions[0] + k * lanes) for k in range(_UNROLL)]
            return joiner.add(so_far, tree(joiner.add, batch))

        return sweep(Walk(lane, items, _UNROLL * lanes), accumulate, joiner.empty())
