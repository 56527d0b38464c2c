"""What selection's plans and kernels agree on: what is compiled in, and a call's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE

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

PASS_THREADS = 512
PASS_TILE = 16 * PASS_THREADS
DIGIT_BITS = 11
MAX_SPLITS = PASS_THREADS
"""Blocks that share a row. One thread of the last launch reads each one's counts."""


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


class SplitGrid(NamedTuple):
    """How `passes` splits a row: into `splits` chunks of `chunk` elements."""

    splits: Any
    chunk: Any
    stride: Any
    """Bytes of scratch for each rank that is sought."""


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
class PassesSpec:
    """A search's scratch has a state and a histogram for each pass, and then each block's
    counts."""

    dtype: str
    mode: Mode
    overlap: bool

    @property
    def passes(self) -> int:
        return -(-8 * ITEMSIZE[self.dtype] // DIGIT_BITS)

    @property
    def pass_bytes(self) -> int:
        return 128 + (4 << DIGIT_BITS)

    @property
    def last_bins(self) -> int:
        return 1 << 8 * ITEMSIZE[self.dtype] - DIGIT_BITS * (self.passes - 1)

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.passes:Passes")(self)
