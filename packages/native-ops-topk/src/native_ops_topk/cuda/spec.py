"""What plans and kernels agree on: each kernel's compile-time configuration and memory layout.

Sizes are run-time values, so they appear in `Grid` and not in a spec. A spec names its kernel
in a string, because the kernels import this module, and the DSL.
"""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, NamedTuple

BATCH_AXES = 3

# Vectors that each lane of the group-maxima pass keeps in flight.
MAXIMA_UNROLL = 8
MAXIMA_THREADS = 128

RADIX_THREADS = 256
RADIX_DIGIT_BITS = 11
RADIX_GROUP_BITS = 3  # a group is one 128-byte line
RADIX_HISTOGRAM_BYTES = 4 << RADIX_DIGIT_BITS
RADIX_HISTOGRAMS_BYTES = 3 * RADIX_HISTOGRAM_BYTES  # three digits cover the widest key
RADIX_COUNTS_BYTES = 4 * (1024 + 4)  # a block's count for each last digit, and its total


class Grid(NamedTuple):
    """Run-time parameters of the group and radix kernels."""

    group_bits: int = 0
    """A group is `2 ** group_bits` vectors."""
    groups: int = 0
    """The most groups that a row can have, rounded up to four; 0 if groups are not used."""
    capacity: int = 0
    """The candidate keys that a block holds, or for radix the groups that a warp walks."""
    blocks: int = 0
    """Blocks per row in the grid-wide passes."""
    smem: int = 0
    pitch: int = 0
    """Bytes of scratch per row."""


@dataclass(frozen=True)
class RegisterSpec:
    """Short rows: a team of `lanes` threads holds a row, with `4 * quads` elements per lane."""

    family: ClassVar[str] = "register"
    dtype: str
    largest: bool
    lanes: int
    quads: int
    maxima: int
    """Group maxima per lane. A team has at least 2 * k."""
    candidates: int
    """Candidates per lane in the final sort. A team has more than k."""

    def build(self) -> Any:
        return resolve_name("native_ops_topk.cuda.kernels.register:Register")(self)


@dataclass(frozen=True)
class GroupsSpec:
    """Long rows: a block selects from a row's best groups."""

    family: ClassVar[str] = "groups"
    dtype: str
    largest: bool
    strided: bool
    threads: int
    split: bool
    """The maxima come from a launch of their own, which fills the GPU however few the rows."""
    overlap: bool
    sorts: bool
    """An unsorted call is sorted too, for a repeatable order, unless that would dominate."""

    def build(self) -> Any:
        return resolve_name("native_ops_topk.cuda.kernels.groups:Groups")(self)


@dataclass(frozen=True)
class RadixSpec:
    """Huge n or k: the whole grid finds the k-th key, a digit at a time."""

    family: ClassVar[str] = "radix"
    dtype: str
    largest: bool
    strided: bool
    sorted: bool
    overlap: bool

    def build(self) -> Any:
        return resolve_name("native_ops_topk.cuda.kernels.radix:Radix")(self)


class Heats(NamedTuple):
    """How a tournament cuts each row into groups."""

    rows: Any
    length: Any
    k: Any
    size: Any
    """Of a group."""
    stride: Any
    """Bytes between a row's elements. `out_stride` is in elements."""
    out_stride: Any
    flip: Any
    """0 for the largest elements, and all ones for the smallest."""
    is_interleaved: Any


TournamentStep = Literal["find_maxima", "collect", "renumber"]


@dataclass(frozen=True)
class TournamentSpec:
    family: ClassVar[str] = "tournament"
    step: TournamentStep

    def build(self) -> Any:
        return resolve_name("native_ops_topk.cuda.kernels.tournament:Tournament")(self)


TopKSpec = RegisterSpec | GroupsSpec | RadixSpec
