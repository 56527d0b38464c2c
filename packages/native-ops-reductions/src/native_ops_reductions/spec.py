"""What the plan and the kernels agree on: what is compiled in, and a call's run-time sizes.

A plan packs the sizes into a table of 64-bit integers. The compiled host code reads the table and
passes its entries to the GPU by value, so a new shape compiles nothing.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.integers import greatest
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import reciprocal

Family = Literal["rows", "short", "staged", "columns"]
Finish = Literal["block", "cluster", "split"]
_KERNELS = {
    "rows": "rows:Rows",
    "short": "short:Short",
    "staged": "staged:Staged",
    "columns": "columns:Columns",
}

COLUMN_THREADS = 256
COMBINE_THREADS = 512
COMBINE_UNROLL = 8
MAX_ROW_THREADS = 1024
MAX_ORDERED_THREADS = 512
MAX_LEVELS = 4
"""Nested loops, kept and reduced each: enough for any 4-d view and any contiguous 8-d tensor."""

MAX_LENGTH = 2**31 - 2**25
"""The most outputs, and the most loads per output. Counters are 32-bit and overshoot by a step."""


# The traits that pick one of the elements, and so round nothing.
_CHOOSING = (
    *("AMaxOps", "AMinOps", "AMinMaxOps", "AbsMaxOps", "AbsMinOps"),
    *("ArgMaxOps", "ArgMinOps", "MaxDimOps", "MinDimOps"),
)


class Recipe(NamedTuple):
    """The arithmetic of a kernel. Types are torch's names."""

    trait: Hashable
    """The name of a class in `traits` or `traits.flagged`, or a `UserTrait`."""
    source: str
    acc: str
    results: tuple[str, ...]
    cast: str | None = None
    """The float type that each element is converted to first."""
    options: tuple[tuple[str, Any], ...] = ()
    """Arguments of the trait that are compiled in."""
    parameter: str | None = None
    """The argument of the trait that is given at each launch."""
    idx: str | None = None
    """The type of element indices, if the trait reads them."""
    fields: int = 1
    compensated: bool = False
    """Its twin in `traits.compensated` replaces the trait, and has up to two more fields."""

    @property
    def is_exact(self) -> bool:
        """No order of the elements could change its bits."""
        return isinstance(self.trait, str) and (self.acc not in FLOATS or self.trait in _CHOOSING)

    @property
    def counts_in_64_bits(self) -> bool:
        """Whether its counts or indices are 64-bit, as they must be from 2**31 elements per
        output."""
        is_count = self.trait in ("CountNonzeroOps", "AnyOrAll")
        return (self.acc if is_count else self.idx) == "int64"


class Traversal(NamedTuple):
    """How a kernel goes through memory."""

    family: Family
    width: int
    """Elements in one load."""
    unroll: int
    """Loads that a thread issues before it uses the first."""
    levels: int = 1
    """Nested loops over the reduced dims. A layout may need fewer."""
    finish: Finish = "split"
    """What joins the work on one output: its block, its cluster of blocks, or, in a call that
    gives it several blocks, a second launch."""
    tile: int = 0
    """Unless 0, it follows the order of `plan/invariant.py`, and `unroll` counts tiles of this
    size."""


@dataclass(frozen=True)
class ReductionSpec:
    """A recipe, and the fields of a `Traversal`."""

    recipe: Recipe
    family: Family
    width: int
    unroll: int
    levels: int
    finish: Finish
    tile: int
    overlap: bool
    """Whether the second launch may start before the first has ended."""

    @staticmethod
    def of(recipe: Recipe, traversal: Traversal, device: Device) -> ReductionSpec:
        return ReductionSpec(recipe, *traversal, traversal.finish == "split" and device.can_overlap)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.recipe.source]

    @property
    def persistent(self) -> bool:
        return isinstance(self.recipe.trait, str)

    def build(self) -> Any:
        kernel = "ordered:Ordered" if self.tile else _KERNELS[self.family]
        return resolve_name(f"native_ops_reductions.kernels.{kernel}")(self)


class Level(NamedTuple):
    """One loop. `magic` and `shift` divide by its size."""

    size: Any
    stride: Any
    """In the input, in bytes."""
    out_stride: Any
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
    combine_bits: Any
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


def table_of(
    grid: Grid, kept: tuple[Axis, ...], reduced: tuple[Axis, ...], levels: int, itemsize: int
) -> list[int]:
    """The grid, `MAX_LEVELS` kept levels, and `levels` reduced ones."""
    axes = _padded(kept, MAX_LEVELS) + _padded(reduced, levels)
    return [*grid, *(entry for axis in axes for entry in level(axis, itemsize))]


def _padded(axes: tuple[Axis, ...], levels: int) -> tuple[Axis, ...]:
    return axes + (Axis(1, (0, 0)),) * (levels - len(axes))
