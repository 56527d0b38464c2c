"""The arguments of a launch as the GPU sees them, and the address arithmetic on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import read_records
from native_cutedsl.primitives.memory import wide
from native_cutedsl.ptx import quotient
from native_ops_reductions.spec import MAX_LEVELS, WIDE, Grid, Level


class Job(NamedTuple):
    source: Any
    results: tuple[Any, ...]
    scratch: Any
    parameter: Any
    grid: Grid
    kept: tuple[Level, ...]
    reduced: tuple[Level, ...]


def read_table(table: Int64, levels: int) -> tuple[Grid, tuple[Level, ...], tuple[Level, ...]]:
    """On the host, the inverse of `spec.table_of`."""
    grid, *loops = read_records(table, [Grid, *[Level] * (MAX_LEVELS + levels)], WIDE)
    return grid, tuple(loops[:MAX_LEVELS]), tuple(loops[MAX_LEVELS:])


def locate(levels: Sequence[Level], step: Any) -> tuple[Any, Any]:
    """The input's byte offset and the output's offset, at iteration `step` of nested loops."""
    offset, out_offset = Int64(0), Int32(0)
    for level in levels[:-1]:
        outer = quotient(step, level.magic, level.shift)
        inner = step - outer * level.size
        offset, out_offset = (
            offset + wide(inner) * level.stride,
            out_offset + inner * level.out_stride,
        )
        step = outer
    return offset + wide(step) * levels[-1].stride, out_offset + step * levels[-1].out_stride


@cute.jit
def locate_output(job: Job, output: Any) -> tuple[Any, Any]:
    """The address of an output's first element, and the output's offset in the result."""
    offset, out_offset = locate(job.kept[:1], output)
    if job.kept[1].size > 1:
        offset, out_offset = locate(job.kept, output)
    return job.source + offset, out_offset
