"""The total order of selection, as unsigned integers.

An *ordinal* is a word that is larger for a better value. Every NaN has the same one, beyond
infinity's, and so have both zeros. A *key* is an ordinal above the complement of an index, so the
keys of a row are distinct and a tie goes to the lower index. No key is 0, which serves as padding.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import flydsl.expr as fx

from native_flydsl.control import Value, intrinsic, umax
from native_flydsl.wave import pair

INDEX_BITS = 18
SPARE_BITS = 32 - INDEX_BITS
"""These sit below the index, not above it, so that a radix select stops before it meets them."""

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000


def key(ordinal: Value, index: Value) -> Value:
    return pair(ordinal, ~(fx.Uint32(index) << SPARE_BITS))


def keys(ordinals: list[Value], first: Value, step: Value) -> list[Value]:
    """The keys at evenly spaced indices, for one subtraction each."""
    low, spacing = fx.Uint32(key(0, first)), fx.Uint32(step) << SPARE_BITS
    return [pair(ordinal, low - spacing * i) for i, ordinal in enumerate(ordinals)]


def index_of(key: Value) -> Value:
    return ~fx.Uint32(key) >> SPARE_BITS


def ordinal_of(key: Value) -> Value:
    return fx.Uint32(key >> 32)


@dataclass(frozen=True)
class Order:
    """The order of float32, float16, bfloat16 or int32 values, which it takes as raw bits."""

    dtype: str
    largest: bool

    @property
    def bits(self) -> Any:
        """The FlyDSL type that carries an element."""
        return fx.Uint16 if self.dtype in ("float16", "bfloat16") else fx.Uint32

    def ordinal(self, element: Value) -> Value:
        return self._ordinal(self._widen(element))

    def ordinals(self, words: list[Value]) -> list[Value]:
        """The ordinal of each element that is packed in `words`."""
        return [self.ordinal(element) for element in self._unpack(words)]

    def best(self, words: list[Value]) -> Value:
        """The largest of `ordinals(words)`."""
        if self.dtype == "int32" or not self.largest:
            return reduce(umax, self.ordinals(words))
        # IEEE 754 `maximum` propagates NaN, so it agrees with the order, and only its result needs
        # an ordinal. gfx950 takes it of three values in one instruction.
        floats = (self._widen(element).bitcast(fx.Float32) for element in self._unpack(words))
        best = reduce(lambda a, b: intrinsic("maximum", fx.Float32, a, b), floats)
        return self._ordinal(best.bitcast(fx.Uint32))

    def _unpack(self, words: list[Value]) -> list[Value]:
        width = self.bits.width
        return [self.bits(word >> shift) for word in words for shift in range(0, 32, width)]

    def _widen(self, element: Value) -> Value:
        """The bits of the equal float32 or int32."""
        if self.dtype == "float16":
            return fx.Float32(element.bitcast(fx.Float16)).bitcast(fx.Uint32)
        return fx.Uint32(element) << 16 if self.dtype == "bfloat16" else element

    def _ordinal(self, word: Value) -> Value:
        sign = fx.Uint32(_SIGN)
        if self.dtype == "int32":
            rising = word ^ sign
        else:
            # Set a positive number's sign bit, and negate a negative one's bits: -0 lands on +0.
            negative = fx.Uint32(fx.Int32(word) >> 31)
            number = (word ^ (negative | sign)) - negative
            is_nan = (word & (_SIGN - 1)) > _INFINITY
            rising = is_nan.select(fx.Uint32(_SIGN + _INFINITY + 1), number)
        return rising if self.largest else ~rising
