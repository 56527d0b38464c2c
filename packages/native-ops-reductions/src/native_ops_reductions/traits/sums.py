"""Sums and products of transformed elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, cute

from native_cutedsl.ptx import select
from native_ops_reductions.traits.extrema import maximum
from native_ops_reductions.traits.protocol import Fields, Index, Trait, tree


class SumOps(Trait):
    def init(self) -> Fields:
        return (self.acc(0),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (a[0] + b[0],)


class MeanOps(SumOps):
    def project(self, acc: Fields, n: Any) -> Any:
        return acc[0] / self.acc(n)


class NanSumOps(SumOps):
    def leaf(self, val: Any, idx: Any) -> Fields:
        return (self.acc(select(val == val, val, 0)),)


class NormOps(SumOps):
    """The `p`-norm. A `p` that is a CuTe number shares one kernel between all orders.

    Powers are taken in the element's own type, so they overflow where aten's do.
    """

    def __init__(self, p: Any = 2, acc: Any = Float32) -> None:
        if isinstance(p, float) and math.isinf(p):
            raise ValueError("the norms of infinite order are AbsMaxOps and AbsMinOps")
        super().__init__(acc)
        self.p = p

    def _is(self, *orders: int) -> bool:
        return isinstance(self.p, int | float) and self.p in orders

    def leaf(self, val: Any, idx: Any) -> Fields:
        if self._is(0):
            return (select(val != 0, self.acc(1), 0),)
        if not type(val).is_float:
            val = self.acc(val)
        size = val if self._is(2, 4) else cute.math.abs(val)
        if self._is(1, 2, 3, 4):
            return (self.acc(tree(operator.mul, [size] * int(self.p))),)
        return (self.acc(cute.math.pow(size, type(val)(self.p))),)

    def project(self, acc: Fields, n: Any) -> Any:
        if self._is(0, 1):
            return acc[0]
        if self._is(2):
            return cute.math.sqrt(acc[0])
        return cute.math.pow(acc[0], self.acc(1) / self.acc(self.p))


class ProdOps(Trait):
    def init(self) -> Fields:
        return (self.acc(1),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (a[0] * b[0],)


class LogSumExpOps(Trait):
    """One pass. The accumulator (peak, total) stands for exp(peak) * total."""

    nfields = 2

    def init(self) -> Fields:
        return self.acc(-math.inf), self.acc(0)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return self.acc(val), self.acc(1)

    def combine(self, a: Fields, b: Fields) -> Fields:
        peak, (scale_a, scale_b) = self._scaled([a[0], b[0]])
        return peak, a[1] * scale_a + b[1] * scale_b

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        peak, terms = self._scaled([self.acc(val) for val in vals])
        return peak, tree(operator.add, terms)

    def project(self, acc: Fields, n: Any) -> Any:
        return acc[0] + cute.math.log(acc[1])

    def _scaled(self, vals: list[Any]) -> tuple[Any, list[Any]]:
        """The largest value, and the exponential of each one's distance from it."""
        peak = tree(maximum, vals)
        # Subtracting an infinite peak would turn a row of -inf, or one that holds +inf, into NaN.
        shift = select(cute.math.abs(peak) < math.inf, peak, 0)
        if self.acc is Float32:
            powers = [(val - shift) * math.log2(math.e) for val in vals]
            return peak, [cute.math.exp2(power, approx=True, ftz=True) for power in powers]
        return peak, [cute.math.exp(val - shift) for val in vals]
