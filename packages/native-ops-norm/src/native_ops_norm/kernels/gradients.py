"""A layer or RMS norm's backward op.

Blocks stay for the whole call, and their teams take the rows in turn. A thread keeps the same
columns, and adds up their gradients in registers. A block then adds its teams' sums, and `totals`
the blocks', both in a fixed order. A team that sees whole rows writes the input's gradient on the
way, so each tensor is read once. That gradient depends on the row and the team's size alone.

Few threads fit an SM, so each keeps later rows on their way: two in shared memory of its own, or
where rows are not aligned, one in registers.
"""

from __future__ import annotations

import operator
from itertools import chain
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Words,
    await_batches,
    end_batch,
    load_input,
    load_shared,
    shared_base,
    start_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, WIDE
from native_cutedsl.ptx import divide, larger, select
from native_ops_norm.kernels.fold import Held, Team
from native_ops_norm.kernels.formulas import Element, formula_of
from native_ops_norm.kernels.operands import Tensors, load_parameter, load_statistics
from native_ops_norm.spec import GRADIENT_THREADS, JOIN_BYTES, GradientGrid, GradientsSpec


class Seat(NamedTuple):
    """What stays the same for a thread, with an entry in each list for each of its slots."""

    tensors: Tensors
    grid: GradientGrid
    team: Int32
    columns: list[Int32]
    inside: list[Boolean]


Loads = tuple[list[Words], list[Float32]]
"""Of one row: each input's slots, and the mean and rstd. What does not exist is zeros."""


