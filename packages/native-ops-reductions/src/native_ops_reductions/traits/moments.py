"""Variance without cancellation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, cute

from native_cutedsl.primitives import welford
from native_cutedsl.primitives.joins import Fields
from native_ops_reductions.traits.protocol import Index, Trait


class WelfordOps(Trait):
    """The variance or its root. The accumulator is (mean, squared distances from it, count)."""

    nfields = 3

    def __init__(self, correction: Any = 1, take_sqrt: bool = False, acc: Any = Float32) -> None:
        super().__init__(acc)
        self.correction = correction
        self.take_sqrt = take_sqrt

    def init(self) -> Fields:
        return welford.empty(self.acc)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return welford.single(self.acc(val))

    def combine(self, a: Fields, b: Fields) -> Fields:
        # The fields' type chooses the arithmetic, and a subclass's `leaf` may give another.
        return welford.combine(tuple(map(self.acc, a)), tuple(map(self.acc, b)))

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        return welford.tile([self.acc(val) for val in vals])

    def project(self, acc: Fields, n: Any) -> Any:
        variance = welford.variance(acc, self.acc(n) - self.acc(self.correction))
        return cute.math.sqrt(variance) if self.take_sqrt else variance


class VarMeanOps(WelfordOps):
    def project(self, acc: Fields, n: Any) -> Any:
        return super().project(acc, n), acc[0]
