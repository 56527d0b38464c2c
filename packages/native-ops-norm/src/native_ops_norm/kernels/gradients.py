"""A layer or RMS norm's backward op.

Blocks are persistent, and their teams stride over the rows. A thread keeps the same columns, and
adds up their gradients in registers. A block then adds its teams' sums, and `totals` the blocks',
both in a fixed order. A team that sees whole rows writes the input's gradient on the way, so each
tensor is read once. That gradient depends on the row and the team's size alone.

Few threads fit an SM, so each prefetches later rows: two into shared memory of its own, or where
rows are not aligned, one into registers.
"""

from __future__ import annotations

import operator
from itertools import chain, product
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import (
    Words,
    await_batches,
    end_batch,
    load_input,
    load_shared,
    shared_base,
    start_copy,
    start_word_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, WIDE, Level
from native_cutedsl.ptx import divide, larger, select
from native_ops_norm.kernels.fold import InRegisters, Team
from native_ops_norm.kernels.formulas import Element, formula_of
from native_ops_norm.kernels.operands import Tensors, load_parameter, load_statistics
from native_ops_norm.spec import JOIN_BYTES, GradientGrid, GradientsSpec


class ThreadState(NamedTuple):
    """What stays the same for a thread. The lists have an entry for each of its `unroll` loads."""

    tensors: Tensors
    grid: GradientGrid
    team: Int32
    columns: list[Int32]
    inside: list[Boolean]
    side_by_side: Level
    """See `GradientGrid`."""


Loads = tuple[list[Words], list[Float32]]
"""One row's loads of each input, and its mean and rstd. What does not exist is zeros."""


class Gradients:
    def __init__(self, spec: GradientsSpec) -> None:
        self.spec, self.recipe, self.width = spec, spec.recipe, spec.width
        self.stage_bytes = spec.recipe.inputs * spec.unroll * VECTOR_BYTES  # for each thread
        self.sums = 0 if spec.frozen else spec.recipe.parameters * spec.unroll * spec.width

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        weight: Int64,
        mean: Int64,
        rstd: Int64,
        result: Int64,
        partials: Int64,
        weight_total: Int64,
        bias_total: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        grid, side_by_side = read_records(table, [GradientGrid, Level], WIDE)
        tensors = Tensors((first, second), (weight,), mean, rstd, result, partials)
        each = max(2 * self.stage_bytes if self.width > 1 else 0, 4 * self.sums)
        self.gradients(tensors, (weight_total, bias_total), grid, side_by_side).launch(
            grid=(grid.across, grid.down, 1),
            block=(grid.threads, 1, 1),
            max_number_threads=(self.spec.threads, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=2 * JOIN_BYTES + each * grid.threads,
            stream=stream,
        )

    @cute.kernel
    def gradients(
        self, tensors: Tensors, totals: tuple[Int64, Int64], grid: GradientGrid, side_by_side: Level
    ) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=tensors.partials != 0)
        team, lane = divide(block.thread(), grid.lanes)
        teams = divide(grid.threads, grid.lanes)[0]
        state = ThreadState(tensors, grid, team, *self.own_columns(grid, lane), side_by_side)
        step = grid.down * teams

        sums = [Float32(0)] * self.sums
        first, parity = Int32(cute.arch.block_idx()[1]) * teams, Int32(0)
        ahead = self.load_ahead(state, first + team)
        if cutlass.const_expr(self.width > 1):
            self.refill(state, first, team, Int32(0))
            self.refill(state, first + step, team, Int32(1))
        while first < grid.rows:  # the block's teams leave together
            row, loads = first + team, ahead
            ahead = self.load_ahead(state, row + step)
            if cutlass.const_expr(self.width > 1):
                loads = self.drain(state, parity), loads[1]
                self.refill(state, first + 2 * step, team, parity)
            sums = self.take_row(state, row, loads, sums, shared_base() + parity * JOIN_BYTES)
            first, parity = first + step, parity ^ 1

        if cutlass.const_expr(not self.spec.frozen):
            if tensors.partials | totals[0] | totals[1] != 0:
                self.write_sums(state, totals, self.join_warp(sums, grid.lanes))

    def own_columns(self, grid: GradientGrid, lane: Int32) -> tuple[list[Int32], list[Boolean]]:
        first = block.index() * self.spec.unroll * grid.lanes + lane
        columns = [(first + k * grid.lanes) * self.width for k in range(self.spec.unroll)]
        return columns, [column < grid.length for column in columns]

    def sources(self, state: ThreadState, row: Int32) -> list[tuple[Int64, Boolean]]:
        """The address of each load of each input, and whether it is in bounds."""
        active, strides = row < state.grid.rows, (state.grid.first, state.grid.second)
        return [
            (base + wide(row) * stride + wide(column) * self.recipe.itemsize, active & inside)
            for base, stride in zip(state.tensors.inputs, strides, strict=True)
            for column, inside in zip(state.columns, state.inside, strict=True)
        ]

    def load_ahead(self, state: ThreadState, row: Int32) -> Loads:
        sources = self.sources(state, row) if self.width == 1 else []
        words = [load_input(address, self.recipe.itemsize, exists) for address, exists in sources]
        return words, load_statistics(state.tensors, self.recipe, row, row < state.grid.rows)

    def stage(self, state: ThreadState, number: Int32) -> list[Int32]:
        threads = state.grid.threads
        start = shared_base() + 2 * JOIN_BYTES + number * self.stage_bytes * threads
        offsets = range(0, self.stage_bytes, VECTOR_BYTES)
        return [start + block.thread() * VECTOR_BYTES + offset * threads for offset in offsets]

    @cute.jit
    def refill(self, state: ThreadState, first: Int32, team: Int32, number: Int32) -> None:
        if first < state.grid.rows:  # as a branch, it also keeps the assembler from delaying this
            self.start_copies(state, first, team, number)
        end_batch()

    def start_copies(self, state: ThreadState, first: Int32, team: Int32, number: Int32) -> None:
        pairs = list(zip(self.stage(state, number), self.sources(state, first + team), strict=True))
        for target, (source, exists) in pairs[: self.spec.unroll if self.spec.transposes else None]:
            start_copy(target, source, select(exists, Int32(VECTOR_BYTES), 0))
        if self.spec.transposes:
            self.start_transposing(
                state, first, pairs[self.spec.unroll][0] - block.thread() * VECTOR_BYTES
            )

    def start_transposing(self, state: ThreadState, first: Int32, stage: Int32) -> None:
        """Neighbouring threads copy one column of the block's rows, into their teams' stages."""
        grid, level = state.grid, state.side_by_side
        column, team = divide(block.thread(), divide(grid.threads, grid.lanes)[0])
        outer, inner = split_by(level, first + team)
        source = state.tensors.inputs[1] + wide(outer) * level.first + 4 * wide(inner)
        source += wide(column) * level.second
        length = select(first + team < grid.rows, grid.length, 0)
        for k, part in product(range(self.spec.unroll), range(self.width)):
            owner = _swizzled(team * grid.lanes + (column + part * grid.lanes >> 2), team)
            target = stage + (k * grid.threads + owner) * VECTOR_BYTES + 4 * (column & 3)
            nbytes = select(column + (k * self.width + part) * grid.lanes < length, Int32(4), 0)
            start_word_copy(target, source, nbytes=nbytes)
            source += wide(grid.lanes) * level.second

    def drain(self, state: ThreadState, number: Int32) -> list[Words]:
        await_batches(but=1)
        addresses = self.stage(state, number)
        if not self.spec.transposes:
            return [load_shared(address, VECTOR_BYTES) for address in addresses]
        block.sync()
        moved = (_swizzled(block.thread(), state.team) - block.thread()) * VECTOR_BYTES
        loads = [
            load_shared(address + moved * (k >= self.spec.unroll), VECTOR_BYTES)
            for k, address in enumerate(addresses)
        ]
        block.sync()  # before other threads refill the stage
        return loads

    def take_row(
        self, state: ThreadState, row: Int32, loads: Loads, sums: list[Float32], scratch: Int32
    ) -> list[Float32]:
        """Consecutive rows get different `scratch`, so that one barrier a row is enough."""
        recipe, grid, (both, (mean, rstd)) = self.recipe, state.grid, loads
        gradients, inputs = both[: self.spec.unroll], both[self.spec.unroll :]
        exact, length = recipe.result == "float32", Float32(grid.length)
        weights = [  # which the assembler keeps in registers
            load_parameter(state.tensors, 0, recipe.source, column, self.width, inside)
            for column, inside in zip(state.columns, state.inside, strict=True)
        ]
        vectors = [
            list(map(Element, *(unpack(words, recipe.source, self.width) for words in vector)))
            for vector in zip(gradients, inputs, weights, strict=True)
        ]
        # Outside the row the input is 0, and its distance from a huge mean could overflow.
        formulas = [
            formula_of(recipe)(exact, length, None, select(inside, mean, 0), rstd)
            for inside in state.inside
        ]
        pairs = list(zip(formulas, vectors, strict=True))
        terms = [formula.for_parameters(element) for formula, vector in pairs for element in vector]
        sums = list(map(operator.add, sums, chain(*zip(*terms, strict=True))))
        if self.spec.whole:
            own = InRegisters(
                [formula.summarise(InRegisters(vector), length) for formula, vector in pairs],
                Team(grid.lanes, scratch, state.team),
            )
            constants = formulas[0].finalise(formulas[0].combine(own))
            start = state.tensors.result + wide(row) * wide(grid.length) * recipe.itemsize
            for (formula, vector), column, inside in zip(
                pairs, state.columns, state.inside, strict=True
            ):
                results = [formula.result(element, constants) for element in vector]
                address = start + wide(column) * recipe.itemsize
                put(store_global, address, results, recipe.result, inside & (row < grid.rows))
        return sums

    @cute.jit
    def join_warp(self, sums: list[Float32], lanes: Int32) -> list[Float32]:
        """Add the sums of the teams that share a warp."""
        for offset in warp.butterfly_offsets(warp.SIZE):
            if offset >= lanes:
                sums = [total + warp.exchange(total, offset) for total in sums]
        return sums

    def write_sums(
        self, state: ThreadState, totals: tuple[Int64, Int64], sums: list[Float32]
    ) -> None:
        """Write the block's sums: as partial sums, or as the gradients if it has taken every row.

        They meet in shared memory, as [owner][plane][column]. An owner is a team, or a warp of
        small teams.
        """
        grid, planes, itemsize = state.grid, self.recipe.parameters, self.recipe.itemsize
        span, owner_size = self.spec.unroll * self.width * grid.lanes, larger(grid.lanes, warp.SIZE)
        first, start = block.index() * span, shared_base() + 2 * JOIN_BYTES
        owner, lane = divide(block.thread(), owner_size)
        block.sync()  # after which no team needs its stages
        values = iter(sums)
        for plane in range(planes):
            for column in state.columns:
                address = start + 4 * ((owner * planes + plane) * span + column - first)
                own = [next(values) for _ in range(self.width)]
                put(store_shared, address, own, "float32", lane < grid.lanes)
        block.sync()
        owners = Walk(Int32(0), divide(grid.threads, owner_size)[0], Int32(1), 4)

        def add_up(positions: list[Int32], nothing: Fields) -> Fields:
            """Add the owners' sums for four neighbouring columns, and write them."""

            def accumulate(numbers: list[Int32], so_far: Fields) -> Fields:
                for number in numbers:
                    words = load_shared(start + 4 * (number * planes * span + positions[0]), 16)
                    so_far = tuple(map(operator.add, so_far, unpack(words, "float32", 4)))
                return so_far

            own, run = sweep(owners, accumulate, (Float32(0),) * 4), min(self.width, 4)
            plane = select(positions[0] < span, Int32(0), 1)
            partials, total = state.tensors.partials, select(plane == 0, *totals)
            row = wide(Int32(cute.arch.block_idx()[1]) * planes + plane) * wide(grid.length)
            for k in range(0, 4, run):
                column, values = first + positions[0] - plane * span + k, own[k : k + run]
                inside = column < grid.length
                address = partials + 4 * (row + wide(column))
                put(store_global, address, values, "float32", inside & (partials != 0))
                address = total + wide(column) * itemsize
                put(store_global, address, values, self.recipe.source, inside & (total != 0))
            return nothing

        sweep(Walk(4 * block.thread(), planes * span, 4 * grid.threads), add_up, ())


def _swizzled(thread: Int32, team: Int32) -> Int32:
    """Where a thread's transposed vectors lie, so that a column's copies use different banks."""
    return thread ^ team & 7
