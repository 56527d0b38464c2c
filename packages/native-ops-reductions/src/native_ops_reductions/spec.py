"""Everything that is compiled into a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from native_core.kit.dtypes import ITEMSIZE
from native_ops_reductions.recipes import Recipe

Family = Literal["rows", "short", "staged", "columns"]
Finish = Literal["block", "cluster", "merge"]

COLUMN_THREADS = 256
MERGE_THREADS = 512
MERGE_UNROLL = 8
MAX_ROW_THREADS = 1024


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

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.recipe.source]

    @property
    def persistent(self) -> bool:
        return isinstance(self.recipe.trait, str)

    def build(self) -> Any:
        module = import_module(f"native_ops_reductions.kernels.{self.family}")
        return getattr(module, self.family.capitalize())(self)
