"""Launches that give each row a team of threads, and which row a thread reads or writes.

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
from native_cutedsl.sorting.spec import SORT_HEADER_BYTES, TEAM_RECORDS, TeamGrid

_UNROLL = 8


def read_team_grid(table: Int64, *more: Any) -> list[Any]:
    """In host code: the `TeamGrid`, and the records that follow it."""
    records = read_records(table, [*TEAM_RECORDS, *more], WIDE)
    (rows, teams, divisor, *levels) = records[: len(TEAM_RECORDS)]
    rest = records[len(TEAM_RECORDS) :]
    return [TeamGrid(rows, teams, divisor, tuple(levels)), *rest]


def launch_teams(kernel: Any, grid: TeamGrid, stream: CUstream) -> None:
    teams = grid.teams
    kernel.launch(
        grid=((grid.rows.count - 1) // teams.count + 1, 1, 1),
        block=(teams.count * teams.lanes, 1, 1),
        max_number_threads=(1024, 1, 1),
        min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
        preferred_smem_carveout=DEFAULT_CARVEOUT,
        smem=SORT_HEADER_BYTES + teams.count * teams.pitch,
        stream=stream,
    )


class Row(NamedTuple):
    start: Int64
    stride: Int64
    length: Int32
    """0 past the last row."""
    target: Int64
    """The offset of its first result, in elements."""


def row_at(source: Int64, rows: Any, levels: Any, number: Int32, first: Int32 | int = 0) -> Row:
    """For a launch that has `rows.count` of the call's rows, from the `first` on."""
    stop, number = first + rows.count, first + number
    offset, target = locate(levels, number)
    return Row(source + offset, rows.stride, select(number < stop, rows.length, 0), target)


def load_element(row: Row, dtype: str, index: Int32, where: Where) -> Words:
    return load_input(row.start + wide(index) * row.stride, ITEMSIZE[dtype], where)


class Member(NamedTuple):
    """A thread, as one lane of a row's team."""

    row: Row
    lane: Int32
    smem: Int32
    """The shared memory of the row's team."""


def member_of(source: Int64, grid: TeamGrid, team: Int32, lane: Int32) -> Member:
    row = row_at(source, grid.rows, grid.levels, block.index() * grid.teams.count + team)
    return Member(row, lane, shared_base() + SORT_HEADER_BYTES + team * grid.teams.pitch)


def copying_member(source: Int64, grid: TeamGrid) -> Member:
    """The row and lane that this thread takes in global memory, so that accesses coalesce."""
    slow, fast = split_by(grid.divisor, block.thread())
    across = grid.teams.across != 0
    return member_of(source, grid, select(across, fast, slow), select(across, slow, fast))


def visit_positions(
    member: Member,
    lanes: Int32,
    stop: Int32,
    visit: Callable[[list[Int32], list[Boolean], State], State],
    state: State,
) -> State:
    """This thread's positions below `stop`, some at a time, and whether each is below it."""

    def step(first: list[Int32], state: State) -> State:
        positions = [first[0] + k * lanes for k in range(_UNROLL)]
        return visit(positions, [position < stop for position in positions], state)

    return sweep(Walk(member.lane, stop, _UNROLL * lanes), step, state)
