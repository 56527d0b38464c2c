"""Short rows that lie back to back, of any length and alignment.

A block copies its rows to shared memory as one stretch of 16-byte loads, and reduces them there.
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32, cute

from native_cutedsl import block, staging
from native_cutedsl.launch import CUstream
from native_cutedsl.memory import load_input, load_shared, shared_base, store_shared
from native_cutedsl.ptx import select, smaller
from native_ops_reductions.kernels.job import Job, wide
from native_ops_reductions.kernels.reduction import Reduction, Words


class Staged(Reduction):
    def launch(self, job: Job, stream: CUstream) -> None:
        stretch = job.grid.block_outputs * job.grid.length * self.spec.itemsize
        self.staged_rows(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(job.grid.threads, 1, 1),
            max_number_threads=(512, 1, 1),
            smem=stretch + 32,  # either end is rounded to 16 bytes
            stream=stream,
        )

    @cute.kernel
    def staged_rows(self, job: Job) -> None:
        self.bind(job.parameter)
        grid = job.grid
        row_bytes = grid.length * self.spec.itemsize
        first = block.index() * grid.block_outputs
        rows = smaller(grid.outputs - first, grid.block_outputs)
        start = self.stage(
            job.source + wide(first) * wide(row_bytes), rows * row_bytes, grid.threads
        )

        lanes = Int32(1) << grid.lane_bits
        lane = block.thread() & lanes - 1
        done = Int32(0)
        while done < rows:
            row = done + (block.thread() >> grid.lane_bits)
            length = select(row < rows, grid.length, 0)
            accs = self.sweep(job, [self.empty()], start + row * row_bytes, lane, length)
            if lanes > 1:
                accs = self.join_lanes(accs, lanes)
            self.write(job, accs[0], first + row, (lane == 0) & (row < rows))
            done += grid.threads >> grid.lane_bits

    @cute.jit
    def stage(self, source: Any, nbytes: Any, threads: Any) -> Any:
        """Copy `nbytes` to shared memory at the same alignment, and return their address there."""
        skew = Int32(source) & 15
        aligned, end = source - wide(skew), skew + nbytes
        head = smaller(-skew & 15, nbytes)
        if block.thread() < head:
            byte = load_input(source + wide(block.thread()), 1)
            store_shared(shared_base() + skew + block.thread(), byte, nbytes=1)
        at = (skew + 15 & -16) + 16 * block.thread()
        while at < end:
            staging.start_copy(shared_base() + at, aligned + wide(at), smaller(end - at, 16))
            at += 16 * threads
        staging.await_copies()
        block.sync()
        return shared_base() + skew

    def load(self, job: Job, base: Any, spot: Any, where: Any) -> Words:
        return load_shared(base + spot * self.spec.itemsize, self.spec.itemsize, where)
