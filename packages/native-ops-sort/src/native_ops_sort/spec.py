"""What selection's plans and kernels agree on: what is compiled in, and a call's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

Mode = Literal["element", "quantile", "between"]
"""What is selected: the element of a given rank, the element of a quantile's rounded rank, or an
interpolation between two elements."""

NANS_ARE_LAST, NAN_WINS, NANS_ARE_SKIPPED = range(3)
DOWN, UP, NEAREST, HALFWAY, LINEAR = range(5)

EXACT_IN_FLOAT32 = 1 << 24
"""A float32 holds every rank of a row of up to this many elements."""

NETWORK_THREADS = 128
NETWORK_SIZES = 8, 16, 32

TEAM_BYTES = 1024 + 32
"""Shared memory ahead of a `narrowing` team's keys: 256 bins, what was found, and a NaN count."""

BRACKET_THREADS = 512
BRACKET_BUCKETS = 128
BRACKET_HEADER_BYTES = 2048
"""The start of a search's scratch: its counts and its splitters."""
WARP_TILE = 512
"""The elements that a warp of `bracket` reads at once."""
DEVIATIONS, SPARE_SAMPLES = 4, 8
"""A bracket reaches so far to each side of a rank's place in the sample. The spare samples matter
near a row's ends, where that place is far from normally distributed."""


class Request(NamedTuple):
    """Which ranks a call asks for, at run time."""

    rank: Any = -1
    """Counted from 0. A negative rank means the lower median."""
    nans: Any = NANS_ARE_LAST
    interpolation: Any = DOWN
    queries: Any = 1
    """Quantiles for each row. Their results lie side by side."""
    stride: Any = 0
    """Bytes from one `q` to the next."""
    longest_in_float32: Any = 0


class BracketGrid(NamedTuple):
    sample_bits: Any
    rows: Any
    queries: Any
    """So many rows, and queries for each, are answered at once, with scratch for each search."""
    splits: Any
    """Blocks that share a row. Their warps take its tiles in turn."""
    tiles: Any
    """The most that one warp takes."""
    candidates: Any
    """The room in each warp's list."""
    finalists: Any
    block_bytes: Any
    stride: Any
    """Bytes of scratch for each search."""


def ranks_in(mode: Mode) -> int:
    return 2 if mode == "between" else 1


@dataclass(frozen=True)
class NetworkSpec:
    dtype: str
    mode: Mode
    size: int

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.network:Network")(self)


@dataclass(frozen=True)
class NarrowingSpec:
    dtype: str
    mode: Mode

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.narrowing:Narrowing")(self)


@dataclass(frozen=True)
class BracketSpec:
    dtype: str
    mode: Mode
    overlap: bool

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.bracket:Bracket")(self)
