"""Short rows that lie back to back, of any length and alignment.

A block copies its rows to shared memory in contiguous 16-byte loads, and then each thread reduces
whole rows. Rows that are not a multiple of 16 bytes long start in many different banks.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import (
    load_shared,
    shared_base,
    wide,
)
from native_cutedsl.primitives.row import stage
from native_cutedsl.ptx import smaller
from native_ops_reductions.kernels.base import Reduction
from native_ops_reductions.kernels.job import Job


def staged_bytes(job: Job, itemsize: int) -> Int32:
    """Shared memory for a block's rows, with either end rounded to 16 bytes."""
    return job.grid.block_outputs * job.grid.length * itemsize + 32


def stage_rows(job: Job, itemsize: int) -> tuple[Int32, Int32, Int32, Int32]:
    """Copy this block's rows to shared memory. Returns their address there, the bytes in a row, the
    first row's number, and the number of rows."""
    grid = job.grid
    row_bytes, first = grid.length * itemsize, block.index() * grid.block_outputs
    rows = smaller(grid.outputs - first, grid.block_outputs)
    source = job.source + wide(first) * wide(row_bytes)
    return stage(source, rows * row_bytes, shared_base(), grid.threads), row_bytes, first, rows


class Staged(Reduction):
    def launch(self, job: Job, stream: CUstream) -> None:
        self.staged_rows(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(job.grid.threads, 1, 1),
            max_number_threads=(512, 1, 1),
            smem=staged_bytes(job, self.spec.itemsize),
            stream=stream,
        )

    @cute.kernel
    def staged_rows(self, job: Job) -> None:
        self.bind(job)
        grid = job.grid
        start, row_bytes, first, rows = stage_rows(job, self.spec.itemsize)
        row = block.thread()
        while row < rows:
            self.write(job, self.reduce_row(start + row * row_bytes, grid.length), first + row)
            row += grid.threads

    @cute.jit
    def reduce_row(self, address: Any, length: Any) -> Fields:
        """Whole tiles, then one smaller tile for each bit of what is left."""
        acc, at, unroll = self.joiner.empty(), Int32(0), self.spec.unroll
        while at + unroll <= length:
            acc = self.joiner.add(acc, self.tile_at(address, at, unroll))
            at += unroll
        for bit in cutlass.range_constexpr(1, unroll.bit_length()):
            if (length & unroll >> bit) != 0:
                acc = self.joiner.add(acc, self.tile_at(address, at, unroll >> bit))
                at += unroll >> bit
        return acc

    def tile_at(self, address: Any, at: Any, count: int) -> Fields:
        size = self.spec.itemsize
        loads = [load_shared(address + (at + k) * size, size) for k in range(count)]
        return self.tile_of(loads, lambda k: at + k)
