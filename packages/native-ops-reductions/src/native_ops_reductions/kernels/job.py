"""The arguments of a launch as the GPU sees them, and the address arithmetic on them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, Uint32, cute

from native_cutedsl.primitives.memory import wide
from native_cutedsl.ptx import compute
from native_ops_reductions.geometry import MAX_LEVELS, WIDE, Grid, Level


class Job(NamedTuple):
    source: Any
    results: tuple[Any, ...]
    scratch: Any
    parameter: Any
    grid: Grid
    kept: tuple[Level, ...]
    reduced: tuple[Level, ...]


def read_table(table: Int64, levels: int) -> tuple[Grid, tuple[Level, ...], tuple[Level, ...]]:
    """On the host, the inverse of `geometry.table`."""
    size = len(Grid._fields) + (MAX_LEVELS + levels) * len(Level._fields)
    pointer = cute.make_ptr(Int64, table, AddressSpace.generic)
    entries, position = cute.make_tensor(pointer, cute.make_layout(size)), count()

    def read(record: Any) -> Any:
        types = [Int64 if name in WIDE else Int32 for name in record._fields]
        return record(*(number(entries[next(position)]) for number in types))

    grid, loops = read(Grid), [read(Level) for _ in range(MAX_LEVELS + levels)]
    return grid, tuple(loops[:MAX_LEVELS]), tuple(loops[MAX_LEVELS:])


def locate(levels: Sequence[Level], step: Any) -> tuple[Any, Any]:
    """The byte offset and the place of the `step`-th iteration of nested loops."""
    offset, place = Int64(0), Int32(0)
    for level in levels[:-1]:
        outer = Int32(
            (compute("mul.hi.u32", Uint32, step, level.magic) + Uint32(step)) >> Uint32(level.shift)
        )
        inner = step - outer * level.size
        offset, place = offset + wide(inner) * level.stride, place + inner * level.place
        step = outer
    return offset + wide(step) * levels[-1].stride, place + step * levels[-1].place


@cute.jit
def locate_output(job: Job, output: Any) -> tuple[Any, Any]:
    """The address of an output's first element, and the output's place in the result."""
    offset, place = locate(job.kept[:1], output)
    if job.kept[1].size > 1:
        offset, place = locate(job.kept, output)
    return job.source + offset, place
