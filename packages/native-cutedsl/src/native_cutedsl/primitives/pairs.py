"""Float32 arithmetic with its rounding errors kept, for GPUs that are slow at float64.

A pair (high, low) stands for their sum. `high` is what plain arithmetic would give, so infinities
and NaNs follow the usual rules there. `low` means nothing once `high` is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cutlass import Boolean, Float32, cute

from native_cutedsl.primitives.joins import tree
from native_cutedsl.ptx import compute, select

Pair = tuple[Float32, Float32]


def two_sum(a: Float32, b: Float32) -> Pair:
    """Exactly `a + b`, whichever is larger (Knuth's TwoSum)."""
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


def two_product(a: Float32, b: Float32) -> Pair:
    """Exactly `a * b`, unless the error underflows."""
    high = compute("mul.rn.f32", Float32, a, b)  # a plain product may be fused into a later sum
    return high, cute.math.fma(a, b, -high)


def add(a: Pair, b: Pair) -> Pair:
    high, error = two_sum(a[0], b[0])
    return high, error + (a[1] + b[1])


def multiply(a: Pair, b: Pair) -> Pair:
    high, error = two_product(a[0], b[0])
    return high, cute.math.fma(a[0], b[1], cute.math.fma(a[1], b[0], error))


def times(a: Pair, b: Float32) -> Pair:
    high, error = two_product(a[0], b)
    return high, cute.math.fma(a[1], b, error)


def total(values: Sequence[Float32]) -> Pair:
    pairs = [two_sum(a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
    return tree(add, pairs + [(values[-1], Float32(0))] * (len(values) % 2))


def rounded(pair: Pair) -> Float32:
    high, low = pair
    return select(is_finite(low) & (low != 0), high + low, high)  # -0 stays -0


def is_finite(value: Float32) -> Boolean:
    return cute.math.abs(value) < math.inf
