"""The sizes of one call. Kernels take them at run time, so a new shape compiles nothing.

A plan lists these records' fields; the compiled host code reads the list, and passes the records
to the GPU by value. A field that ends in `_bits` is the base-2 logarithm of a count.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from native_cutedsl.primitives.sizes import MOST_CLUSTER

MOST = 2**31 - 2**25
"""Rows, columns, or elements in one of them. Counters are 32-bit and overshoot by a step."""

MOST_BLOCK_THREADS = 1024
GRADIENT_THREADS = 512
TOTAL_THREADS = 512

SUMMARY_BYTES = 16
"""Scratch for the summary of one piece of a row."""

JOIN_BYTES = 256
"""Shared memory in which a block joins two sums."""

# Shared memory ahead of the rows: a cluster's summaries, two joins, and a mailbox. The rows then
# start on a whole line.
JOINS = MOST_CLUSTER * SUMMARY_BYTES
MAILBOX = JOINS + 2 * JOIN_BYTES
HEADER_BYTES = MAILBOX + 128

MOST_GATHERED = 512
"""Each block of a split row reads every piece's summary. More are first merged by a launch."""


def column_threads(width: int) -> int:
    """Single elements need more threads side by side to fill a sector, and few registers."""
    return 512 if width == 1 else 256


class RowGrid(NamedTuple):
    rows: Any
    length: Any
    blocks: Any
    threads: Any
    lane_bits: Any
    """A *team* of so many threads shares a row. It is part of a warp, or the whole block."""
    crew_bits: Any
    """A *crew* copies a run of memory. It is a team, or a warp whose teams' rows adjoin."""
    pieces: Any
    """Blocks that share a row."""
    piece: Any
    """Elements in each but the last."""
    room: Any
    """Bytes of shared memory for one input of one crew."""
    gathered: Any
    """A bit for each input that is fetched element by element: one that is not aligned for the
    kernel's width, repeats its rows, or has gaps between a crew's rows."""
    first: Any
    """Bytes from the start of the first input to its end."""
    second: Any


class ChannelGrid(NamedTuple):
    """A group norm's row is a group of channels."""

    groups: Any = 1
    per_group: Any = 1
    lane_bits: Any = 0
    """For the weight gradients, so many threads sum a channel together..."""
    way_bits: Any = 0
    """...and so many such sets of threads share it, each with a partial sum of its own."""
    spans: Any = 1
    """The most pieces that one channel can lie in."""


class ColumnGrid(NamedTuple):
    columns: Any
    """Counted in loads, over all the other dims."""
    lane_bits: Any
    """Threads of a block that lie side by side. The others take further rows."""
    block_columns: Any
    blocks: Any
    splits: Any
    tiles: Any
    """That each block walks down."""


class GradientGrid(NamedTuple):
    rows: Any
    length: Any
    first: Any
    """Bytes from one row of the gradient to the next."""
    second: Any
    threads: Any
    lanes: Any
    """A team of so many threads shares a row."""
    across: Any
    """Blocks that share a row."""
    down: Any


class TotalGrid(NamedTuple):
    """The partial sums lie as [part][plane][column]."""

    parts: Any
    columns: Any
    lane_bits: Any
