"""The sizes that plans and primitives agree on. This module does not import the DSL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.integers import least

VECTOR_BYTES = 16
KEY_BYTES = 8  # a rank key

MAX_CLUSTER = 8
"""The most blocks in a cluster. A whole H100 takes 16, but a part of one, such as a green context,
may refuse them."""

# Shared memory that block-wide scans and reductions use, ahead of the histogram.
HEADER_BYTES = 1024

# Keys that a thread merges serially. An odd count keeps neighbouring threads on different banks.
MERGE_SLICE = 7
RUN_THREADS = 512
RUN_KEYS = RUN_THREADS * MERGE_SLICE


def vector_width(itemsize: int, strided: bool) -> int:
    """The elements that a thread loads together."""
    return 4 if strided else VECTOR_BYTES // itemsize


def reciprocal(divisor: int) -> tuple[int, int]:
    """The `magic` and `shift` with which `ptx.quotient` divides by a positive `divisor`."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


LEVELS = 3
"""Nested loops over a tensor's rows: enough for any view of four dims."""

WIDE = "first", "second", "stride", "out_stride"
"""The fields of a record that stay 64-bit on the GPU."""


class Level(NamedTuple):
    """One loop. `magic` and `shift` divide by its size."""

    size: Any
    magic: Any
    shift: Any
    first: Any = 0
    """The loop's stride in one tensor. `second` is its stride in another."""
    second: Any = 0

    @staticmethod
    def of(size: int, *strides: int) -> Level:
        return Level(size, *reciprocal(size), *strides)


def levels_of(axes: Sequence[Axis], *units: int) -> list[Level]:
    """The axes as `LEVELS` levels, with each tensor's strides multiplied by its unit."""
    return [
        Level.of(axis.size, *(s * unit for s, unit in zip(axis.strides, units, strict=False)))
        for axis in (*axes, *[Axis(1, ())] * (LEVELS - len(axes)))
    ]


def table(*records: Iterable[int]) -> list[int]:
    """What a plan gives a launch, for `launch.read_records`."""
    return [entry for record in records for entry in record]


FLAGGED_BYTES = 8
"""A word that `memory.publish_flagged` writes."""


def chain_nodes(tiles: int, team: int) -> int:
    """The totals that a `scan.Chain` publishes: its tiles', and those of groups of them."""
    return tiles + tiles // (least(team, 32) - 1)


def histogram_end(threads: int) -> int:
    """Shared memory up to the end of a block's histogram, which has four bins a thread."""
    return HEADER_BYTES + 16 * threads
