"""The sizes of one call. Kernels take them at run time, so a new shape compiles nothing.

A plan packs them into a table of 64-bit integers; the compiled host code reads the table and
passes its entries to the GPU by value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.integers import greatest
from native_cutedsl.primitives.sizes import reciprocal

MAX_LEVELS = 4
"""Nested loops, kept and reduced each: enough for any 4-d view and any contiguous 8-d tensor."""

MAX_LENGTH = 2**31 - 2**25
"""Of the outputs, and of the loads for one of them. Counters are 32-bit and overshoot by a step."""


class Level(NamedTuple):
    """One loop. `magic` and `shift` divide by its size."""

    size: Any
    stride: Any
    """In the input, in bytes."""
    place: Any
    magic: Any
    shift: Any


class Grid(NamedTuple):
    count: Any
    """Elements per output."""
    length: Any
    """Loads per output."""
    outputs: Any
    blocks: Any
    threads: Any
    lane_bits: Any
    """Log2 of the threads of a block that share an output."""
    splits: Any
    """Blocks that share an output."""
    block_outputs: Any
    merge_bits: Any
    """`lane_bits` of the second launch, which joins the splits."""
    plane: Any
    """Bytes of scratch for each field of the accumulator."""
    flag: Any
    """1 or 0, for a trait of `traits.flagged`."""


WIDE = ("stride", "count", "plane")
"""The entries that stay 64-bit on the GPU."""


def level(axis: Axis, itemsize: int) -> Level:
    size = greatest(axis.size, 1)
    return Level(size, axis.stride * itemsize, axis.out_stride, *reciprocal(size))


def table(
    grid: Grid, kept: tuple[Axis, ...], reduced: tuple[Axis, ...], levels: int, itemsize: int
) -> list[int]:
    """The grid, `MAX_LEVELS` kept levels, and `levels` reduced ones."""
    axes = _padded(kept, MAX_LEVELS) + _padded(reduced, levels)
    return [*grid, *(entry for axis in axes for entry in level(axis, itemsize))]


def _padded(axes: tuple[Axis, ...], levels: int) -> tuple[Axis, ...]:
    return axes + (Axis(1, (0, 0)),) * (levels - len(axes))
