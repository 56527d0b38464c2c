"""Along memory: copy a row to shared memory, summarise it there, and write its results.

A short row takes part of a warp, and a longer one a block. Longer still, it is cut into chunks,
whose blocks swap their summaries as a cluster. Either way it is read once. What no cluster can hold
is split: one launch leaves the chunks' summaries in scratch, and another reads the chunks again.

Where many such rows each fit the L2 cache, one launch does both in *waves*, so that the second read
comes from there. A counter hands out the tasks, and a chunk is written only after all the summaries
of its row have been handed out. So a block waits only for blocks that have started.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, cluster
from native_cutedsl.primitives.elements import get, pack, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Load,
    Pointer,
    add_released,
    await_count,
    fetch_add_global,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import LEVELS, MAX_CLUSTER, WIDE, Level
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_norm.kernels.channels import sum_channels
from native_ops_norm.kernels.chunk import Chunk, RowJob
from native_ops_norm.kernels.fold import InMemory, Team
from native_ops_norm.kernels.formulas import Element, Formula, formula_of
from native_ops_norm.kernels.operands import Tensors, load_statistics
from native_ops_norm.spec import (
    COUNTER_BYTES,
    HEADER_BYTES,
    JOINS,
    MAILBOX,
    MAX_BLOCK_THREADS,
    MAX_DIRECT_SPLITS,
    SUMMARY_BYTES,
    ChannelGrid,
    RowGrid,
    RowsSpec,
)

_WIDE = *WIDE, "first_bytes", "second_bytes"
# In waves, so many more summaries come before a row's first write, which then seldom waits long.
_SLACK = 64


class Rows:
    def __init__(self, spec: RowsSpec) -> None:
        self.spec, self.recipe, self.formula = spec, spec.recipe, formula_of(spec.recipe)
        self.sums_channels = spec.recipe.kind == "group" and spec.recipe.backward

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        weight: Int64,
        bias: Int64,
        mean: Int64,
        rstd: Int64,
        result: Int64,
        partials: Int64,
        summaries: Int64,
        eps: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        records = [RowGrid, ChannelGrid, *[Level] * (2 + LEVELS)]
        grid, channels, channel, chunk, *levels = read_records(table, records, _WIDE)
        tensors = Tensors((first, second), (weight, bias), mean, rstd, result, partials)
        job = RowJob(
            tensors, summaries, Float32(eps), grid, tuple(levels), channels, channel, chunk
        )
        if cutlass.const_expr(self.spec.finish == "waves"):
            self.launch(self.take_task(job), grid, 2 * grid.blocks, stream)
        elif cutlass.const_expr(self.spec.finish != "split"):
            self.launch(self.rows(job), grid, grid.blocks, stream)
        else:
            self.launch(self.summarise_splits(job), grid, grid.blocks, stream)
            if result != 0:
                if grid.splits > MAX_DIRECT_SPLITS:
                    self.launch(self.combine_splits(job), grid, grid.rows, stream, follows=True)
                self.launch(self.write_splits(job), grid, grid.blocks, stream, follows=True)

    def launch(
        self, kernel: Any, grid: RowGrid, blocks: Int32, stream: CUstream, follows: bool = False
    ) -> None:
        clustered = self.spec.finish == "cluster"
        buffers = (grid.threads >> grid.copy_bits) * self.spec.staged_inputs
        kernel.launch(
            grid=(blocks, grid.splits if clustered else 1, 1),
            block=(grid.threads, 1, 1),
            cluster=(1, grid.splits, 1) if clustered else None,
            max_number_threads=(MAX_BLOCK_THREADS, 1, 1),
            # Without it the compiler delays loads, to save registers. Large blocks that transpose
            # gain more from filling the SM.
            min_blocks_per_mp=2 if self.spec.transposes else 1,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=HEADER_BYTES + buffers * grid.buffer_bytes,
            use_pdl=follows and self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def rows(self, job: RowJob) -> None:
        clustered = self.spec.finish == "cluster"
        if cutlass.const_expr(clustered):
            cluster.open_mailbox(shared_base() + MAILBOX, block.thread() == 0)
            cluster.announce()
        block.follow_previous_launch(self.spec.overlap, is_followed=job.tensors.partials != 0)
        first_row = block.index() * (job.grid.threads >> job.grid.lane_bits)
        chunk = Chunk(self.spec, job, first_row, cluster.rank() if clustered else Int32(0))
        team = _team(job)
        if cutlass.const_expr(self.spec.transposes):
            chunk.fetch_transposed(first_row)
            team.number = chunk.row - first_row
        else:
            chunk.fetch(self.spec.staged_inputs)
        formula = self.formula_for(chunk)
        summary = self.summarise(chunk, formula, team)
        if cutlass.const_expr(self.spec.streams):
            chunk.prefetch_second()
        if cutlass.const_expr(clustered):
            summary = self.exchange(job, formula, summary)
        self.write(chunk, formula, summary)

    @cute.kernel
    def summarise_splits(self, job: RowJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        self.summarise_split(job, block.index())

    def summarise_split(self, job: RowJob, index: Int32) -> None:
        chunk = Chunk(self.spec, job, *divide(index, job.grid.splits))
        chunk.fetch(min(self.recipe.inputs, self.formula.summarised))
        summary = self.summarise(chunk, self.formula_for(chunk), _team(job))
        _store_summary(_summary_at(job, index), summary)

    @cute.kernel
    def combine_splits(self, job: RowJob) -> None:
        """The row's summary takes the place of its first chunk's."""
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        formula = self.formula(self.recipe.result == "float32", Float32(job.grid.length))
        first = _summary_at(job, block.index() * job.grid.splits)
        summary = _combine(formula, load_global, first, job.grid.splits, _team(job))
        _store_summary(first, summary)

    @cute.kernel
    def write_splits(self, job: RowJob) -> None:
        """From last to first, since L2 still holds what was read last."""
        overlap, is_followed = self.spec.overlap, job.tensors.partials != 0
        wait = partial(block.follow_previous_launch, overlap, is_followed)
        self.write_split(job, job.grid.blocks - 1 - block.index(), wait)

    @cute.kernel
    def take_task(self, job: RowJob) -> None:
        """After the first `lead` summaries, the tasks are by turns a write and a summary."""
        grid, is_leader, slot = job.grid, block.thread() == 0, shared_base() + MAILBOX
        store_shared(slot, [fetch_add_global(_counter(job, Int32(-1)), 1, is_leader)], is_leader)
        block.sync()
        lead = smaller(grid.splits + _SLACK, grid.blocks)
        task = Int32(load_shared(slot, 4)[0]) - lead
        if (task < 0) | ((task & 1 == 1) & (task < 2 * (grid.blocks - lead))):
            index = lead + select(task < 0, task, task >> 1)
            self.summarise_split(job, index)
            if is_leader:
                add_released(_counter(job, divide(index, grid.splits)[0]), 1)
        else:
            index = larger(task >> 1, task - (grid.blocks - lead))
            self.write_split(job, index, partial(_await_row, job, divide(index, grid.splits)[0]))

    def write_split(self, job: RowJob, index: Int32, await_summaries: Callable[[], None]) -> None:
        grid = job.grid
        chunk = Chunk(self.spec, job, *divide(index, grid.splits))
        chunk.fetch(self.recipe.inputs)
        formula = self.formula_for(chunk)
        await_summaries()
        count = select(grid.splits > MAX_DIRECT_SPLITS, 1, grid.splits)
        first = _summary_at(job, chunk.row * grid.splits)
        summary = _combine(formula, load_global, first, count, _team(job))
        chunk.arrive()
        self.write(chunk, formula, summary)

    def formula_for(self, chunk: Chunk) -> Any:
        job, recipe = chunk.job, self.recipe
        saved = []
        if recipe.backward and recipe.parameters:
            saved = load_statistics(job.tensors, recipe, chunk.row, chunk.active)
        exact = recipe.result == "float32"
        formula = self.formula(exact, Float32(job.grid.length), job.eps, *saved)
        if recipe.kind == "scaled_softmax":
            address = job.tensors.parameters[0] + 4 * wide(chunk.row)
            formula.row_weight = get(load_global, address, Float32, chunk.active)
        return formula

    def summarise(self, chunk: Chunk, formula: Any, team: Team) -> Fields:
        chunk.arrive()
        if self.sums_channels:
            sum_channels(chunk, formula)
        elements = InMemory(partial(chunk.read, formula.summarised), chunk.walk(), team)
        summary: Fields = formula.summarise(elements, Float32(chunk.count))
        return summary

    def exchange(self, job: RowJob, formula: Formula, summary: Fields) -> Fields:
        """Thread r sends the block's summary to block r. Then every warp combines them all."""
        cluster.await_members()
        sends = block.thread() < job.grid.splits
        slot = shared_base() + cluster.rank() * SUMMARY_BYTES
        mailbox, rank = shared_base() + MAILBOX, select(sends, block.thread(), 0)
        cluster.post(rank, slot, pack(summary, "float32"), mailbox, sends)
        cluster.await_mail(mailbox, job.grid.splits * 4 * len(summary), block.thread() == 0)
        team = Team(Int32(MAX_CLUSTER), shared_base())
        return _combine(formula, load_shared, shared_base(), job.grid.splits, team)

    def write(self, chunk: Chunk, formula: Formula, summary: Fields) -> None:
        summary = formula.made_safe(summary, chunk.job.grid.is_safe)
        constants, tensors = formula.finalise(summary), chunk.job.tensors
        dtype, is_leader = self.recipe.statistics, chunk.active & (chunk.start + chunk.lane == 0)
        saved = zip((tensors.mean, tensors.rstd), formula.statistics(constants), strict=True)
        for base, value in saved:
            if value is not None:
                put(
                    store_global,
                    base + wide(chunk.row) * ITEMSIZE[dtype],
                    [value],
                    dtype,
                    is_leader,
                )

        def map_elements(positions: list[Int32], nothing: Fields) -> Fields:
            batches = [chunk.read(len(Element._fields), position) for position in positions]
            for position, elements in zip(positions, batches, strict=True):
                chunk.write(position, [formula.result(element, constants) for element in elements])
            return nothing

        if self.sums_channels:
            chunk.write_only_if(tensors.result != 0)
        chunk.begin_writing()
        sweep(chunk.walk(), map_elements, ())
        chunk.end_writing()


