"""Every kernel that a plan can choose, but for float64 and unusual `dtype=` arguments.

A kernel is a recipe and one of its traversals. The op, its arguments and the size of the reduction
choose the recipe.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import inf

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, Decline
from native_ops_reductions.recipes import Recipe, choose_recipe
from native_ops_reductions.sharing import share
from native_ops_reductions.spec import Spec, Traversal
from native_ops_reductions.tiling import FEWEST_SPLIT_STEPS
from native_ops_reductions.traversals import ordered_traversals, traversals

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
