"""Everything that is compiled into a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

from native_core.kit.dtypes import ITEMSIZE
from native_ops_reductions.recipes import Recipe

Family = Literal["rows", "short", "staged", "columns"]
Finish = Literal["block", "cluster", "merge"]

COLUMN_THREADS = 256
MERGE_THREADS = 512
MERGE_UNROLL = 8
MAX_ROW_THREADS = 1024
MAX_ORDERED_THREADS = 512


@dataclass(frozen=True)
class Spec:
    recipe: Recipe
    family: Family
    vector: int
    """Elements in one load."""
    unroll: int
    """Loads that a thread issues before it uses the first."""
    levels: int = 1
    """Nested loops over the reduced dims."""
    finish: Finish = "block"
    """What joins the work on one output: its block, its cluster of blocks, or a second launch."""
    overlap: bool = False
    """Whether the second launch may start before the first has ended."""
    tile: int = 0
    """Unless 0, it follows the order of `ordering.py`, and `unroll` counts tiles of this size."""

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.recipe.source]

    @property
    def persistent(self) -> bool:
        return isinstance(self.recipe.trait, str)

    def build(self) -> Any:
        name = "ordered" if self.tile else self.family
        return resolve_name(f"native_ops_reductions.kernels.{name}:{name.capitalize()}")(self)
