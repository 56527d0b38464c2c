"""Run-time control flow for code that is plain Python, and a row's offsets under nested loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from native_cutedsl.primitives.memory import wide
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import quotient

State = TypeVar("State")
"""CuTe numbers, in any nest of tuples and lists."""


class Walk(NamedTuple):
    """The positions from `start` to `stop`. A thread reads `unroll` of them before it uses one."""

    start: Int32
    stop: Int32
    step: Int32
    unroll: int = 1


@cute.jit
def sweep(walk: Walk, visit: Callable[[list[Int32], State], State], state: State) -> State:
    position = walk.start
    if cutlass.const_expr(walk.unroll > 1):
        while position < walk.stop - (walk.unroll - 1) * walk.step:
            state = visit([position + k * walk.step for k in range(walk.unroll)], state)
            position += walk.unroll * walk.step
    while position < walk.stop:
        state = visit([position], state)
        position += walk.step
    return state


@cute.jit
def when(condition: Boolean, change: Callable[[State], State], state: State) -> State:
    if condition:
        state = change(state)
    return state


@cute.jit
def locate(levels: Sequence[Level], row: Int32) -> list[Int64]:
    """The row's offsets by the levels' `first` strides, and by their `second`."""
    offsets = _offsets(levels[:1], row)
    if levels[1].size > 1:
        offsets = _offsets(levels, row)
    return offsets


def split_by(level: Level, index: Int32) -> tuple[Int32, Int32]:
    """The quotient and the remainder by the level's size."""
    outer = quotient(index, level.magic, level.shift)
    return outer, index - outer * level.size


def _offsets(levels: Sequence[Level], row: Int32) -> list[Int64]:
    first = second = Int64(0)
    for level in levels:
        row, inner = (row, row) if level is levels[-1] else split_by(level, row)
        first, second = first + wide(inner) * level.first, second + wide(inner) * level.second
    return [first, second]
