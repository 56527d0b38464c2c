"""Reductions that only ask which elements are zero. NaN is not."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Uint32

from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.ptx import popcount, select
from native_ops_reductions.traits.protocol import Index
from native_ops_reductions.traits.sums import SumOps

_LOW_BITS = 0x7F7F7F7F


class CountNonzeroOps(SumOps):
    def leaf(self, val: Any, idx: Any) -> Fields:
        return self._counted(select(val != 0, Int32(1), 0), 1)

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        flags = [select(val != 0, Int32(1), 0) for val in vals]
        return self._counted(tree(operator.add, flags), len(vals))

    def tile_of_bytes(self, words: Sequence[Any]) -> Fields:
        low = Uint32(_LOW_BITS)
        # Adding 127 carries into the top bit of a byte if any of its lower bits is set.
        counts = [popcount((((word & low) + low) | word) & ~low) for word in words]
        return self._counted(tree(operator.add, counts), 4 * len(words))

    def _counted(self, nonzero: Any, total: int) -> Fields:
        return (self.acc(nonzero),)


class AnyOps(CountNonzeroOps):
    tile, tile_of_bytes = CountNonzeroOps.tile, CountNonzeroOps.tile_of_bytes

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (select(a[0] != 0, a[0], b[0]),)

    def _counted(self, nonzero: Any, total: int) -> Fields:
        return (select(nonzero != 0, self.acc(1), 0),)


class AllOps(CountNonzeroOps):
    tile, tile_of_bytes = CountNonzeroOps.tile, CountNonzeroOps.tile_of_bytes

    def init(self) -> Fields:
        return (self.acc(1),)

    def combine(self, a: Fields, b: Fields) -> Fields:
        return (a[0] * b[0],)

    def _counted(self, nonzero: Any, total: int) -> Fields:
        return (select(nonzero == total, self.acc(1), 0),)
