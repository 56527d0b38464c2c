"""Largest and smallest elements, and where they are. NaN wins both ways, as in aten."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.order import maximum, minimum
from native_cutedsl.ptx import select
from native_ops_reductions.traits.protocol import Index, Trait


def _lowest(dtype: Any) -> Any:
    return dtype(-math.inf if dtype.is_float else -(2 ** (dtype.width - 1)))


def _highest(dtype: Any) -> Any:
    return dtype(math.inf if dtype.is_float else 2 ** (dtype.width - 1) - 1)


class AMaxOps(Trait):
    def init(self) -> Fields:
        return (_lowest(self.acc),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (maximum(a[0], b[0]),)


class AMinOps(Trait):
    def init(self) -> Fields:
        return (_highest(self.acc),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (minimum(a[0], b[0]),)


class AbsMaxOps(AMaxOps):
    def init(self) -> Fields:
        return (self.acc(0),)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return (cute.math.abs(self.acc(val)),)


class AbsMinOps(AMinOps):
    def leaf(self, val: Any, idx: Any) -> Fields:
        return (cute.math.abs(self.acc(val)),)


class AMinMaxOps(Trait):
    nfields = 2

    def init(self) -> Fields:
        return _highest(self.acc), _lowest(self.acc)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return self.acc(val), self.acc(val)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return minimum(a[0], b[0]), maximum(a[1], b[1])

    def project(self, acc: Fields, n: Any) -> Any:
        return acc


class ArgMaxOps(Trait):
    """The accumulator is (value, index). Among equal values the lowest index wins."""

    nfields = 2

    def __init__(self, acc: Any = Float32, idx: Any = Int32) -> None:
        super().__init__(acc)
        self.idx = idx

    @property
    def fdtypes(self) -> tuple[Any, ...]:
        return self.acc, self.idx

    def init(self) -> Fields:
        return _lowest(self.acc), _highest(self.idx)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return self.acc(val), self.idx(idx)

    def combine(self, a: Fields, b: Fields) -> Fields:
        b_wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return select(b_wins, b[0], a[0]), select(b_wins, b[1], a[1])

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        """The order is known here, so no indices are compared and only the winner's is computed."""

        def first_best(early: Fields, late: Fields) -> Fields:
            late_wins = self._beats(late[0], early[0])
            return select(late_wins, late[0], early[0]), select(late_wins, late[1], early[1])

        best, position = tree(first_best, [(self.acc(v), Int32(k)) for k, v in enumerate(vals)])
        return self.leaf(best, index(position))

    def project(self, acc: Fields, n: Any) -> Any:
        return acc[1]

    def _beats(self, x: Any, y: Any) -> Any:
        return ~(x <= y) & (y == y)


class ArgMinOps(ArgMaxOps):
    def init(self) -> Fields:
        return _highest(self.acc), _highest(self.idx)

    def _beats(self, x: Any, y: Any) -> Any:
        return ~(x >= y) & (y == y)


class MaxDimOps(ArgMaxOps):
    def project(self, acc: Fields, n: Any) -> Any:
        return acc


class MinDimOps(ArgMinOps):
    def project(self, acc: Fields, n: Any) -> Any:
        return acc
