"""What selection's plans and kernels agree on: what is compiled in, and a call's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE

Goal = Literal["element", "quantile", "between"]
"""An element of a whole rank, one of a quantile's rounded rank, or a point between two."""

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
MOST_PARTS = PASS_THREADS
"""Blocks that share a row. One thread of the last launch reads each one's tally."""


class Wanted(NamedTuple):
    rank: Any = -1
    """From 0. A negative one means the lower middle."""
    nans: Any = NANS_ARE_LAST
    interpolation: Any = DOWN
    queries: Any = 1
    """Quantiles for each row. Their results lie side by side."""
    first: Any = 0
    """Bytes from one `q` to the next."""
    longest_in_float32: Any = 0


class Parts(NamedTuple):
    """Of a row, for `passes`."""

    count: Any
    size: Any
    first: Any
    """Bytes of scratch for each rank that is sought."""


def ranks_in(goal: Goal) -> int:
    return 2 if goal == "between" else 1


@dataclass(frozen=True)
class NetworkSpec:
    dtype: str
    goal: Goal
    size: int

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.network:Network")(self)


@dataclass(frozen=True)
class NarrowingSpec:
    dtype: str
    goal: Goal

    def build(self) -> Any:
        return resolve_name("native_ops_sort.kernels.narrowing:Narrowing")(self)


@dataclass(frozen=True)
class PassesSpec:
    """A search's scratch has a state and a histogram for each pass, and then each part's tally."""

    dtype: str
    goal: Goal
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
