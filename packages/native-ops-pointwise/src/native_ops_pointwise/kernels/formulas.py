"""The arithmetic, in aten's own steps: cast to the common type, widen, compute, and round once."""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32, Float64

from native_core.kit.dtypes import ITEMSIZE, widened
from native_cutedsl.primitives.elements import NUMBERS, Number, convert, pack, unpack
from native_cutedsl.primitives.memory import Words
from native_cutedsl.ptx import compute
from native_ops_pointwise.spec import Recipe


def cast(words: Words, source: str, result: str, count: int) -> Words:
    return words if source == result else pack(unpack(words, source, count), result)


def evaluate(recipe: Recipe, operands: Sequence[Words], count: int, alpha: Float64) -> Words:
    """The results for `count` elements of each source."""
    if recipe.kind == "copy":
        return cast(operands[0], recipe.sources[0], recipe.result, count)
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


def _as_common(recipe: Recipe, values: list[Number], dtype: str) -> list[Number]:
    if dtype != recipe.common and ITEMSIZE[recipe.common] == 2:
        return [convert(Float32(value), recipe.common) for value in values]
    return [NUMBERS[widened(recipe.common)](value) for value in values]
