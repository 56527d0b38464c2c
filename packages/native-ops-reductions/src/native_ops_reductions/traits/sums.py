"""Sums and products of transformed elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, cute

from native_cutedsl.primitives import logsumexp
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.ptx import select
from native_ops_reductions.traits.protocol import Index, Trait


class SumOps(Trait):
    def init(self) -> Fields:
        return (self.acc(0),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (a[0] + b[0],)


class MeanOps(SumOps):
    #: A power of two that keeps the sum from overflowing. Down to 2**-16 it is exact on bfloat16.
    scale = 1.0

    def __init__(self, acc: Any = Float32, scale: float = 1.0) -> None:
        super().__init__(acc)
        self.scale = scale

    def leaf(self, val: Any, idx: Any) -> Fields:
        return (self._scaled(val),)

    def project(self, acc: Fields, n: Any) -> Any:
        return acc[0] / self._scaled(n)

    def _scaled(self, number: Any) -> Any:
        return self.acc(number) if self.scale == 1 else self.acc(number) * self.scale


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
        return logsumexp.empty(self.acc)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return logsumexp.single(self.acc(val))

    def combine(self, a: Fields, b: Fields) -> Fields:
        # The fields' type chooses the arithmetic, and a subclass's `leaf` may give another.
        return logsumexp.combine(tuple(map(self.acc, a)), tuple(map(self.acc, b)))

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        return logsumexp.tile([self.acc(val) for val in vals])

    def project(self, acc: Fields, n: Any) -> Any:
        return logsumexp.result(acc)
