"""Every scan: a block brings a tile on chip, scans its rows there, and writes it back.

Each element is read once and written once. Where rows are longer than a tile, the tiles form a
chain, and swap their totals through scratch that a first launch has cleared. A counter hands those
tiles out, so a block waits only for blocks that have started.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import Number, convert, put, unpack
from native_cutedsl.primitives.loops import locate, split_by
from native_cutedsl.primitives.memory import (
    fetch_add_global,
    load_input,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.scan import Chain, Scanner
from native_cutedsl.primitives.sizes import FLAGGED_BYTES, LEVELS, VECTOR_BYTES, WIDE, Level
from native_cutedsl.primitives.staging import Origin, Stage, StagedTensor, Tile
from native_cutedsl.primitives.tiles import Extent, Stride, Team
from native_cutedsl.ptx import larger
from native_ops_scan.kernels.operators import Run, operator_of
from native_ops_scan.spec import (
    CLEARING_THREADS,
    MAX_THREADS,
    NODES,
    Grid,
    ScanSpec,
)


class Job(NamedTuple):
    grid: Grid
    tile: Tile
    operands: tuple[StagedTensor, ...]
    """The input, and then the outputs."""
    scratch: Any
    levels: tuple[Level, ...]
    """Divisors of a block's number: the chains, the tiles along each other dim of the tile, and
    then the remaining dims."""


class Scan:
    def __init__(self, spec: ScanSpec) -> None:
        self.spec, self.recipe, self.operator = spec, spec.recipe, operator_of(spec.recipe)
        self.scanner = Scanner(self.operator.types, self.operator.combine)
        dtypes = self.recipe.source, *self.recipe.outputs
        self.stages = [Stage(self.recipe.room, spec.access, dtype) for dtype in dtypes]
        self.run = 1 << self.recipe.run_bits
        assert self.scanner.words == self.recipe.words

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        job = self.read_job([source, values, indices], scratch, table)
        grid, threads = job.grid, job.tile.team.threads
        if cutlass.const_expr(self.spec.chained):
            self.clear(scratch, grid.scratch_vectors).launch(
                grid=(Int32(grid.scratch_vectors // CLEARING_THREADS + 1), 1, 1),
                block=(CLEARING_THREADS, 1, 1),
                stream=stream,
            )
        self.scan(job).launch(
            grid=(job.levels[0].size * grid.tiles, 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=self.resident_blocks(),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=self.recipe.smem(threads),
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    def resident_blocks(self) -> int:
        """Blocks of the largest size that must fit an SM, which limits the registers."""
        return 3 if self.scanner.words == 1 and self.run == 16 else 2

    def read_job(self, addresses: list[Int64], scratch: Int64, table: Int64) -> Job:
        records = [Grid, Team, *[Extent] * 3, *[Stride] * 6, *[Level] * (3 + LEVELS)]
        grid, team, *rest = read_records(table, records, (*WIDE, "scratch_vectors"))
        tile, strides = Tile(team, tuple(rest[:3])), [rest[3:6], rest[6:9], rest[6:9]]
        operands = (s.describe(tile, addresses[k], strides[k]) for k, s in enumerate(self.stages))
        return Job(grid, tile, tuple(operands), scratch, tuple(rest[9:]))

    @cute.kernel
    def clear(self, scratch: Int64, vectors: Int64) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        at = wide(block.index()) * CLEARING_THREADS + wide(block.thread())
        store_global(scratch + at * VECTOR_BYTES, [0] * 4, at < vectors)

    @cute.kernel
    def scan(self, job: Job) -> None:
        self.scan_tile(job)

    def scan_tile(self, job: Job) -> None:
        tile, (source, *outputs) = job.tile, job.operands
        ticket, prefetches = block.index(), self.spec.access == "along"
        prefetches &= self.recipe.kind != "logcumsumexp"  # which arithmetic bounds, and not memory
        if self.spec.chained:
            if prefetches:  # the first tiles, which no earlier block asks for
                self.prefetch(job, ticket, ticket < job.grid.ahead)
            ticket = self.take_ticket(job)
        number, chain, positions, offsets = self.find(job, ticket)
        start = shared_base() + self.recipe.tile_start(tile.team.threads)

        arrive = self.stages[0].request(tile, source, Origin(positions, offsets[0], start))
        if prefetches:
            last = job.levels[0].size * job.grid.tiles - job.grid.ahead
            self.prefetch(job, ticket + job.grid.ahead, ticket < last)
        if self.spec.access == "along":
            self.move_tail(job, 0, positions[0], start)
        arrive()
        block.sync()
        index, depth = block.thread() * self.run, Int32(1) << tile.extents[0].bits
        smem = start + self.stages[0].smem_offset(tile, index)
        run = Run(self.read_run(smem), positions[0] + (index & depth - 1), depth)

        team, shared = larger(depth >> self.recipe.run_bits, 1), shared_base() + VECTOR_BYTES
        accs = self.scanner.over_team(self.operator.begin(run), team, shared)
        if self.spec.chained:
            rows = tile.extents[1].bits + tile.extents[2].bits
            row = (wide(chain) << wide(rows)) + wide(index >> tile.extents[0].bits)
            nodes = row * wide(job.grid.nodes) * (self.scanner.words * FLAGGED_BYTES)
            links = Chain(job.scratch + NODES + nodes, number, job.grid.tiles)
            accs = self.scanner.over_chain(accs, team, links, shared + 128 * self.scanner.words)
        results = self.operator.finish(run._replace(values=self.read_run(smem)), accs)

        skips = [0, self.run * ITEMSIZE[self.recipe.result]]
        for k, dtype in enumerate(self.recipe.outputs):
            put(store_shared, smem + skips[k], [result[k] for result in results], dtype)
        block.sync()
        for k, output in enumerate(outputs):
            self.stages[1 + k].flush(tile, output, Origin(positions, offsets[1], start + skips[k]))
            if self.spec.access == "along":
                self.move_tail(job, 1 + k, positions[0], start + skips[k])

    @cute.jit
    def prefetch(self, job: Job, ticket: Int32, where: Boolean) -> None:
        if where:
            later = self.find(job, ticket)
            self.stages[0].prefetch(job.tile, job.operands[0], Origin(later[2], later[3][0], 0))

    @cute.jit
    def move_tail(self, job: Job, which: int, origin: Int32, start: Int32) -> None:
        """Copy the tail of operand `which`: from the input to shared memory, or out to an
        output."""
        if block.thread() < job.grid.tail:
            self._move_element(job, which, origin, start)

    def _move_element(self, job: Job, which: int, origin: Int32, start: Int32) -> None:
        stage, row = self.stages[which], job.tile.extents[0]
        position, size = row.size + block.thread(), stage.itemsize
        is_here = (position - origin) >> row.bits == 0
        address = job.operands[which].address + wide(position) * size
        smem = start + stage.smem_offset(job.tile, position - origin)
        if which == 0:
            store_shared(smem, load_input(address, size, is_here), is_here, size)
        else:
            store_global(address, load_shared(smem, size, is_here), is_here, size)

    def find(self, job: Job, ticket: Int32) -> tuple[Int32, Int32, list[Int32], list[Int64]]:
        """A tile's number in its chain, the chain's number, the tile's origin, and the other dims'
        offsets."""
        number, chain = split_by(job.levels[0], ticket) if self.spec.chained else (Int32(0), ticket)
        outer, first = split_by(job.levels[1], chain)
        outer, second = split_by(job.levels[2], outer)
        numbers = zip((number, first, second), job.tile.extents, strict=True)
        return number, chain, [n << e.bits for n, e in numbers], locate(job.levels[3:], outer)

    def take_ticket(self, job: Job) -> Int32:
        block.follow_previous_launch(self.spec.overlap)
        is_leader = block.thread() == 0
        store_shared(shared_base(), [fetch_add_global(job.scratch, 1, is_leader)], is_leader)
        block.sync()
        return Int32(load_shared(shared_base(), 4)[0])

    def read_run(self, smem: Int32) -> list[Number]:
        """A thread's run, cast to the result's dtype, as aten casts its input."""
        source, result = self.recipe.source, self.recipe.result
        values = unpack(self.stages[0].read_run(smem), source, self.run)
        if source != result and result in FLOATS and ITEMSIZE[result] == 2:
            return [convert(Float32(value), result) for value in values]
        return [self.operator.number(value) for value in values]
