"""For a source that is transposed relative to the result. Each tensor is moved in the order of its
own memory, through shared memory. A block reads its whole tile before it writes any of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.loops import locate, split_by
from native_cutedsl.primitives.memory import shared_base, store_shared, wide
from native_cutedsl.primitives.sizes import LEVELS, WIDE, Level
from native_cutedsl.primitives.staging import Origin, Stage, StagedTensor, Tile
from native_cutedsl.primitives.tiles import Extent, Stride, Team
from native_ops_pointwise.kernels.formulas import evaluate
from native_ops_pointwise.spec import MAX_TILE_THREADS, Grid, TilesSpec


class TilesJob(NamedTuple):
    grid: Grid
    alpha: Any
    tile: Tile
    counts: tuple[Level, ...]
    """The number of tiles along each of their dims."""
    operands: tuple[StagedTensor, ...]
    levels: tuple[tuple[Level, ...], ...]
    """Like `operands`, one for each source and one for the result."""


class Tiled:
    def __init__(self, spec: TilesSpec) -> None:
        self.recipe, self.room = spec.recipe, spec.recipe.room
        dtypes = *self.recipe.sources, self.recipe.result
        self.stages = [Stage(self.room, *pair) for pair in zip(spec.accesses, dtypes, strict=True)]

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        result: Int64,
        alpha: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        job = self.read_job((first, second), result, alpha, table)
        self.tiled(job).launch(
            grid=(job.grid.count, 1, 1),
            block=(job.tile.team.threads, 1, 1),
            max_number_threads=(MAX_TILE_THREADS, 1, 1),
            min_blocks_per_mp=2,  # or the compiler delays loads, to save registers
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=self.room.nbytes(job.tile.team.threads),
            stream=stream,
        )

    def read_job(
        self, sources: Sequence[Int64], result: Int64, alpha: Any, table: Int64
    ) -> TilesJob:
        each = [*[Stride] * 3, *[Level] * LEVELS]
        records = [Grid, Team, *[Extent] * 3, *[Level] * 3, *each * len(self.stages)]
        grid, team, *rest = read_records(table, records, WIDE)
        tile, result = Tile(team, tuple(rest[:3])), result + wide(grid.start) * self.itemsize(-1)
        addresses = [*sources[: len(self.stages) - 1], result]
        own = [rest[first : first + len(each)] for first in range(6, len(rest), len(each))]
        operands = (s.describe(tile, addresses[k], own[k][:3]) for k, s in enumerate(self.stages))
        levels = tuple(tuple(records[3:]) for records in own)
        return TilesJob(grid, alpha, tile, tuple(rest[3:6]), tuple(operands), levels)

    def itemsize(self, operand: int) -> int:
        return self.stages[operand].itemsize

    @cute.kernel
    def tiled(self, job: TilesJob) -> None:
        self.move_tile(job)

    def move_tile(self, job: TilesJob) -> None:
        tile, (*sources, result), run = job.tile, self.stages, 1 << self.room.run_bits
        outer, positions = block.index(), list[Int32]()
        for count, extent in zip(job.counts, tile.extents, strict=True):
            outer, number = split_by(count, outer)
            positions.append(number << extent.bits)
        skips = [0, *accumulate(run * stage.itemsize for stage in sources[:-1]), 0]
        origins = [
            Origin(positions, locate(levels, outer)[0], shared_base() + skip)
            for levels, skip in zip(job.levels, skips, strict=True)
        ]
        for arrive in [s.request(tile, job.operands[k], origins[k]) for k, s in enumerate(sources)]:
            arrive()
        block.sync()
        if self.recipe.kind != "copy" or self.recipe.sources != (self.recipe.result,):
            smem = shared_base() + result.smem_offset(tile, block.thread() * run)
            runs = [stage.read_run(smem + skips[k]) for k, stage in enumerate(sources)]
            words = evaluate(self.recipe, runs, run, job.alpha)
            for first in range(0, len(words), 4):
                store_shared(smem + 4 * first, words[first : first + 4])
            block.sync()
        result.flush(tile, job.operands[-1], origins[-1])
