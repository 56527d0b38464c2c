"""The arithmetic, in aten's own steps: cast to the common type, widen, compute, and round once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutlass import Float32, Float64, Int32

from native_core.kit.dtypes import ITEMSIZE, widened
from native_cutedsl.primitives.elements import NUMBERS, Number, convert, pack, unpack
from native_cutedsl.primitives.memory import Words
from native_cutedsl.ptx import compute, select
from native_ops_pointwise.kernels.activations import ACTIVATIONS
from native_ops_pointwise.spec import IF_EQUAL, IF_LESS, NEGATED, TILED_KINDS, Recipe


def cast(words: Words, source: str, result: str, count: int) -> Words:
    return words if source == result else pack(unpack(words, source, count), result)


def evaluate(recipe: Recipe, operands: Sequence[Words], count: int, alpha: Float64) -> Words:
    """The results for `count` elements of each source."""
    if recipe.kind == "copy":
        return cast(operands[0], recipe.sources[0], recipe.result, count)
    if recipe.kind not in TILED_KINDS:
        values = [unpack(*pair, count) for pair in zip(operands, recipe.sources, strict=True)]
        return pack(list(map(_formula(recipe, alpha), *values)), recipe.result)
    a, *others = (
        _as_common(recipe, unpack(words, dtype, count), dtype)
        for words, dtype in zip(operands, recipe.sources, strict=True)
    )
    number = NUMBERS[widened(recipe.common)]
    b = others[0] if others else [number(alpha)] * count  # a number is not cast to a half type
    suffix = f"rn.f{number.width}"
    if recipe.kind == "add":  # aten's compiler fuses its `a + alpha * b`
        scale = number(alpha)
        results = [compute(f"fma.{suffix}", number, scale, y, x) for x, y in zip(a, b, strict=True)]
    else:
        results = [compute(f"{recipe.kind}.{suffix}", number, *x) for x in zip(a, b, strict=True)]
    if recipe.result != recipe.common and ITEMSIZE[recipe.common] == 2:
        results = [convert(result, recipe.common) for result in results]
    return pack(results, recipe.result)


def _formula(recipe: Recipe, alpha: Float64) -> Callable[..., Number]:
    """For one element of each source, which all have one floating-point type but for a mask."""
    if recipe.kind == "compare":
        bits = Int32(alpha)
        less, equal, negated = ((bits & bit) != 0 for bit in (IF_LESS, IF_EQUAL, NEGATED))
        return lambda a, b: select((((a < b) & less) | ((a == b) & equal)) ^ negated, Int32(1), 0)
    if recipe.kind != "where":
        return ACTIVATIONS[recipe.kind]
    if len(recipe.sources) == 3:
        return lambda mask, a, b: select(mask != 0, a, b)
    number = Float32(alpha)
    return lambda mask, x: select(mask != 0, number, x)


def _as_common(recipe: Recipe, values: list[Number], dtype: str) -> list[Number]:
    if dtype != recipe.common and ITEMSIZE[recipe.common] == 2:
        return [convert(Float32(value), recipe.common) for value in values]
    return [NUMBERS[widened(recipe.common)](value) for value in values]
