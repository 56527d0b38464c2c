"""The tensors of a launch as the GPU sees them, and reading a norm's small ones."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.elements import unpack
from native_cutedsl.primitives.memory import Words, load_input, wide
from native_ops_norm.spec import Recipe


class Tensors(NamedTuple):
    """Addresses, which are 0 for what a call does not have."""

    inputs: tuple[Any, ...]
    parameters: tuple[Any, ...]
    """The weight and the bias."""
    mean: Any
    rstd: Any
    result: Any
    partials: Any
    """Scratch for the partial sums of the parameters' gradients, which `totals` adds."""


def word_of(value: float, dtype: str) -> int:
    """A word whose every element is `value`, which each float type holds exactly."""
    if dtype == "float16":
        return int.from_bytes(struct.pack("<e", value) * 2, "little")
    single = struct.pack("<f", value)
    return int.from_bytes(single if dtype == "float32" else single[2:] * 2, "little")


def load_parameter(
    tensors: Tensors, which: int, dtype: str, index: Int32, count: int, where: Boolean | bool = True
) -> Words:
    """`count` elements of the weight (0) or the bias (1). An absent one changes nothing."""
    base, itemsize = tensors.parameters[which], ITEMSIZE[dtype]
    neutral = word_of(1.0 - which, dtype)
    return load_input(base + wide(index) * itemsize, count * itemsize, (base != 0) & where, neutral)


def load_statistics(tensors: Tensors, recipe: Recipe, row: Int32, active: Boolean) -> list[Float32]:
    """The mean and rstd that the forward op saved. They are 0 for a row that is not `active`."""
    dtype = recipe.statistics

    def load(base: Int64) -> Float32:
        words = load_input(base + wide(row) * ITEMSIZE[dtype], ITEMSIZE[dtype], active)
        return unpack(words, dtype, 1)[0]

    return [Float32(0) if recipe.kind == "rms" else load(tensors.mean), load(tensors.rstd)]
