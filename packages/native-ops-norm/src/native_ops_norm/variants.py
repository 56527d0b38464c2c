"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_ops_norm.plan.rows import is_followed
from native_ops_norm.spec import DTYPES, ColumnsSpec, GradientsSpec, Recipe, RowsSpec, TotalsSpec
from native_ops_norm.tiling import COLUMN_UNROLLS, COLUMN_WIDTH, can_stream, gradients_unroll


def variants(at: Context) -> Iterator[Spec]:
    kind: Any = next(k for k in ("log_softmax", "softmax", "layer", "rms", "group") if k in at.op)
    backward, overlap = "backward" in at.op, at.device.can_overlap
    types = [(dtype, dtype) for dtype in DTYPES]
    if "softmax" in kind:
        types.append(("float32", "float16") if backward else ("float16", "float32"))
    finishes: Any = ["block", "split", *["cluster"] * at.device.has_clusters]

    for recipe in (Recipe(kind, backward, *pair) for pair in types):
        for width, finish in product(recipe.widths, finishes):
            yield RowsSpec(recipe, width, finish, overlap and is_followed(recipe, finish))
            if finish == "cluster" and can_stream(recipe, width):
                yield RowsSpec(recipe, width, finish, streams=True)
        if "softmax" in kind:
            for width in 1, COLUMN_WIDTH:
                yield from (
                    ColumnsSpec(recipe, width, unroll, "block") for unroll in COLUMN_UNROLLS
                )
                yield ColumnsSpec(recipe, width, COLUMN_UNROLLS[-1], "split", overlap)
        elif backward:
            yield TotalsSpec(recipe.source, recipe.parameters, overlap)
            widths = (1, recipe.full_width) if kind != "group" else ()
            for width, whole in product(widths, (False, True)):
                yield GradientsSpec(recipe, width, gradients_unroll(width), whole, overlap)
