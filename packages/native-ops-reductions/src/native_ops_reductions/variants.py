"""Every kernel that a plan can choose, but for float64 and unusual `dtype=` arguments.

A kernel is a recipe and one of its traversals. The op, its arguments and the size of the reduction
choose the recipe. Common recipes have a traversal for every usual layout. Rarer ones have fewer, so
some layouts get a narrower load or more loops than they need. Every recipe has one that can walk
any layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import inf
from typing import Literal

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.plan import Context, Decline
from native_ops_reductions.plan.recipes import choose_recipe
from native_ops_reductions.plan.sharing import share
from native_ops_reductions.spec import (
    MAX_LEVELS,
    MAX_ROW_THREADS,
    Family,
    Recipe,
    ReductionSpec,
    Traversal,
)

Usage = Literal["common", "occasional", "rare"]
Traversals = tuple[Traversal, ...]

_COMMON_OF_FLOATS = (
    *("SumOrMean", "MeanOps", "VarOrStd", "LogSumExpOps"),
    *("AMaxOps", "AMinOps", "AMinMaxOps", "MaxDimOps", "MinDimOps"),
)

# A row with fewer steps is left to one block.
MIN_SPLIT_STEPS = 2 * MAX_ROW_THREADS + 1

_SOURCES = [dtype for dtype in ITEMSIZE if dtype != "float64"]
_ORDERS = 0, 1, 2, 3, 4, 2.5, inf, -inf
# One on each side of every count at which a recipe changes.
_COUNTS = 8, 1 << 12, 1 << 22, 1 << 30, 1 << 31


def variants(at: Context) -> Iterator[ReductionSpec]:
    for own, count in _recipes(at):
        recipe = share(own, count).recipe
        ordered = at.invariant and not own.is_exact
        for traversal in ordered_traversals(recipe) if ordered else traversals(recipe):
            if _can_occur(traversal, count, at):
                yield ReductionSpec.of(recipe, traversal, at.device)


def _recipes(at: Context) -> Iterator[tuple[Recipe, int]]:
    """The op's recipes, each with a count of elements for which it is chosen."""
    ops = (at.op, f"{at.op}.dim") if at.op in ("max", "min") else [at.op]
    numbers = _ORDERS if at.op == "linalg_vector_norm" else [1]
    batches = [1] if at.invariant else [1, 1 << 20]
    for op, source, number, count, outputs in product(ops, _SOURCES, numbers, _COUNTS, batches):
        for dtype in _dtypes(op, source, number):
            recipe = choose_recipe(op, source, dtype, number, count, outputs)
            if not isinstance(recipe, Decline):
                yield recipe, count


def _dtypes(op: str, source: str, number: float) -> list[str | None]:
    if source in ("float16", "bfloat16"):
        under_autocast = op in ("sum", "mean") or (op == "linalg_vector_norm" and number == 2)
        return [None, "float32"] if under_autocast else [None]
    return ["float32" if op == "logsumexp" else None]


def _can_occur(traversal: Traversal, count: int, at: Context) -> bool:
    if traversal.finish == "cluster":
        steps = count // (traversal.width * traversal.unroll)
        return at.device.has_clusters and steps >= MIN_SPLIT_STEPS and count < 2**31
    # Loads are counted in 32 bits.
    return count < 2**31 or (traversal.family == "rows" and traversal.width > 1)


def traversals(recipe: Recipe) -> Traversals:
    """The traversals that a kernel's recipe is compiled for, outside the batch-invariant mode."""
    return _traversals(ITEMSIZE[recipe.source], _usage(recipe))


def ordered_traversals(recipe: Recipe) -> Traversals:
    return _ordered_traversals(ITEMSIZE[recipe.source], _usage(recipe))


def closest(available: Traversals, family: Family, width: int, levels: int) -> list[Traversal]:
    """The traversals with the widest load of at most `width`, and then the fewest loops that are at
    least `levels`.

    They keep their order in `available`. There is always one for rows, up to `MAX_LEVELS`.
    """
    able = [t for t in available if t.family == family and t.levels >= levels and t.width <= width]
    best = max(((t.width, -t.levels) for t in able), default=None)
    return [t for t in able if (t.width, -t.levels) == best]


def widest_column(itemsize: int) -> int:
    """Each column needs an accumulator, and more than four of them crowd the registers."""
    return min(max(4, 8 // itemsize), 16 // itemsize)


def tile_of(itemsize: int) -> int:
    """Elements in a batch-invariant tile: about a 32-byte sector, which is enough to pay for a
    join, and small enough for a thread to hold four."""
    return min(32 // itemsize, 16)


def _usage(recipe: Recipe) -> Usage:
    trait, source = recipe.trait, recipe.source
    if not isinstance(trait, str) or "float64" in (source, recipe.acc):  # never built ahead of need
        return "common"
    if recipe.counts_in_64_bits or recipe.parameter == "p":
        return "rare"
    if trait == "AnyOrAll":
        return "common" if source in ("uint8", *FLOATS) else "occasional"
    if source not in FLOATS:
        is_rare = trait == "LogSumExpOps" or (trait == "ProdOps" and source != "int64")
        return "rare" if is_rare else "occasional"
    return "common" if trait in _COMMON_OF_FLOATS or ("p", 2) in recipe.options else "occasional"


@cache
def _traversals(itemsize: int, usage: Usage) -> Traversals:
    """Of two that differ only in `unroll`, the one for fewer elements comes first."""
    full, column = 16 // itemsize, widest_column(itemsize)

    def rows(width: int, levels: int) -> Traversal:
        return Traversal("rows", width, 4 if width == full else 8, levels)

    def columns(width: int, levels: int) -> Traversal:
        return Traversal("columns", width, 16 if width * itemsize <= 2 else 8, levels)

    def short_columns(width: int) -> Traversal:
        """A last, partial step is accumulated row by row, so short columns take short steps."""
        unroll = min(32 // (width * itemsize), 8)
        same = unroll == columns(width, 1).unroll
        return columns(width, 1) if same else Traversal("columns", width, unroll, 1, "block")

    available = [Traversal("staged", 1, 8, 1, "block"), rows(full, 1), rows(1, MAX_LEVELS)]
    if usage == "rare":
        return *available, columns(1, 2)
    available += [Traversal("short", full, 2, 1, "block"), rows(full, 1)._replace(finish="cluster")]
    available += [rows(full, 2), rows(1, 1), rows(1, 2), columns(1, 2)]
    if itemsize <= 2:  # or too few bytes are in flight on long rows
        available.append(rows(1, 2)._replace(unroll=16))
    for bits in range(column.bit_length()):
        available += [short_columns(1 << bits), columns(1 << bits, 1)]
    if usage == "common":
        available += [rows(max(4 // itemsize, 1), 2), rows(full // 2, 2), columns(column, 2)]
        available.append(rows(full, 2)._replace(finish="cluster"))
    return tuple(dict.fromkeys(available))


@cache
def _ordered_traversals(itemsize: int, usage: Usage) -> Traversals:
    full, column = 16 // itemsize, min(widest_column(itemsize), 4)
    available = [Traversal("rows", full, 2), Traversal("rows", 1, 1, MAX_LEVELS)]
    available.append(Traversal("columns", 1, 1, 2))
    if usage != "rare":
        available += [Traversal("staged", 1, 1, 1, "block"), Traversal("columns", column, 1)]
    if usage == "common":
        available += [Traversal("rows", 1, 1), Traversal("rows", full, 2, 2)]
        available += [Traversal("columns", 1, 1), Traversal("columns", column, 1, 2)]
    return tuple(traversal._replace(tile=tile_of(itemsize)) for traversal in available)
