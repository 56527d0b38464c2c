"""Traits that are one op or another, as a flag says at each launch. `plan/sharing.py` chooses
them."""

from __future__ import annotations

from typing import Any

from cutlass import Int32, cute

from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import when
from native_cutedsl.ptx import select
from native_ops_reductions.traits.counts import CountNonzeroOps
from native_ops_reductions.traits.moments import VarMeanOps
from native_ops_reductions.traits.protocol import Trait
from native_ops_reductions.traits.sums import NormOps, SumOps


class Flagged(Trait):
    flag: Any
    """A run-time `Boolean`, which is set for the second op of the class's name."""


class SumOrMean(SumOps, Flagged):
    def project(self, acc: Fields, n: Any) -> Any:
        return when(self.flag, lambda total: total / self.acc(n), acc[0])


class VarOrStd(VarMeanOps, Flagged):
    """The mean is its second result."""

    def project(self, acc: Fields, n: Any) -> Any:
        variance, mean = super().project(acc, n)
        return when(self.flag, cute.math.sqrt, variance), mean


class Norm3Or4(NormOps, Flagged):
    def leaf(self, val: Any, idx: Any) -> Fields:
        square = val * val
        return (self.acc(square * select(self.flag, square, cute.math.abs(val))),)

    def project(self, acc: Fields, n: Any) -> Any:
        return cute.math.pow(acc[0], select(self.flag, self.acc(1 / 4), 1 / 3))


class AnyOrAll(CountNonzeroOps, Flagged):
    """The count is its first result."""

    def project(self, acc: Fields, n: Any) -> Any:
        needed = select(self.flag, self.acc(n), 1)
        return acc[0], select(acc[0] >= needed, Int32(1), 0)
