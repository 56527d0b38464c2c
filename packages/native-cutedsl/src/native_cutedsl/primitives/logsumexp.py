"""The logarithm of a sum of exponentials in one pass, without overflow.

The accumulator (peak, total) stands for exp(peak) * total. Both are `Float32`, or both `Float64`.
Where the peak is not finite, the total means nothing, and the result is the peak.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from cutlass import Float32, cute

from native_cutedsl.primitives.elements import Number, NumberType
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.order import maximum
from native_cutedsl.ptx import select


def empty(number: NumberType) -> Fields:
    return number(-math.inf), number(0)


def single(value: Number) -> Fields:
    return value, type(value)(1)


def tile(values: Sequence[Number]) -> Fields:
    peak = tree(maximum, values)
    return peak, tree(operator.add, exponentials(values, peak))


def combine(a: Fields, b: Fields) -> Fields:
    peak = maximum(a[0], b[0])
    scale_a, scale_b = exponentials([a[0], b[0]], peak)
    return peak, a[1] * scale_a + b[1] * scale_b


def result(acc: Fields) -> Number:
    return acc[0] + cute.math.log(acc[1])


def exponentials(values: Sequence[Number], peak: Number) -> list[Number]:
    """exp(value - peak) for each value. In `Float32` it is approximate, and never subnormal."""
    # Subtracting an infinite peak would turn a row of -inf, or one that holds +inf, into NaN.
    shift = select(cute.math.abs(peak) < math.inf, peak, 0)
    if type(peak) is Float32:
        powers = [(value - shift) * math.log2(math.e) for value in values]
        return [cute.math.exp2(power, approx=True, ftz=True) for power in powers]
    return [cute.math.exp(value - shift) for value in values]
