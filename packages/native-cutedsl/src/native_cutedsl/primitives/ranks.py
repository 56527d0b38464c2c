"""A row's elements as *rank keys*, which order them as a stable sort does.

A rank key is 64 bits, with the element's key in the high word and its inverted index in the low
one. They are distinct and never 0, so ties need no special case, and neither atomics nor the order
of visits can change a result. The index is aligned to the top of its word, so that a histogram over
a range of rank keys also spreads out a run of ties.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from cutlass import Boolean, Int32, Uint32, Uint64

from native_cutedsl import ptx
from native_cutedsl.primitives.elements import Number
from native_cutedsl.primitives.memory import Words
from native_cutedsl.primitives.order import Order
from native_cutedsl.primitives.row import RowWalk


@dataclass(frozen=True)
class RankedRow(RowWalk):
    """A row with an `Int32` length, of a dtype that `Order` knows."""

    order: Order
    index_shift: Int32

    @staticmethod
    def of(row: RowWalk, largest: bool, slack: Int32 = 0) -> RankedRow:
        """Indices up to `slack` beyond the row's end get rank keys too, for padding's sake."""
        shift = ptx.leading_zeros(row.n + slack)
        return RankedRow(**vars(row), order=Order(row.dtype, largest), index_shift=shift)

    def key(self, element: Words) -> Uint32:
        return self.order.key(self.value(element))

    def keys(self, words: Words) -> list[Uint32]:
        """The keys of one or more vectors."""
        if self.strided:
            return [self.key(element) for element in self.strided_elements(words)]
        return [self.order.key(value) for value in self.values(words)]

    def best(self, words: Words) -> Number:
        """The best value in one or more vectors."""
        if self.strided:
            return reduce(self.order.better, map(self.value, self.strided_elements(words)))
        return self.order.best(words)

    def load_ragged(self, position: Int32) -> tuple[Uint32, Int32, Boolean]:
        """The key and index of the `position`-th ragged element, and whether it exists."""
        index = self.ragged_index(position)
        exists = index < self.n
        return self.key(self.load_element(index, exists)), index, exists

    def rank_key(self, key: Uint32, index: Int32) -> Uint64:
        return ptx.join(~(index << self.index_shift), key)

    def rank_keys(self, keys: list[Uint32], first: Int32, step: Int32 = 1) -> list[Uint64]:
        """For indices `first`, `first + step`..., at one subtraction each."""
        low, unit = ~(first << self.index_shift), Int32(step) << self.index_shift
        return [ptx.join(low - i * unit, key) for i, key in enumerate(keys)]

    def key_and_index(self, rank_key: Uint64) -> tuple[Uint32, Int32]:
        low, key = ptx.split(rank_key)
        return key, Int32(~low >> Uint32(self.index_shift))

    def bits(self, key: Uint32, index: Int32, where: Boolean) -> Uint32:
        """An element, in a word's low bytes. Only zeros and NaNs, which share keys, are reread."""
        bits = self.order.bits_of(key)
        if self.order.is_float:
            (bits,) = self.load_element(index, where & self.order.is_shared(key), bits)
        return bits
