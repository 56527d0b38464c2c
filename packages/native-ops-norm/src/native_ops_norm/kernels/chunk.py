"""A team's chunk of a row: where it lies, copying it to shared memory, and reading it there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.loops import Walk, locate, sweep, when
from native_cutedsl.primitives.memory import (
    await_copies,
    load_input,
    load_shared,
    prefetch_global,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.primitives.tiles import LINE_BYTES
from native_cutedsl.ptx import divide, larger, quotient, select, smaller
from native_ops_norm.kernels import copies
from native_ops_norm.kernels.formulas import Element
from native_ops_norm.kernels.operands import Tensors, load_parameter
from native_ops_norm.spec import HEADER_BYTES, ChannelGrid, RowGrid, RowsSpec


class RowJob(NamedTuple):
    tensors: Tensors
    summaries: Any
    """Scratch for the chunks' summaries, if rows are split."""
    eps: Any
    grid: RowGrid
    levels: tuple[Level, ...]
    channels: ChannelGrid
    channel: Level
    """Divides by the elements in a channel."""
    chunk: Level
    """Divides by the elements in a whole chunk. Where the kernel `transposes`, its `first` is the
    bytes between a row's elements."""


class Chunk:
    """Chunk `number` of the rows from `first_row`, one for each team of the block.

    A *position* counts the chunk's elements in steps of the spec's width. A team past the last row
    is not `active`: it works on whatever its shared memory holds, and writes nothing.
    """

    def __init__(self, spec: RowsSpec, job: RowJob, first_row: Int32, number: Int32) -> None:
        self.spec, self.job, self.number = spec, job, number
        self.recipe, self.width, grid = spec.recipe, spec.width, job.grid
        self.lanes = Int32(1) << grid.lane_bits
        self.lane = block.thread() & self.lanes - 1
        self.row = first_row + (block.thread() >> grid.lane_bits)
        self.active = self.row < grid.rows
        self.start = number * grid.chunk
        self.count = smaller(grid.length - self.start, grid.chunk)
        if self.recipe.kind == "group":
            self.sample, group = divide(self.row, job.channels.groups)
            self.first_channel = group * job.channels.per_group

        self.copy_group = (block.thread() & (1 << grid.copy_bits) - 1, Int32(1) << grid.copy_bits)
        self.rank = self.copy_group[0] >> grid.lane_bits  # of its team in its copy group
        rows = smaller(grid.rows - self.row + self.rank, self.copy_group[1] >> grid.lane_bits)
        self.run_bytes = larger(rows, 0) * self.count * self.recipe.itemsize

    def fetch(self, inputs: int) -> None:
        """Start copying the first `inputs` inputs to shared memory."""
        job, grid, itemsize = self.job, self.job.grid, self.recipe.itemsize
        offsets = locate(job.levels, self.row - self.rank)
        buffers = shared_base() + HEADER_BYTES
        buffers += (block.thread() >> grid.copy_bits) * self.spec.staged_inputs * grid.buffer_bytes
        sources = [
            base + offset + wide(self.start) * itemsize
            for base, offset in zip(job.tensors.inputs, offsets, strict=True)
        ]
        self.runs = [
            self._fetch_input(k, sources[k], buffers + k * grid.buffer_bytes) for k in range(inputs)
        ]
        self.smem_rows = [run + self.rank * self.count * itemsize for run in self.runs]
        self.second = sources[1]

    def fetch_transposed(self, first_row: Int32) -> None:
        """As `fetch`, for one input. Neighbouring threads take the same column of the block's
        rows."""
        job, grid = self.job, self.job.grid
        column, team = divide(block.thread(), grid.threads >> grid.lane_bits)
        buffers = shared_base() + HEADER_BYTES
        source = job.tensors.inputs[0] + locate(job.levels, first_row + team)[0]
        columns = Walk(column, select(first_row + team < grid.rows, grid.length, 0), self.lanes)
        target = buffers + team * grid.buffer_bytes
        copies.fetch_strided(source, job.chunk.first, target, columns, self.recipe.itemsize)
        self.smem_rows = [buffers + (block.thread() >> grid.lane_bits) * grid.buffer_bytes]

    def _fetch_input(self, k: int, source: Int64, buffer: Int32) -> Int32:
        """Where the copy group's run of input `k` will lie. No result depends on how it gets
        there."""
        job, itemsize = self.job, self.recipe.itemsize
        run = source, self.run_bytes, buffer, *self.copy_group
        rows = job.chunk._replace(first=(job.levels[0].first, job.levels[0].second)[k])
        limit = job.tensors.inputs[k] + (job.grid.first_bytes, job.grid.second_bytes)[k]

        def in_vectors(_: Int32) -> Int32:
            if self.recipe.loads_vectors(self.width):
                return copies.fetch_aligned(*run)
            return copies.fetch(*run, limit, itemsize)

        is_gathered = job.grid.gathered & 1 << k != 0
        smem = when(~is_gathered, in_vectors, buffer)
        return when(is_gathered, lambda _: copies.gather(*run, rows, itemsize, self.width), smem)

    def prefetch_second(self) -> None:
        """Prefetch a streamed second input into L2, while the cluster's blocks wait for one
        another."""

        def ask(offsets: list[Int32], nothing: Any) -> Any:
            prefetch_global(self.second + wide(offsets[0]))
            return nothing

        sweep(Walk(LINE_BYTES * self.lane, self.run_bytes, LINE_BYTES * self.lanes, 1), ask, ())

    def arrive(self) -> None:
        await_copies()
        if self.spec.transposes:
            block.sync()
        else:
            _sync(self.lanes)

    def walk(self) -> Walk:
        return Walk(self.lane, self.positions(self.count), self.lanes, 4 if self.width == 1 else 2)

    def positions(self, elements: Int32) -> Int32:
        return elements >> self.width.bit_length() - 1

    def read(self, fields: int, position: Int32) -> list[Element]:
        """The elements at `position`, with only their first `fields` fields read."""
        recipe, nbytes = self.recipe, self.width * self.recipe.itemsize
        columns: list[Sequence[Any]] = [[None] * self.width] * len(Element._fields)
        for k, smem in enumerate(self.smem_rows[:fields]):
            columns[k] = unpack(
                load_shared(smem + position * nbytes, nbytes), recipe.source, self.width
            )
        if self.spec.streams and fields > 1:
            words = load_input(self.second + wide(position * nbytes), nbytes)
            columns[1] = unpack(words, recipe.source, self.width)
        for which in range(min(recipe.parameters, fields - 2, 2 - recipe.backward)):
            columns[2 + which] = self._parameter(which, self.start + position * self.width)
        return [Element(*values) for values in zip(*columns, strict=True)]

    def channel_of(self, column: Int32) -> Int32:
        """The channel of a column, counted from the group's first."""
        return quotient(column, self.job.channel.magic, self.job.channel.shift)

    def _parameter(self, which: int, column: Int32) -> list[Float32]:
        tensors, dtype = self.job.tensors, self.recipe.source
        if self.recipe.kind != "group":
            return unpack(
                load_parameter(tensors, which, dtype, column, self.width), dtype, self.width
            )
        index = self.first_channel + self.channel_of(column)
        return unpack(load_parameter(tensors, which, dtype, index, 1), dtype, 1) * self.width

    # Where rows are not aligned, results replace the first input on chip, and leave in vectors.

    @property
    def writes_on_chip(self) -> bool:
        return self.width == 1 and self.recipe.result == self.recipe.source

    def write_only_if(self, wanted: Boolean) -> None:
        self.active &= wanted
        self.run_bytes = select(wanted, self.run_bytes, 0)

    def begin_writing(self) -> None:
        if self.writes_on_chip:
            _sync(self.lanes)  # other threads may have read this one's elements

    def write(self, position: Int32, results: list[Float32]) -> None:
        dtype = self.recipe.result
        offset = position * self.width * ITEMSIZE[dtype]
        if self.writes_on_chip:
            put(store_shared, self.smem_rows[0] + offset, results, dtype)
        else:
            put(store_global, self._target(self.row) + wide(offset), results, dtype, self.active)

    def end_writing(self) -> None:
        if self.writes_on_chip:
            _sync(self.lanes)
            target = self._target(self.row - self.rank)
            copies.flush(
                self.runs[0], self.run_bytes, target, *self.copy_group, self.recipe.itemsize
            )

    def _target(self, row: Int32) -> Int64:
        index = wide(row) * wide(self.job.grid.length) + wide(self.start)
        return self.job.tensors.result + index * ITEMSIZE[self.recipe.result]


@cute.jit
def _sync(lanes: Int32) -> None:
    if lanes > warp.SIZE:
        block.sync()
    else:
        warp.sync()
