"""What plans and kernels agree on: what is compiled in, and the records of a call's sizes."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.sizes import HEADER_BYTES, KEY_BYTES, LEVELS, Level

WARP = 32
BINS = 256
"""A digit is a byte."""

SORT_HEADER_BYTES = 1024
"""Shared memory ahead of the teams' own: for a scan's totals, and to join two 64-bit numbers."""

HISTOGRAM_THREADS = 512
HISTOGRAM_TILE = 8 * HISTOGRAM_THREADS

# The start of `onesweep`'s scratch, in bytes: the keys' range, and the counts of the tiles that
# have been handed out and of those that are finished, each on a line of its own. The rows'
# histograms follow, and then the tiles' statuses.
TICKETS, FINISHED, HISTOGRAMS = 128, 256, 384

SAMPLE_THREADS = 1024
BUCKET_THREADS = 512
"""Of the blocks that order a tile by bucket, and of those that sort a bucket."""

BINS_EACH = 8
"""Bins for each thread, in both histograms of a `RefiningSorter`."""


def sorter_bytes(threads: int, capacity: Any) -> Any:
    """The shared memory of a `RefiningSorter` that has room for `capacity` keys."""
    return HEADER_BYTES + 2 * 4 * BINS_EACH * threads + 2 * KEY_BYTES * capacity


def is_ranged(dtype: str) -> bool:
    """Whether the least key is subtracted from all, which leaves small integers few digits."""
    return dtype in ("int32", "int64")


def is_packed(dtype: str) -> bool:
    """Whether a key and a 16-bit index fit one word."""
    return ITEMSIZE[dtype] <= 2


def tile_bytes(dtype: str, warps: Any, items: Any) -> Any:
    """The shared memory of a `onesweep` block."""
    each = 12 if dtype == "int64" else 8
    return SORT_HEADER_BYTES + 4 * BINS + warps * (4 * BINS + WARP * items * each)


class Rows(NamedTuple):
    count: Any
    length: Any
    stride: Any
    """Bytes between a row's elements in the input. The levels' are in the same units."""
    out_stride: Any
    """Elements between them in the outputs."""


class Teams(NamedTuple):
    """A block has a team of threads for each of its rows."""

    count: Any
    lanes: Any
    items: Any
    """Elements for each thread."""
    pitch: Any
    """Bytes of shared memory for each team."""
    across: Any
    """1 if neighbouring rows lie closer than a row's elements do."""


class SortOptions(NamedTuple):
    descending: Any
    keep: Any
    """Only this many results of each row are written."""


class OnesweepGrid(NamedTuple):
    """How `onesweep` cuts each row into `count` tiles, and into `splits` chunks for its
    histograms."""

    warps: Any
    items: Any
    count: Any
    chunk: Any
    """Elements that one block counts for the histograms."""
    splits: Any
    clearing_blocks: Any
    blocks: Any
    """Blocks of the last launch, which take tile after tile."""


class BucketsGrid(NamedTuple):
    """How `buckets` cuts each row."""

    sample_bits: Any
    bucket_bits: Any
    tiles: Any
    capacity: Any
    """The keys that a block sorts at once."""


class BatchOffsets(NamedTuple):
    """Where one launch of `onesweep` or `buckets` starts, counted in rows."""

    rows: Any = 0
    """The first row, among all the call's."""
    first_buffer: Any = 0
    second_buffer: Any = 0
    other_words: Any = 0


class TeamGrid(NamedTuple):
    """The sizes of a launch that gives each row a team."""

    rows: Rows
    teams: Teams
    divisor: Level
    """Divides a thread's number into its team and its lane, for moving elements."""
    levels: tuple[Level, ...]


TEAM_RECORDS = [Rows, Teams, *[Level] * (1 + LEVELS)]


@dataclass(frozen=True)
class CountedSpec:
    dtype: str

    def build(self) -> Any:
        return resolve_name("native_cutedsl.sorting.counted:Counted")(self)


@dataclass(frozen=True)
class HeldSpec:
    dtype: str
    max_items: int
    """Items that a thread has registers for."""

    def build(self) -> Any:
        return resolve_name("native_cutedsl.sorting.held:Held")(self)


@dataclass(frozen=True)
class OnesweepSpec:
    dtype: str
    max_items: int
    overlap: bool

    def build(self) -> Any:
        return resolve_name("native_cutedsl.sorting.onesweep:Onesweep")(self)


@dataclass(frozen=True)
class BucketsSpec:
    items: int
    """Elements of a tile, for each of its threads."""
    overlap: bool

    @property
    def tile(self) -> int:
        return BUCKET_THREADS * self.items

    def build(self) -> Any:
        return resolve_name("native_cutedsl.sorting.buckets:Buckets")(self)