def _team(job: RowJob) -> Team:
    return Team(Int32(1) << job.grid.lane_bits, shared_base() + JOINS)


def _summary_at(job: RowJob, index: Int32) -> Int64:
    return job.summaries + wide(index) * SUMMARY_BYTES


def _counter(job: RowJob, row: Int32) -> Int64:
    """The count of a row's summaries that are stored. Row -1 counts the tasks handed out."""
    return _summary_at(job, job.grid.blocks) + wide(row + 1) * COUNTER_BYTES


@cute.jit
def _await_row(job: RowJob, row: Int32) -> None:
    if block.thread() == 0:
        await_count(_counter(job, row), job.grid.splits)
    block.sync()


def _store_summary(address: Int64, summary: Fields) -> None:
    put(store_global, address, summary, "float32", block.thread() == 0)


def _combine(formula: Formula, load: Load, first: Pointer, count: Int32, team: Team) -> Fields:
    fields = len(formula.empty)

    def read(index: Int32) -> list[Fields]:
        address = first + type(first)(index) * SUMMARY_BYTES
        return [tuple(unpack(load(address, 4 * fields), "float32", fields))]

    walk = Walk(block.thread() & team.lanes - 1, count, team.lanes, 1)
    return formula.combine(InMemory(read, walk, team))
