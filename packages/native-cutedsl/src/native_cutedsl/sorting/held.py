"""Rows that fit shared memory: a radix sort there, from the lowest byte up.

A team's shared memory has its counters, a word for each element, and two arrays of 16-bit indices,
which the passes take in turn. A narrow key carries its index in its own word instead. In a pass,
the words wait in registers, so they can be put back in place.
"""

from __future__ import annotations

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import load_shared, shared_base, store_shared
from native_cutedsl.ptx import divide, select, smaller
from native_cutedsl.sorting import coding, digits
from native_cutedsl.sorting.coding import PADDING, WORD_PASSES, KeyCode, Outputs
from native_cutedsl.sorting.spec import (
    BINS,
    SORT_HEADER_BYTES,
    HeldSpec,
    SortOptions,
    TeamGrid,
    Teams,
    is_packed,
    is_ranged,
)
from native_cutedsl.sorting.teams import (
    Member,
    copying_member,
    launch_teams,
    load_element,
    read_team_grid,
    visit_positions,
)


class Buffers(NamedTuple):
    words: Int32
    size: Int32
    """Elements, with the padding."""

    @staticmethod
    def at(start: Int32, teams: Teams) -> Buffers:
        return Buffers(start + 4 * BINS * (teams.lanes >> 5), teams.lanes * teams.items)


def _indices(buffers: Buffers, number: Int32) -> Int32:
    """The address of the indices, as they are before pass `number`."""
    return buffers.words + buffers.size * (4 + 2 * (number & 1))


class Held:
    def __init__(self, spec: HeldSpec) -> None:
        self.dtype, self.max_items, self.packed = spec.dtype, spec.max_items, is_packed(spec.dtype)

    @cute.jit
    def __call__(
        self, source: Int64, values: Int64, indices: Int64, table: Int64, stream: CUstream
    ) -> None:
        grid, options = read_team_grid(table, SortOptions)
        outputs = Outputs(values, indices, grid.rows.out_stride, options)
        launch_teams(self.held(source, grid, outputs), grid, stream)

    @cute.kernel
    def held(self, source: Int64, grid: TeamGrid, outputs: Outputs) -> None:
        teams, warps = grid.teams, grid.teams.lanes >> 5
        code = coding.plain_code(self.dtype, outputs.options)
        if cutlass.const_expr(is_ranged(self.dtype)):
            code = self.find_range(copying_member(source, grid), teams, code)
        team, own = divide(block.warp_index(), warps)
        counters = digits.Counters(
            shared_base() + SORT_HEADER_BYTES + team * teams.pitch, warps, own
        )

        for number in cutlass.range(code.passes, unroll=1):
            if number & WORD_PASSES - 1 == 0:
                self.stage(copying_member(source, grid), teams, code, number)
                block.sync()
            self.sort_by(counters, teams, number)
        self.write(copying_member(source, grid), teams, code, outputs)

    def find_range(self, member: Member, teams: Teams, plain: KeyCode) -> KeyCode:
        """One key code for all the block's rows, so that its teams take the same passes."""

        def widen(positions: list[Int32], exist: list[Boolean], bounds: Fields) -> Fields:
            loads = [
                load_element(member.row, self.dtype, *at)
                for at in zip(positions, exist, strict=True)
            ]
            for element, exists in zip(loads, exist, strict=True):
                bounds = coding.widen_range(
                    bounds, coding.coded(element, self.dtype, plain), exists
                )
            return bounds

        own = visit_positions(member, teams.lanes, member.row.length, widen, coding.RANGE.empty())
        bounds = coding.range_of_block(own, teams.count * teams.lanes >> 5)
        return coding.code_for(plain, *coding.keys_of_range(bounds))

    def stage(self, member: Member, teams: Teams, code: KeyCode, number: Int32) -> None:
        """Read the words for pass `number`, in the order that earlier passes have left."""
        buffers, row, dtype = Buffers.at(member.smem, teams), member.row, self.dtype

        def index_at(position: Int32, inside: Boolean) -> Int32:
            if dtype != "int64":
                return position
            return Int32(
                load_shared(
                    _indices(buffers, 0) + 2 * position, 2, inside & (number > 0), position
                )[0]
            )

        def copy(positions: list[Int32], inside: list[Boolean], nothing: Fields) -> Fields:
            indices = list(map(index_at, positions, inside))
            loads = [
                load_element(row, dtype, i, p < row.length)
                for i, p in zip(indices, positions, strict=True)
            ]
            for position, index, element, there in zip(
                positions, indices, loads, inside, strict=True
            ):
                word = coding.word_for(element, dtype, code, number)
                if self.packed:
                    word = word << 16 | Uint32(index)
                else:
                    store_shared(_indices(buffers, 0) + 2 * position, [index], there, 2)
                word = select(position < row.length, word, Uint32(PADDING))
                store_shared(buffers.words + 4 * position, [word], there)
            return nothing

        visit_positions(member, teams.lanes, buffers.size, copy, ())

    @cute.jit
    def sort_by(self, counters: digits.Counters, teams: Teams, number: Int32) -> None:
        buffers, items = Buffers.at(counters.start, teams), teams.items
        byte = (number & WORD_PASSES - 1) + 2 * self.packed
        first = counters.own * warp.SIZE * items + warp.lane()
        digits.clear(counters)
        words = [
            load_shared(buffers.words + 4 * first + 4 * warp.SIZE * k, 4, k < items)[0]
            for k in range(self.max_items)
        ]
        for k in cutlass.range_constexpr(self.max_items):
            digits.count(counters, coding.digit_of(words[k], byte), k < items)
        block.sync()
        digits.scan(counters)
        block.sync()

        before, after = _indices(buffers, number) + 2 * first, _indices(buffers, number + 1)
        for k in cutlass.range_constexpr(self.max_items):
            if k < items:
                self.move(counters, buffers, words[k], byte, before + 2 * warp.SIZE * k, after)
        block.sync()

    def move(
        self,
        counters: digits.Counters,
        buffers: Buffers,
        word: Uint32,
        byte: Int32,
        at: Int32,
        after: Int32,
    ) -> None:
        index = [] if self.packed else load_shared(at, 2)
        position = digits.rank(counters, coding.digit_of(word, byte, again=True))
        store_shared(buffers.words + 4 * position, [word])
        if index:
            store_shared(after + 2 * position, index, nbytes=2)

    def write(self, member: Member, teams: Teams, code: KeyCode, outputs: Outputs) -> None:
        buffers, row, dtype = Buffers.at(member.smem, teams), member.row, self.dtype

        def read(rank: Int32, kept: Boolean) -> tuple[list[Uint32], Int32]:
            (word,) = load_shared(buffers.words + 4 * rank, 4, kept)
            if self.packed:
                word, index = word >> 16, Int32(word & 0xFFFF)
            else:
                index = Int32(load_shared(_indices(buffers, code.passes) + 2 * rank, 2, kept)[0])
            return coding.decode(row, dtype, code, word, index, kept), index

        def copy(ranks: list[Int32], kept: list[Boolean], nothing: Fields) -> Fields:
            for rank, result, where in zip(ranks, list(map(read, ranks, kept)), kept, strict=True):
                coding.write_result(outputs, row, dtype, rank, *result, where)
            return nothing

        visit_positions(member, teams.lanes, smaller(row.length, outputs.options.keep), copy, ())
