"""Which row a thread moves elements of, between global and shared memory.

Neighbouring threads take whatever lies side by side: a row's elements, or the block's rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.loops import State, Walk, locate, split_by, sweep
from native_cutedsl.primitives.memory import Where, Words, load_input, shared_base, wide
from native_cutedsl.primitives.sizes import WIDE
from native_cutedsl.ptx import select
from native_cutedsl.sorting.spec import HEADER_BYTES, LAYOUT, Layout

_BATCH = 8


def read_layout(table: Int64, *more: Any) -> list[Any]:
    """In host code: the `Layout`, and the records that follow it."""
    records = read_records(table, [*LAYOUT, *more], WIDE)
    (rows, teams, dealer, *levels), rest = records[: len(LAYOUT)], records[len(LAYOUT) :]
    return [Layout(rows, teams, dealer, tuple(levels)), *rest]


def launch_teams(kernel: Any, layout: Layout, stream: CUstream) -> None:
    teams = layout.teams
    kernel.launch(
        grid=((layout.rows.count - 1) // teams.count + 1, 1, 1),
        block=(teams.count * teams.lanes, 1, 1),
        max_number_threads=(1024, 1, 1),
        min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
        preferred_smem_carveout=DEFAULT_CARVEOUT,
        smem=HEADER_BYTES + teams.count * teams.pitch,
        stream=stream,
    )


class Row(NamedTuple):
    start: Int64
    stride: Int64
    length: Int32
    """0 past the last row."""
    target: Int64
    """Of its first result, in elements."""


def row_at(source: Int64, rows: Any, levels: Any, number: Int32) -> Row:
    offset, target = locate(levels, number)
    return Row(source + offset, rows.first, select(number < rows.count, rows.length, 0), target)


def load_element(row: Row, dtype: str, index: Int32, where: Where) -> Words:
    return load_input(row.start + wide(index) * row.stride, ITEMSIZE[dtype], where)


class Seat(NamedTuple):
    row: Row
    lane: Int32
    room: Int32
    """The shared memory of the row's team."""


def seat_in(source: Int64, layout: Layout, team: Int32, lane: Int32) -> Seat:
    row = row_at(source, layout.rows, layout.levels, block.index() * layout.teams.count + team)
    return Seat(row, lane, shared_base() + HEADER_BYTES + team * layout.teams.pitch)


def mover(source: Int64, layout: Layout) -> Seat:
    slow, fast = split_by(layout.dealer, block.thread())
    across = layout.teams.across != 0
    return seat_in(source, layout, select(across, fast, slow), select(across, slow, fast))


def visit_places(
    seat: Seat,
    lanes: Int32,
    stop: Int32,
    visit: Callable[[list[Int32], list[Boolean], State], State],
    state: State,
) -> State:
    """This thread's places below `stop`, some at a time, and whether each is below it."""

    def batch(first: list[Int32], state: State) -> State:
        places = [first[0] + k * lanes for k in range(_BATCH)]
        return visit(places, [place < stop for place in places], state)

    return sweep(Walk(seat.lane, stop, _BATCH * lanes), batch, state)
