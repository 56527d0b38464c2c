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
from native_cutedsl.sorting.coding import PADDING, WORD_PASSES, Code, Outputs
from native_cutedsl.sorting.spec import (
    BINS,
    HEADER_BYTES,
    HeldSpec,
    Layout,
    Order,
    Teams,
    is_packed,
    is_ranged,
)
from native_cutedsl.sorting.teams import (
    Seat,
    launch_teams,
    load_element,
    mover,
    read_layout,
    visit_places,
)


class Room(NamedTuple):
    words: Int32
    size: Int32
    """Elements, with the padding."""

    @staticmethod
    def at(start: Int32, teams: Teams) -> Room:
        return Room(start + 4 * BINS * (teams.lanes >> 5), teams.lanes * teams.items)


def _indices(room: Room, number: Int32) -> Int32:
    """As they are before pass `number`."""
    return room.words + room.size * (4 + 2 * (number & 1))


class Held:
    def __init__(self, spec: HeldSpec) -> None:
        self.dtype, self.most, self.packed = spec.dtype, spec.most, is_packed(spec.dtype)

    @cute.jit
    def __call__(
        self, source: Int64, values: Int64, indices: Int64, table: Int64, stream: CUstream
    ) -> None:
        layout, order = read_layout(table, Order)
        outputs = Outputs(values, indices, layout.rows.second, order)
        launch_teams(self.held(source, layout, outputs), layout, stream)

    @cute.kernel
    def held(self, source: Int64, layout: Layout, outputs: Outputs) -> None:
        teams, warps = layout.teams, layout.teams.lanes >> 5
        code = coding.plain_code(self.dtype, outputs.order)
        if cutlass.const_expr(is_ranged(self.dtype)):
            code = self.survey(mover(source, layout), teams, code)
        team, own = divide(block.warp_index(), warps)
        counters = digits.Counters(shared_base() + HEADER_BYTES + team * teams.pitch, warps, own)

        for number in cutlass.range(code.passes, unroll=1):
            if number & WORD_PASSES - 1 == 0:
                self.stage(mover(source, layout), teams, code, number)
                block.sync()
            self.sort_by(counters, teams, number)
        self.write(mover(source, layout), teams, code, outputs)

    def survey(self, seat: Seat, teams: Teams, plain: Code) -> Code:
        """One code for all the block's rows, so that its teams take the same passes."""

        def widen(places: list[Int32], exist: list[Boolean], bounds: Fields) -> Fields:
            loads = [
                load_element(seat.row, self.dtype, *at) for at in zip(places, exist, strict=True)
            ]
            for element, exists in zip(loads, exist, strict=True):
                bounds = coding.widen_range(
                    bounds, coding.coded(element, self.dtype, plain), exists
                )
            return bounds

        own = visit_places(seat, teams.lanes, seat.row.length, widen, coding.RANGE.empty())
        return coding.code_for(plain, coding.range_of_block(own, teams.count * teams.lanes >> 5))

    def stage(self, seat: Seat, teams: Teams, code: Code, number: Int32) -> None:
        """Read the words for pass `number`, in the order that earlier passes have left."""
        room, row, dtype = Room.at(seat.room, teams), seat.row, self.dtype

        def index_at(place: Int32, inside: Boolean) -> Int32:
            if dtype != "int64":
                return place
            return Int32(
                load_shared(_indices(room, 0) + 2 * place, 2, inside & (number > 0), place)[0]
            )

        def copy(places: list[Int32], inside: list[Boolean], nothing: Fields) -> Fields:
            indices = list(map(index_at, places, inside))
            loads = [
                load_element(row, dtype, i, p < row.length)
                for i, p in zip(indices, places, strict=True)
            ]
            for place, index, element, there in zip(places, indices, loads, inside, strict=True):
                word = coding.word_for(element, dtype, code, number)
                if self.packed:
                    word = word << 16 | Uint32(index)
                else:
                    store_shared(_indices(room, 0) + 2 * place, [index], there, 2)
                word = select(place < row.length, word, Uint32(PADDING))
                store_shared(room.words + 4 * place, [word], there)
            return nothing

        visit_places(seat, teams.lanes, room.size, copy, ())

    @cute.jit
    def sort_by(self, counters: digits.Counters, teams: Teams, number: Int32) -> None:
        room, items = Room.at(counters.start, teams), teams.items
        byte = (number & WORD_PASSES - 1) + 2 * self.packed
        first = counters.own * warp.SIZE * items + warp.lane()
        digits.clear(counters)
        words = [
            load_shared(room.words + 4 * first + 4 * warp.SIZE * k, 4, k < items)[0]
            for k in range(self.most)
        ]
        for k in cutlass.range_constexpr(self.most):
            digits.count(counters, coding.digit_of(words[k], byte), k < items)
        block.sync()
        digits.scan(counters)
        block.sync()

        before, after = _indices(room, number) + 2 * first, _indices(room, number + 1)
        for k in cutlass.range_constexpr(self.most):
            if k < items:
                self.move(counters, room, words[k], byte, before + 2 * warp.SIZE * k, after)
        block.sync()

    def move(
        self,
        counters: digits.Counters,
        room: Room,
        word: Uint32,
        byte: Int32,
        at: Int32,
        after: Int32,
    ) -> None:
        index = [] if self.packed else load_shared(at, 2)
        place = digits.place(counters, coding.digit_of(word, byte, again=True))
        store_shared(room.words + 4 * place, [word])
        if index:
            store_shared(after + 2 * place, index, nbytes=2)

    def write(self, seat: Seat, teams: Teams, code: Code, outputs: Outputs) -> None:
        room, row, dtype = Room.at(seat.room, teams), seat.row, self.dtype

        def read(rank: Int32, kept: Boolean) -> tuple[list[Uint32], Int32]:
            (word,) = load_shared(room.words + 4 * rank, 4, kept)
            if self.packed:
                word, index = word >> 16, Int32(word & 0xFFFF)
            else:
                index = Int32(load_shared(_indices(room, code.passes) + 2 * rank, 2, kept)[0])
            return coding.decode(row, dtype, code, word, index, kept), index

        def copy(ranks: list[Int32], kept: list[Boolean], nothing: Fields) -> Fields:
            for rank, result, where in zip(ranks, list(map(read, ranks, kept)), kept, strict=True):
                coding.write_result(outputs, row, dtype, rank, *result, where)
            return nothing

        visit_places(seat, teams.lanes, smaller(row.length, outputs.order.keep), copy, ())
