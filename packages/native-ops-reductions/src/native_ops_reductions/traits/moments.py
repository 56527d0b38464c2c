"""Variance without cancellation."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, cute

from native_cutedsl.ptx import select
from native_ops_reductions.traits.protocol import Fields, Index, Trait, tree


class WelfordOps(Trait):
    """The variance or its root. The accumulator is (mean, squared distances from it, count)."""

    nfields = 3

    def __init__(self, correction: Any = 1, take_sqrt: bool = False, acc: Any = Float32) -> None:
        super().__init__(acc)
        self.correction = correction
        self.take_sqrt = take_sqrt

    def init(self) -> Fields:
        return self.acc(0), self.acc(0), self.acc(0)

    def leaf(self, val: Any, idx: Any) -> Fields:
        val = self.acc(val)
        return val, val - val, self.acc(1)  # an infinite element makes the variance NaN

    def combine(self, a: Fields, b: Fields) -> Fields:
        (mean_a, m2_a, count_a), (mean_b, m2_b, count_b) = a, b
        count = count_a + count_b
        share_b = count_b * self._reciprocal(count)
        delta = mean_b - mean_a
        step = delta * share_b
        both = (count_a != 0) & (count_b != 0)
        # The empty accumulator is all zeros, so a plain sum gives the other side exactly.
        mean = mean_a + select(both, step, mean_b)
        return mean, m2_a + m2_b + select(both, delta * step * count_a, 0), count

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        """Two passes over registers, in place of a division per element."""
        if len(vals).bit_count() > 1:  # the mean of equal values is exact only for powers of two
            return super().tile(vals, index)
        vals = [self.acc(val) for val in vals]
        mean = tree(operator.add, [val * (1 / len(vals)) for val in vals])
        distances = [val - mean for val in vals]
        m2 = distances[0] * distances[0]
        for distance in distances[1:]:
            m2 = cute.math.fma(distance, distance, m2)
        return mean, m2, self.acc(len(vals))

    def project(self, acc: Fields, n: Any) -> Any:
        freedom = self.acc(n) - self.acc(self.correction)
        variance = acc[1] / select(freedom > 0, freedom, 0)
        return cute.math.sqrt(variance) if self.take_sqrt else variance

    def _reciprocal(self, count: Any) -> Any:
        if self.acc is Float32:  # one instruction, and good to an ulp
            return cute.math.rcp(count, approx=True, ftz=True)
        return 1 / select(count == 0, 1, count)  # a division with a zero in it takes a slow path


class VarMeanOps(WelfordOps):
    def project(self, acc: Fields, n: Any) -> Any:
        return super().project(acc, n), acc[0]
