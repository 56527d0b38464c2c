"""A softmax along a dim that is not the innermost. Threads lie side by side along memory.

A block's *slices* take the rows in turn, and each thread holds a *tile* of its rows in registers. A
short dim is one tile, and is read once. On a longer one the block walks down to summarise, and back
up to write, which finds the latest tiles in the caches. Blocks split a still longer dim, and the
walk back is a second launch.

The unroll, the slices and the splits fix the order of a column's additions. The width has no part
in it, and since no product is fused, kernels of different widths give the same bits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields, Joiner, Slots
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Words,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import WIDE, Level
from native_cutedsl.ptx import forbid_fusing, quotient, select, smaller
from native_ops_norm.kernels.fold import InRegisters
from native_ops_norm.kernels.formulas import Element, formula_of
from native_ops_norm.kernels.operands import word_of
from native_ops_norm.spec import ColumnGrid, ColumnsSpec, column_threads

TileLoads = list[list[Words]]
"""For each input, a load for each row."""


class ColumnJob(NamedTuple):
    inputs: tuple[Any, ...]
    result: Any
    summaries: Any
    """Scratch, as [split][field][column]."""
    grid: ColumnGrid
    along: Level
    inner: Level
    """Its size is in loads, and its strides lead to the next outer index."""


class ThreadColumn(NamedTuple):
    """A thread's column and slice, and the column's addresses."""

    column: Int32
    active: Boolean
    slice: Int32
    slices: Int32
    split: Int32
    sources: tuple[Int64, ...]
    target: Int64


class Columns:
    def __init__(self, spec: ColumnsSpec) -> None:
        self.spec, self.recipe, self.width = spec, spec.recipe, spec.width
        self.formula = formula_of(spec.recipe)(spec.recipe.result == "float32", None)
        self.fields, self.threads = len(self.formula.empty), column_threads(spec.width)
        self.joiner = Joiner(
            [Float32] * self.fields,
            lambda: self.formula.empty,
            lambda a, b: self.formula.combine(InRegisters([a, b])),
        )

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        result: Int64,
        summaries: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        grid, along, inner = read_records(table, [ColumnGrid, Level, Level], WIDE)
        job = ColumnJob((first, second), result, summaries, grid, along, inner)
        if cutlass.const_expr(self.spec.finish == "block"):
            self.launch(self.columns(job), grid, stream)
        else:
            self.launch(self.summarise_splits(job), grid, stream)
            self.launch(self.write_splits(job), grid, stream, follows=True)

    def launch(
        self, kernel: Any, grid: ColumnGrid, stream: CUstream, follows: bool = False
    ) -> None:
        kernel.launch(
            grid=(grid.blocks, grid.splits, 1),
            block=(self.threads, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=2 * self.threads * self.width * self.joiner.nbytes,
            use_pdl=follows and self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def columns(self, job: ColumnJob) -> None:
        own = self.locate(job, block.index(), Int32(0))
        summaries, tile = self.walk_down(job, own, self.recipe.inputs)
        self.walk_up(job, own, self.join_slices(job, summaries), tile)
        forbid_fusing()

    @cute.kernel
    def summarise_splits(self, job: ColumnJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        own = self.locate(job, block.index(), _split())
        summaries = self.join_slices(job, self.walk_down(job, own, self.formula.summarised)[0])
        for field in cutlass.range_constexpr(self.fields):
            values = [summary[field] for summary in summaries]
            address = self.summary_at(job, own, own.split, field)
            put(store_global, address, values, "float32", own.active & (own.slice == 0))
        forbid_fusing()

    @cute.kernel
    def write_splits(self, job: ColumnJob) -> None:
        grid = job.grid
        own = self.locate(job, grid.blocks - 1 - block.index(), grid.splits - 1 - _split())
        tile = self.load(job, own, self.tiles(job, own) - 1, self.recipe.inputs)
        block.follow_previous_launch(self.spec.overlap)
        self.walk_up(job, own, self.join_slices(job, self.gather(job, own)), tile)
        forbid_fusing()

    def locate(self, job: ColumnJob, index: Int32, split: Int32) -> ThreadColumn:
        grid, inner, recipe = job.grid, job.inner, self.recipe
        lane = block.thread() & (1 << grid.lane_bits) - 1
        column = index * grid.block_columns + lane
        outer = quotient(column, inner.magic, inner.shift)
        across = wide(column - outer * inner.size) * self.width
        strides = inner.first, inner.second
        result = wide(outer) * wide(job.along.size) * wide(inner.size) * self.width + across
        return ThreadColumn(
            column,
            (lane < grid.block_columns) & (column < grid.columns),
            block.thread() >> grid.lane_bits,
            Int32(self.threads) >> grid.lane_bits,
            split,
            tuple(
                job.inputs[k] + wide(outer) * strides[k] + across * recipe.itemsize
                for k in range(recipe.inputs)
            ),
            job.result + result * ITEMSIZE[recipe.result],
        )

    def tiles(self, job: ColumnJob, own: ThreadColumn) -> Int32:
        """The tiles that this block walks down. The last split may have fewer."""
        rows = self.spec.unroll * own.slices
        in_all = (
            job.along.size + rows - 1
            >> (self.threads * self.spec.unroll).bit_length() - 1 - job.grid.lane_bits
        )
        return smaller(in_all - own.split * job.grid.tiles, job.grid.tiles)

    def rows(self, job: ColumnJob, own: ThreadColumn, tile: Int32) -> tuple[Int64, list[Boolean]]:
        """The first row of the thread's tile, and which of its rows exist."""
        first = (own.split * job.grid.tiles + tile) * self.spec.unroll * own.slices + own.slice
        left = select(own.active & (tile >= 0), job.along.size - first, 0)
        return wide(first), [k * own.slices < left for k in range(self.spec.unroll)]

    def load(self, job: ColumnJob, own: ThreadColumn, tile: Int32, inputs: int) -> TileLoads:
        first, exist = self.rows(job, own, tile)
        nbytes = self.width * self.recipe.itemsize
        fill = word_of(self.formula.padding, self.recipe.source)
        loads = []
        for source, stride in zip(own.sources[:inputs], job.along[-2:], strict=False):
            start, step = source + first * stride, wide(own.slices) * stride
            loads.append(
                [load_global(start + k * step, nbytes, e, fill) for k, e in enumerate(exist)]
            )
        return loads

    def elements(self, tile: TileLoads) -> list[list[Element]]:
        """A tile's elements, by row and then by column."""
        values = [[unpack(row, self.recipe.source, self.width) for row in rows] for rows in tile]
        return [list(map(Element, *row)) for row in zip(*values, strict=True)]

    @cute.jit
    def walk_down(
        self, job: ColumnJob, own: ThreadColumn, inputs: int
    ) -> tuple[list[Fields], TileLoads]:
        """The summary of each of the thread's columns over its rows, and its last tile."""
        summaries = [self.joiner.empty()] * self.width
        words = max(self.width * self.recipe.itemsize // 4, 1)
        tile = [[[Uint32(0)] * words] * self.spec.unroll] * inputs
        for number in cutlass.range(self.tiles(job, own), unroll=1):
            tile = self.load(job, own, number, inputs)
            summaries = self.accumulate(summaries, tile)
        return summaries, tile

    def accumulate(self, summaries: list[Fields], tile: TileLoads) -> list[Fields]:
        columns = zip(*self.elements(tile), strict=True)
        new = [self.formula.summarise(InRegisters(column), None) for column in columns]
        return list(map(self.joiner.add, summaries, new))

    @cute.jit
    def join_slices(self, job: ColumnJob, summaries: list[Fields]) -> list[Fields]:
        """Give every slice the summaries of its columns over the whole block."""
        lanes, nbytes = Int32(1) << job.grid.lane_bits, self.joiner.nbytes
        if lanes < self.threads:
            slots = Slots(shared_base(), self.threads * self.width)
            summaries = self.joiner.over_slices(summaries, lanes, self.threads, slots)
            flat = [value for summary in summaries for value in summary]
            smem = (
                slots.address + (self.threads + (block.thread() & lanes - 1)) * self.width * nbytes
            )
            put(store_shared, smem, flat, "float32", block.thread() < lanes)
            block.sync()
            summaries = [
                tuple(unpack(load_shared(smem + k * nbytes, nbytes), "float32", self.fields))
                for k in range(self.width)
            ]
        return summaries

    def summary_at(self, job: ColumnJob, own: ThreadColumn, split: Int32, field: int) -> Int64:
        index = wide(split * self.fields + field) * wide(job.grid.columns) + wide(own.column)
        return job.summaries + index * (4 * self.width)

    def gather(self, job: ColumnJob, own: ThreadColumn) -> list[Fields]:
        """Combine this slice's part of the splits' summaries."""

        def read(split: Int32) -> list[Fields]:
            addresses = [self.summary_at(job, own, split, f) for f in range(self.fields)]
            loads = [load_global(address, 4 * self.width) for address in addresses]
            return list(
                zip(*(unpack(words, "float32", self.width) for words in loads), strict=True)
            )

        def accumulate(splits: list[Int32], so_far: Any) -> Any:
            columns = zip(so_far, *map(read, splits), strict=True)
            return [self.formula.combine(InRegisters(column)) for column in columns]

        walk = Walk(own.slice, select(own.active, job.grid.splits, 0), own.slices, 4)
        empty: Any = [self.joiner.empty()] * self.width
        return list(sweep(walk, accumulate, empty))

    @cute.jit
    def walk_up(
        self, job: ColumnJob, own: ThreadColumn, summaries: list[Fields], tile: TileLoads
    ) -> None:
        """Write the results from the last tile to the first. `tile` is the last one, already
        loaded."""
        summaries = [self.formula.made_safe(summary, job.grid.is_safe) for summary in summaries]
        constants = [self.formula.finalise(summary) for summary in summaries]
        number = self.tiles(job, own) - 1
        while number >= 0:
            self.write(job, own, number, tile, constants)
            number -= 1
            if number >= 0:
                tile = self.load(job, own, number, self.recipe.inputs)

    def write(
        self,
        job: ColumnJob,
        own: ThreadColumn,
        number: Int32,
        tile: TileLoads,
        constants: list[Fields],
    ) -> None:
        first, exist = self.rows(job, own, number)
        dtype = self.recipe.result
        stride = wide(job.inner.size) * (self.width * ITEMSIZE[dtype])
        start, step = own.target + first * stride, wide(own.slices) * stride
        for k, row in enumerate(self.elements(tile)):
            results = list(map(self.formula.result, row, constants))
            put(store_global, start + k * step, results, dtype, exist[k])


def _split() -> Int32:
    return Int32(cute.arch.block_idx()[1])
