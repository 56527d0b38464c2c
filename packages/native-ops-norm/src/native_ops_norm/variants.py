"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_ops_norm.plan.rows import is_followed
from native_ops_norm.spec import (
    DTYPES,
    EARLY_GRADIENT_DTYPES,
    BatchRecipe,
    ColumnsSpec,
    CombineSpec,
    GradientsSpec,
    LogitGradientSpec,
    LossesSpec,
    PixelsSpec,
    PlanesSpec,
    Recipe,
    RescaleSpec,
    RowsSpec,
    SharesSpec,
    TotalsSpec,
    TransposingSpec,
)
from native_ops_norm.tiling import (
    COLUMN_UNROLLS,
    COLUMN_WIDTH,
    can_stream,
    gradients_unroll,
    has_transposing_rows,
    has_waves,
)


def variants(at: Context) -> Iterator[Spec]:
    kind: Any = next(k for k in ("log_softmax", "softmax", "layer", "rms", "group") if k in at.op)
    backward, overlap = "backward" in at.op, at.device.can_overlap
    types = [(dtype, dtype) for dtype in DTYPES]
    if "softmax" in kind:
        types.append(("float32", "float16") if backward else ("float16", "float32"))

    if kind == "group":
        yield from _pixels(at)
    for recipe in (Recipe(kind, backward, *pair) for pair in types):
        yield from _rows(at, recipe)
        if has_transposing_rows(recipe, recipe.full_width):
            yield RowsSpec(recipe, recipe.full_width, "block", transposes=True)
        if has_waves(recipe, recipe.full_width):
            yield RowsSpec(recipe, recipe.full_width, "waves")
        if "softmax" in kind:
            if not backward:
                yield TransposingSpec(recipe)
            for width in 1, COLUMN_WIDTH:
                yield from (
                    ColumnsSpec(recipe, width, unroll, "block") for unroll in COLUMN_UNROLLS
                )
                yield ColumnsSpec(recipe, width, COLUMN_UNROLLS[-1], "split", overlap)
        elif backward:
            yield TotalsSpec(recipe.source, recipe.parameters, overlap)
            widths = (1, recipe.full_width) if kind != "group" else ()
            for width, whole in product(widths, (False, True)):
                yield (
                    spec := GradientsSpec(recipe, width, gradients_unroll(width), whole, overlap)
                )
                if whole and width > 1:
                    yield replace(spec, frozen=True)
                    if recipe.itemsize == 4:
                        yield replace(spec, transposes=True)


def _rows(at: Context, recipe: Recipe) -> Iterator[Spec]:
    finishes: Any = ["block", "split", *["cluster"] * at.device.has_clusters]
    for width, finish in product(recipe.widths, finishes):
        yield RowsSpec(recipe, width, finish, at.device.can_overlap and is_followed(recipe, finish))
        if finish == "cluster" and can_stream(recipe, width):
            yield RowsSpec(recipe, width, finish, streams=True)


def loss_variants(at: Context) -> Iterator[Spec]:
    """The ops share their kernels, so each lists them all."""
    for source in DTYPES:
        for loss in {source, "float32"}:
            yield LossesSpec(source, loss)
            yield from (LogitGradientSpec(source, loss, width) for width in (0, 1, COLUMN_WIDTH))
    for source in EARLY_GRADIENT_DTYPES:
        yield from (SharesSpec(source, is_before) for is_before in (False, True))
        yield from (RescaleSpec(source, loss) for loss in {source, "float32"})
        yield from _rows(at, Recipe("scaled_softmax", False, source, source))


def batch_variants(at: Context) -> Iterator[Spec]:
    yield from _pixels(at)
    stages: Any = ["block", "summarise", "write", *["cluster"] * at.device.has_clusters]
    slots = (16, True), (8, True), (16, False)
    for recipe, stage, (nbytes, aligned) in product(_batch_recipes(at), stages, slots):
        yield PlanesSpec(recipe, stage, nbytes, aligned, at.device.can_overlap)


def _pixels(at: Context) -> Iterator[Spec]:
    stages: Any = "summarise", "write"
    for recipe in _batch_recipes(at):
        yield CombineSpec(recipe, at.device.can_overlap)
        for stage, width in product(stages, (1, recipe.full_width)):
            yield PixelsSpec(recipe, stage, width, at.device.can_overlap)


def _batch_recipes(at: Context) -> list[BatchRecipe]:
    return [BatchRecipe("backward" in at.op, dtype) for dtype in DTYPES]