class Gradients:
    def __init__(self, spec: GradientsSpec) -> None:
        self.spec, self.recipe, self.width = spec, spec.recipe, spec.width
        self.stage_bytes = spec.recipe.inputs * spec.slots * VECTOR_BYTES  # for each thread
        self.sums = spec.recipe.parameters * spec.slots * spec.width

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
        (grid,) = read_records(table, [GradientGrid], WIDE)
        tensors = Tensors((first, second), (weight,), mean, rstd, result, partials)
        each = max(2 * self.stage_bytes if self.width > 1 else 0, 4 * self.sums)
        self.gradients(tensors, (weight_total, bias_total), grid).launch(
            grid=(grid.across, grid.down, 1),
            block=(grid.threads, 1, 1),
            max_number_threads=(GRADIENT_THREADS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=2 * JOIN_BYTES + each * grid.threads,
            stream=stream,
        )

    @cute.kernel
    def gradients(self, tensors: Tensors, totals: tuple[Int64, Int64], grid: GradientGrid) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=tensors.partials != 0)
        team, lane = divide(block.thread(), grid.lanes)
        teams = divide(grid.threads, grid.lanes)[0]
        seat, step = self.seat(tensors, grid, team, lane), grid.down * teams

        sums = [Float32(0)] * self.sums
        first, parity = Int32(cute.arch.block_idx()[1]) * teams, Int32(0)
        ahead = self.load_ahead(seat, first + team)
        if cutlass.const_expr(self.width > 1):
            self.refill(seat, first, team, Int32(0))
            self.refill(seat, first + step, team, Int32(1))
        while first < grid.rows:  # the block's teams leave together
            row, loads = first + team, ahead
            ahead = self.load_ahead(seat, row + step)
            if cutlass.const_expr(self.width > 1):
                loads = self.drain(seat, parity), loads[1]
                self.refill(seat, first + 2 * step, team, parity)
            sums = self.take_row(seat, row, loads, sums, shared_base() + parity * JOIN_BYTES)
            first, parity = first + step, parity ^ 1

        if tensors.partials | totals[0] | totals[1] != 0:
            self.write_sums(seat, totals, self.join_warp(sums, grid.lanes))

    def seat(self, tensors: Tensors, grid: GradientGrid, team: Int32, lane: Int32) -> Seat:
        first = block.index() * self.spec.slots * grid.lanes + lane
        columns = [(first + k * grid.lanes) * self.width for k in range(self.spec.slots)]
        return Seat(tensors, grid, team, columns, [column < grid.length for column in columns])

    def sources(self, seat: Seat, row: Int32) -> list[tuple[Int64, Boolean]]:
        """Each input's slots, and whether they exist."""
        live, strides = row < seat.grid.rows, (seat.grid.first, seat.grid.second)
        return [
            (base + wide(row) * stride + wide(column) * self.recipe.itemsize, live & inside)
            for base, stride in zip(seat.tensors.inputs, strides, strict=True)
            for column, inside in zip(seat.columns, seat.inside, strict=True)
        ]

    def load_ahead(self, seat: Seat, row: Int32) -> Loads:
        sources = self.sources(seat, row) if self.width == 1 else []
        words = [load_input(address, self.recipe.itemsize, exists) for address, exists in sources]
        return words, load_statistics(seat.tensors, self.recipe, row, row < seat.grid.rows)

    def stage(self, seat: Seat, number: Int32) -> list[Int32]:
        threads = seat.grid.threads
        start = shared_base() + 2 * JOIN_BYTES + number * self.stage_bytes * threads
        offsets = range(0, self.stage_bytes, VECTOR_BYTES)
        return [start + block.thread() * VECTOR_BYTES + offset * threads for offset in offsets]

    @cute.jit
    def refill(self, seat: Seat, first: Int32, team: Int32, number: Int32) -> None:
        if first < seat.grid.rows:  # as a branch, it also keeps the assembler from delaying this
            pairs = zip(self.stage(seat, number), self.sources(seat, first + team), strict=True)
            for target, (source, exists) in pairs:
                start_copy(target, source, select(exists, Int32(VECTOR_BYTES), 0))
        end_batch()

    def drain(self, seat: Seat, number: Int32) -> list[Words]:
        await_batches(but=1)
        return [load_shared(address, VECTOR_BYTES) for address in self.stage(seat, number)]

    def take_row(
        self, seat: Seat, row: Int32, loads: Loads, sums: list[Float32], scratch: Int32
    ) -> list[Float32]:
        """Consecutive rows get different `scratch`, so that one barrier a row is enough."""
        recipe, grid, (both, (mean, rstd)) = self.recipe, seat.grid, loads
        gradients, inputs = both[: self.spec.slots], both[self.spec.slots :]
        exact, length = recipe.result == "float32", Float32(grid.length)
        weights = [  # which the assembler keeps in registers
            load_parameter(seat.tensors, 0, recipe.source, column, self.width, inside)
            for column, inside in zip(seat.columns, seat.inside, strict=True)
        ]
        slots = [
            list(map(Element, *(unpack(words, recipe.source, self.width) for words in slot)))
            for slot in zip(gradients, inputs, weights, strict=True)
        ]
        # Outside the row the input is 0, and its distance from a huge mean could overflow.
        formulas = [
            formula_of(recipe)(exact, length, None, select(inside, mean, 0), rstd)
            for inside in seat.inside
        ]
        pairs = list(zip(formulas, slots, strict=True))
        terms = [formula.for_parameters(element) for formula, slot in pairs for element in slot]
        sums = list(map(operator.add, sums, chain(*zip(*terms, strict=True))))
        if self.spec.whole:
            own = Held(
                [formula.summarise(Held(slot), length) for formula, slot in pairs],
                Team(grid.lanes, scratch, seat.team),
            )
            constants = formulas[0].conclude(formulas[0].merge(own))
            start = seat.tensors.result + wide(row) * wide(grid.length) * recipe.itemsize
            for (formula, slot), column, inside in zip(
                pairs, seat.columns, seat.inside, strict=True
            ):
                results = [formula.result(element, constants) for element in slot]
                address = start + wide(column) * recipe.itemsize
                put(store_global, address, results, recipe.result, inside & (row < grid.rows))
        return sums

    @cute.jit
    def join_warp(self, sums: list[Float32], lanes: Int32) -> list[Float32]:
        """Over the teams that share a warp."""
        for offset in warp.butterfly_offsets(warp.SIZE):
            if offset >= lanes:
                sums = [total + warp.exchange(total, offset) for total in sums]
        return sums

    def write_sums(self, seat: Seat, totals: tuple[Int64, Int64], sums: list[Float32]) -> None:
        """The block's: as partial sums, or if it has taken every row, as the gradients themselves.

        They meet in shared memory, as [holder][plane][column]. A holder is a team, or a warp of
        small teams.
        """
        grid, planes, itemsize = seat.grid, self.recipe.parameters, self.recipe.itemsize
        span, holder_size = self.spec.slots * self.width * grid.lanes, larger(grid.lanes, warp.SIZE)
        first, start = block.index() * span, shared_base() + 2 * JOIN_BYTES
        holder, lane = divide(block.thread(), holder_size)
        block.sync()  # after which no team needs its stages
        values = iter(sums)
        for plane in range(planes):
            for column in seat.columns:
                address = start + 4 * ((holder * planes + plane) * span + column - first)
                own = [next(values) for _ in range(self.width)]
                put(store_shared, address, own, "float32", lane < grid.lanes)
        block.sync()
        holders = Walk(Int32(0), divide(grid.threads, holder_size)[0], Int32(1), 4)

        def add_up(places: list[Int32], nothing: Fields) -> Fields:
            """Four neighbouring columns."""

            def absorb(numbers: list[Int32], so_far: Fields) -> Fields:
                for number in numbers:
                    words = load_shared(start + 4 * (number * planes * span + places[0]), 16)
                    so_far = tuple(map(operator.add, so_far, unpack(words, "float32", 4)))
                return so_far

            own, run = sweep(holders, absorb, (Float32(0),) * 4), min(self.width, 4)
            plane = select(places[0] < span, Int32(0), 1)
            partials, total = seat.tensors.partials, select(plane == 0, *totals)
            row = wide(Int32(cute.arch.block_idx()[1]) * planes + plane) * wide(grid.length)
            for k in range(0, 4, run):
                column, values = first + places[0] - plane * span + k, own[k : k + run]
                inside = column < grid.length
                address = partials + 4 * (row + wide(column))
                put(store_global, address, values, "float32", inside & (partials != 0))
                address = total + wide(column) * itemsize
                put(store_global, address, values, self.recipe.source, inside & (total != 0))
            return nothing

        sweep(Walk(4 * block.thread(), planes * span, 4 * grid.threads), add_up, ())
