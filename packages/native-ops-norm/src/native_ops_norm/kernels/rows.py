"""Along memory: copy a row to shared memory, summarise it there, and write its results.

A short row takes part of a warp, and a longer one a block. Longer still, it is cut into pieces,
whose blocks swap their summaries as a cluster. Either way it is read once. What no cluster can hold
is split: one launch leaves the pieces' summaries in scratch, and another reads the pieces again.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, cluster
from native_cutedsl.primitives.elements import pack, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Load,
    Pointer,
    load_global,
    load_shared,
    shared_base,
    store_global,
    wide,
)
from native_cutedsl.primitives.sizes import LEVELS, MOST_CLUSTER, WIDE, Level
from native_cutedsl.ptx import divide, select
from native_ops_norm.kernels.channels import sum_channels
from native_ops_norm.kernels.chunk import Piece, RowJob
from native_ops_norm.kernels.fold import Spread, Team
from native_ops_norm.kernels.formulas import Element, Formula, formula_of
from native_ops_norm.kernels.operands import Tensors, load_statistics
from native_ops_norm.spec import (
    HEADER_BYTES,
    JOINS,
    MAILBOX,
    MOST_BLOCK_THREADS,
    MOST_GATHERED,
    SUMMARY_BYTES,
    ChannelGrid,
    RowGrid,
    RowsSpec,
)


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
        grid, channels, channel, piece, *levels = read_records(table, records, WIDE)
        tensors = Tensors((first, second), (weight, bias), mean, rstd, result, partials)
        job = RowJob(
            tensors, summaries, Float32(eps), grid, tuple(levels), channels, channel, piece
        )
        if cutlass.const_expr(self.spec.finish != "split"):
            self.launch(self.rows(job), grid, grid.blocks, stream)
        else:
            self.launch(self.summarise_pieces(job), grid, grid.blocks, stream)
            if result != 0:
                if grid.pieces > MOST_GATHERED:
                    self.launch(self.merge_pieces(job), grid, grid.rows, stream, follows=True)
                self.launch(self.write_pieces(job), grid, grid.blocks, stream, follows=True)

    def launch(
        self, kernel: Any, grid: RowGrid, blocks: Int32, stream: CUstream, follows: bool = False
    ) -> None:
        clustered = self.spec.finish == "cluster"
        rooms = (grid.threads >> grid.crew_bits) * self.spec.held
        kernel.launch(
            grid=(blocks, grid.pieces if clustered else 1, 1),
            block=(grid.threads, 1, 1),
            cluster=(1, grid.pieces, 1) if clustered else None,
            max_number_threads=(MOST_BLOCK_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=HEADER_BYTES + rooms * grid.room,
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
        piece = Piece(self.spec, job, first_row, cluster.rank() if clustered else Int32(0))
        piece.fetch(self.spec.held)
        formula, team = self.formula_for(piece), _team(job)
        summary = self.summarise(piece, formula, team)
        if cutlass.const_expr(self.spec.streams):
            piece.prefetch_second()
        if cutlass.const_expr(clustered):
            summary = self.swap(job, formula, summary)
        self.write(piece, formula, summary)

    @cute.kernel
    def summarise_pieces(self, job: RowJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        piece = Piece(self.spec, job, *divide(block.index(), job.grid.pieces))
        piece.fetch(min(self.recipe.inputs, self.formula.summarised))
        summary = self.summarise(piece, self.formula_for(piece), _team(job))
        _leave(_summary_at(job, block.index()), summary)

    @cute.kernel
    def merge_pieces(self, job: RowJob) -> None:
        """The row's summary takes the place of its first piece's."""
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        formula = self.formula(self.recipe.result == "float32", Float32(job.grid.length))
        first = _summary_at(job, block.index() * job.grid.pieces)
        summary = _merge(formula, load_global, first, job.grid.pieces, _team(job))
        _leave(first, summary)

    @cute.kernel
    def write_pieces(self, job: RowJob) -> None:
        """From last to first, since L2 still holds what was read last."""
        grid = job.grid
        piece = Piece(self.spec, job, *divide(grid.blocks - 1 - block.index(), grid.pieces))
        piece.fetch(self.recipe.inputs)
        formula = self.formula_for(piece)
        block.follow_previous_launch(self.spec.overlap, is_followed=job.tensors.partials != 0)
        count = select(grid.pieces > MOST_GATHERED, 1, grid.pieces)
        first = _summary_at(job, piece.row * grid.pieces)
        summary = _merge(formula, load_global, first, count, _team(job))
        piece.arrive()
        self.write(piece, formula, summary)

    def formula_for(self, piece: Piece) -> Any:
        job, recipe = piece.job, self.recipe
        saved = []
        if recipe.backward and recipe.parameters:
            saved = load_statistics(job.tensors, recipe, piece.row, piece.live)
        return self.formula(recipe.result == "float32", Float32(job.grid.length), job.eps, *saved)

    def summarise(self, piece: Piece, formula: Any, team: Team) -> Fields:
        piece.arrive()
        if self.sums_channels:
            sum_channels(piece, formula)
        elements = Spread(partial(piece.read, formula.summarised), piece.walk(), team)
        summary: Fields = formula.summarise(elements, Float32(piece.count))
        return summary

    def swap(self, job: RowJob, formula: Formula, summary: Fields) -> Fields:
        """Thread r carries the block's summary to block r. Then every warp merges them all."""
        cluster.await_members()
        sends = block.thread() < job.grid.pieces
        slot = shared_base() + cluster.rank() * SUMMARY_BYTES
        mailbox, rank = shared_base() + MAILBOX, select(sends, block.thread(), 0)
        cluster.post(rank, slot, pack(summary, "float32"), mailbox, sends)
        cluster.await_mail(mailbox, job.grid.pieces * 4 * len(summary), block.thread() == 0)
        team = Team(Int32(MOST_CLUSTER), shared_base())
        return _merge(formula, load_shared, shared_base(), job.grid.pieces, team)

    def write(self, piece: Piece, formula: Formula, summary: Fields) -> None:
        constants, tensors = formula.conclude(summary), piece.job.tensors
        dtype, leads = self.recipe.statistics, piece.live & (piece.start + piece.lane == 0)
        saved = zip((tensors.mean, tensors.rstd), formula.statistics(constants), strict=True)
        for base, value in saved:
            if value is not None:
                put(store_global, base + wide(piece.row) * ITEMSIZE[dtype], [value], dtype, leads)

        def map_elements(places: list[Int32], nothing: Fields) -> Fields:
            batches = [piece.read(len(Element._fields), place) for place in places]
            for place, elements in zip(places, batches, strict=True):
                piece.write(place, [formula.result(element, constants) for element in elements])
            return nothing

        if self.sums_channels:
            piece.write_only_if(tensors.result != 0)
        piece.begin_writing()
        sweep(piece.walk(), map_elements, ())
        piece.end_writing()


def _team(job: RowJob) -> Team:
    return Team(Int32(1) << job.grid.lane_bits, shared_base() + JOINS)


def _summary_at(job: RowJob, index: Int32) -> Int64:
    return job.summaries + wide(index) * SUMMARY_BYTES


def _leave(address: Int64, summary: Fields) -> None:
    put(store_global, address, summary, "float32", block.thread() == 0)


def _merge(formula: Formula, load: Load, first: Pointer, count: Int32, team: Team) -> Fields:
    fields = len(formula.empty)

    def read(index: Int32) -> list[Fields]:
        address = first + type(first)(index) * SUMMARY_BYTES
        return [tuple(unpack(load(address, 4 * fields), "float32", fields))]

    walk = Walk(block.thread() & team.lanes - 1, count, team.lanes, 1)
    return formula.merge(Spread(read, walk, team))
