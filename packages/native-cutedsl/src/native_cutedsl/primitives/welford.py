"""Mean and variance in one pass, without cancellation.

The accumulator is (mean, sum of squared distances from it, count), all `Float32` or all `Float64`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from cutlass import Float32, cute

from native_cutedsl.primitives.elements import Number, NumberType
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.ptx import select


def empty(number: NumberType) -> Fields:
    return number(0), number(0), number(0)


def single(value: Number) -> Fields:
    return value, value - value, type(value)(1)  # an infinite element makes the variance NaN


def tile(values: Sequence[Number]) -> Fields:
    """Two passes over registers, in place of a division per element."""
    if len(values).bit_count() > 1:  # the mean of equal values is exact only for powers of two
        return tree(combine, [single(value) for value in values])
    mean = tree(operator.add, [value * (1 / len(values)) for value in values])
    distances = [value - mean for value in values]
    m2 = distances[0] * distances[0]
    for distance in distances[1:]:
        m2 = cute.math.fma(distance, distance, m2)
    return mean, m2, type(values[0])(len(values))


def combine(a: Fields, b: Fields) -> Fields:
    (mean_a, m2_a, count_a), (mean_b, m2_b, count_b) = a, b
    count = count_a + count_b
    share_b = count_b * _reciprocal(count)
    delta = mean_b - mean_a
    step = delta * share_b
    both = (count_a != 0) & (count_b != 0)
    # The empty accumulator is all zeros, so a plain sum gives the other side exactly.
    mean = mean_a + select(both, step, mean_b)
    return mean, m2_a + m2_b + select(both, delta * step * count_a, 0), count


def variance(acc: Fields, freedom: Number) -> Number:
    """For `freedom` degrees of freedom: the count, less any correction. Fewer than 0 count as 0."""
    return acc[1] / select(freedom > 0, freedom, 0)


def _reciprocal(count: Number) -> Number:
    if type(count) is Float32:  # one instruction, and good to an ulp
        return cute.math.rcp(count, approx=True, ftz=True)
    return 1 / select(count == 0, 1, count)  # a division with a zero in it takes a slow path
