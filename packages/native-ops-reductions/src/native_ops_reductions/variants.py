"""Every kernel that floating-point tensors can need, for `native-ops warm --all`.

A kernel is a recipe and a walk. The op and its arguments choose the one, and the layout and the
item size the other. So each is found by planning calls that differ only in that, and every recipe
is paired with every walk. A few pairs never occur, such as a recipe for short rows on a long one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import inf
from typing import Any

from native_core.kit.common import specs_of
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.plan import Context, View, contiguous_strides
from native_cutedsl.device import Device
from native_ops_reductions.geometry import MAX_LEVELS
from native_ops_reductions.plan import reduction
from native_ops_reductions.recipes import Recipe
from native_ops_reductions.spec import Spec

_TAKE_A_DTYPE = "sum", "nansum", "mean", "prod", "linalg_vector_norm"
_ORDERS = 0, 1, 2, 3, 4, 2.5, inf, -inf


def variants(at: Context) -> Iterator[Spec]:
    for dtype in FLOATS:
        for recipe in _recipes(at, dtype):
            walks = _walks(at.device, dtype, at.invariant and not recipe.is_exact)
            yield from (replace(walk, recipe=recipe) for walk in walks)


def _recipes(at: Context, source: str) -> set[Recipe]:
    dtypes = (None, *FLOATS) if at.op in _TAKE_A_DTYPE else [None]
    orders = _ORDERS if at.op == "linalg_vector_norm" else [None]
    # From many short reductions to one of more elements than 32 bits can count.
    shapes = (8, 1 << 20), (1 << 12, 1 << 12), (1 << 20, 8), (8, 1 << 31)
    plans = (
        reduction(at, View(shape, (shape[1], 1), source), dim, dtype=dtype, correction=order)
        for shape, dim, dtype, order in product(shapes, (0, 1, None), dtypes, orders)
    )
    specs: list[Any] = [spec for plan in plans for spec in specs_of(plan)]
    return {spec.recipe for spec in specs}


@cache
def _walks(device: Device, dtype: str, ordered: bool) -> list[Spec]:
    """Specs that differ in more than their recipes."""
    at = Context("sum" if ordered else "amax", device, force=True, invariant=ordered)
    specs: list[Any] = [s for x, dims in _layouts(dtype) for s in specs_of(reduction(at, x, dims))]
    return list({replace(spec, recipe=specs[0].recipe) for spec in specs})


def _layouts(dtype: str) -> Iterator[tuple[View, tuple[int, ...]]]:
    """Rows and columns of each alignment, under as many more reduced dims as a kernel can walk."""
    sizes = [1 << bits for bits in (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20, 22, 25)]
    aligns = [align for align in (2, 4, 8, 16) if align >= ITEMSIZE[dtype]]
    for outputs, count, align, more in product([1, *sizes[2::2]], sizes, aligns, range(MAX_LEVELS)):
        # The gaps between the further dims keep them from being joined into one loop.
        outer = [2 * stride * outputs * count for stride in contiguous_strides([3] * more)]
        for strides in (count, 1), (1, outputs), (2 * count, 2):
            x = View((*[2] * more, outputs, count), (*outer, *strides), dtype, align)
            yield x, (*range(more), more + 1)
