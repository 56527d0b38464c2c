"""Everything that is compiled into a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.device import Device
from native_ops_reductions.recipes import Recipe

Family = Literal["rows", "short", "staged", "columns"]
Finish = Literal["block", "cluster", "merge"]

COLUMN_THREADS = 256
MERGE_THREADS = 512
MERGE_UNROLL = 8
MAX_ROW_THREADS = 1024
MAX_ORDERED_THREADS = 512


class Traversal(NamedTuple):
    """How a kernel goes through memory."""

    family: Family
    vector: int
    """Elements in one load."""
    unroll: int
    """Loads that a thread issues before it uses the first."""
    levels: int = 1
    """Nested loops over the reduced dims. A layout may need fewer."""
    finish: Finish = "merge"
    """What joins the work on one output: its block, its cluster of blocks, or, in a call that
    gives it several blocks, a second launch."""
    tile: int = 0
    """Unless 0, it follows the order of `ordering.py`, and `unroll` counts tiles of this size."""


@dataclass(frozen=True)
class Spec:
    """A recipe, and the fields of a `Traversal`."""

    recipe: Recipe
    family: Family
    vector: int
    unroll: int
    levels: int
    finish: Finish
    tile: int
    overlap: bool
    """Whether the second launch may start before the first has ended."""

    @staticmethod
    def of(recipe: Recipe, traversal: Traversal, device: Device) -> Spec:
        return Spec(recipe, *traversal, traversal.finish == "merge" and device.can_overlap)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.recipe.source]

    @property
    def persistent(self) -> bool:
        return isinstance(self.recipe.trait, str)

    def build(self) -> Any:
        name = "ordered" if self.tile else self.family
        return resolve_name(f"native_ops_reductions.kernels.{name}:{name.capitalize()}")(self)
