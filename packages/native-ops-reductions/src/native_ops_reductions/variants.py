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
from native_ops_reductions.spec import MAX_LEVELS, MAX_ROW_THREADS, Family, Recipe, Spec, Traversal

Usage = Literal["common", "occasional", "rare"]
Menu = tuple[Traversal, ...]

_COMMON_OF_FLOATS = (
    *("SumOrMean", "MeanOps", "VarOrStd", "LogSumExpOps"),
    *("AMaxOps", "AMinOps", "AMinMaxOps", "MaxDimOps", "MinDimOps"),
)

# A row with fewer steps is left to one block.
FEWEST_SPLIT_STEPS = 2 * MAX_ROW_THREADS + 1

_SOURCES = [dtype for dtype in ITEMSIZE if dtype != "float64"]
_ORDERS = 0, 1, 2, 3, 4, 2.5, inf, -inf
# One on each side of every count at which a recipe changes.
_COUNTS = 8, 1 << 12, 1 << 22, 1 << 30, 1 << 31


def variants(at: Context) -> Iterator[Spec]:
    for own, count in _recipes(at):
        recipe = share(own, count).recipe
        ordered = at.invariant and not own.is_exact
        for traversal in ordered_traversals(recipe) if ordered else traversals(recipe):
            if _can_occur(traversal, count, at):
                yield Spec.of(recipe, traversal, at.device)


def _recipes(at: Context) -> Iterator[tuple[Recipe, int]]:
    """Each with a count of elements for which it is chosen."""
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
        steps = count // (traversal.vector * traversal.unroll)
        return at.device.has_clusters and steps >= FEWEST_SPLIT_STEPS and count < 2**31
    # Loads are counted in 32 bits.
    return count < 2**31 or (traversal.family == "rows" and traversal.vector > 1)


def traversals(recipe: Recipe) -> Menu:
    """Of a kernel's recipe, outside the batch-invariant order."""
    return _traversals(ITEMSIZE[recipe.source], _usage(recipe))


def ordered_traversals(recipe: Recipe) -> Menu:
    return _ordered_traversals(ITEMSIZE[recipe.source], _usage(recipe))


def closest(menu: Menu, family: Family, vector: int, levels: int) -> list[Traversal]:
    """Those with the widest load of at most `vector`, and then the fewest loops from `levels` up.

    They come in the menu's order. There is always one for rows, up to `MAX_LEVELS`.
    """
    able = [t for t in menu if t.family == family and t.levels >= levels and t.vector <= vector]
    best = max(((t.vector, -t.levels) for t in able), default=None)
    return [t for t in able if (t.vector, -t.levels) == best]


def widest_column(itemsize: int) -> int:
    """Each column needs an accumulator, and more than four of them crowd the registers."""
    return min(max(4, 8 // itemsize), 16 // itemsize)


def tile_of(itemsize: int) -> int:
    """A sector: enough to pay for a join, and small enough for a thread to hold four."""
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
def _traversals(itemsize: int, usage: Usage) -> Menu:
    """Of two that differ only in `unroll`, the one for fewer elements comes first."""
    full, column = 16 // itemsize, widest_column(itemsize)

    def rows(vector: int, levels: int) -> Traversal:
        return Traversal("rows", vector, 4 if vector == full else 8, levels)

    def columns(vector: int, levels: int) -> Traversal:
        return Traversal("columns", vector, 16 if vector * itemsize <= 2 else 8, levels)

    def short_columns(vector: int) -> Traversal:
        """A last, partial step is absorbed row by row, so short columns take short steps."""
        unroll = min(32 // (vector * itemsize), 8)
        same = unroll == columns(vector, 1).unroll
        return columns(vector, 1) if same else Traversal("columns", vector, unroll, 1, "block")

    menu = [Traversal("staged", 1, 8, 1, "block"), rows(full, 1), rows(1, MAX_LEVELS)]
    if usage == "rare":
        return *menu, columns(1, 2)
    menu += [Traversal("short", full, 2, 1, "block"), rows(full, 1)._replace(finish="cluster")]
    menu += [rows(full, 2), rows(1, 1), rows(1, 2), columns(1, 2)]
    if itemsize <= 2:  # or too few bytes are in flight on long rows
        menu.append(rows(1, 2)._replace(unroll=16))
    for bits in range(column.bit_length()):
        menu += [short_columns(1 << bits), columns(1 << bits, 1)]
    if usage == "common":
        menu += [rows(max(4 // itemsize, 1), 2), rows(full // 2, 2), columns(column, 2)]
        menu.append(rows(full, 2)._replace(finish="cluster"))
    return tuple(dict.fromkeys(menu))


@cache
def _ordered_traversals(itemsize: int, usage: Usage) -> Menu:
    full, column = 16 // itemsize, min(widest_column(itemsize), 4)
    menu = [Traversal("rows", full, 2), Traversal("rows", 1, 1, MAX_LEVELS)]
    menu.append(Traversal("columns", 1, 1, 2))
    if usage != "rare":
        menu += [Traversal("staged", 1, 1, 1, "block"), Traversal("columns", column, 1)]
    if usage == "common":
        menu += [Traversal("rows", 1, 1), Traversal("rows", full, 2, 2)]
        menu += [Traversal("columns", 1, 1), Traversal("columns", column, 1, 2)]
    return tuple(traversal._replace(tile=tile_of(itemsize)) for traversal in menu)
