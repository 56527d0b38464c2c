"""torch's total order on the elements of a tensor, as unsigned keys.

An element has three forms. *Bits* are as in memory. A *value* is widened to `Float32` or `Int32`,
and is what hot loops compare. A *key* is a `Uint32` that is larger for a better element and equal
exactly for ties: every NaN is one key beyond +inf, and -0 has the key of +0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from cutlass import Boolean, Float32, Int32, Uint32, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.elements import Number, widen
from native_cutedsl.ptx import compute, emit, reinterpret

# A float's key is the leading bits of its float32 form.
_KEY_BITS = {
    "float32": 32,
    "bfloat16": 16,
    "float16": 19,
    "int32": 32,
    "int16": 16,
    "int8": 8,
    "uint8": 8,
}
_NAN_AND_MINUS_INF = {
    "float32": (0x7FFFFFFF, 0xFF800000),
    "bfloat16": (0x7FFF, 0xFF80),
    "float16": (0x7FFF, 0xFC00),
}
_PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}
_SIGN = 1 << 31


def maximum(a: Number, b: Number) -> Number:
    """The larger of two numbers of one type. NaN wins, here and in `minimum`, as in aten."""
    if type(a) is Float32:  # the DSL's own takes four instructions
        return compute("max.NaN.f32", Float32, a, b)
    return cute.math.max(a, b, propagate_nan=True)


def minimum(a: Number, b: Number) -> Number:
    if type(a) is Float32:
        return compute("min.NaN.f32", Float32, a, b)
    return cute.math.min(a, b, propagate_nan=True)


@dataclass(frozen=True)
class Order:
    dtype: str
    largest: bool

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def key_bits(self) -> int:
        return _KEY_BITS[self.dtype]

    @property
    def is_float(self) -> bool:
        return self.dtype in _NAN_AND_MINUS_INF

    @property
    def worst_word(self) -> int:
        """A word full of the element that nothing ranks below."""
        bits = 8 * self.itemsize
        if self.is_float:
            worst = _NAN_AND_MINUS_INF[self.dtype][self.largest]
        else:
            worst = (0 if self.largest else (1 << bits) - 1) ^ self._bias
        return sum(worst << shift for shift in range(0, 32, bits))

    def value(self, word: Uint32, slot: int = 0) -> Number:
        """Element `slot` of a packed word."""
        return widen(word, self.dtype, slot)

    def values(self, words: Sequence[Uint32]) -> list[Number]:
        return [self.value(word, slot) for word in words for slot in range(4 // self.itemsize)]

    def better(self, a: Number, b: Number) -> Number:
        return compute(f"{self._extreme}.{'f32' if self.is_float else 's32'}", type(a), a, b)

    def best(self, words: Sequence[Uint32]) -> Number:
        """The best value in packed words."""
        if self.dtype in _PAIRS:
            opcode = f"{self._extreme}.{_PAIRS[self.dtype]}"
            words = [reduce(lambda a, b: compute(opcode, Uint32, a, b), words)]
        return reduce(self.better, self.values(words))

    def may_reach(self, value: Number, threshold: Number) -> Boolean:
        """True if `value` is at least as good as the value `threshold`, and also if either is
        NaN."""
        test = ("ge" if self.largest else "le") + ("u.f32" if self.is_float else ".s32")
        return compute(f"setp.{test}", Boolean, value, threshold)

    def key(self, value: Number) -> Uint32:
        if self.is_float:
            # Adding +0 turns -0 into +0, and `max.NaN` returns the one canonical NaN.
            text = "add.rn.f32 $0, $1, 0f00000000; max.NaN.f32 $0, $0, 0fFF800000;"
            bits = reinterpret(emit(text, [Float32], value, effects=False)[0], Int32)
            key = Uint32(bits ^ (bits >> 31 | -_SIGN)) >> (32 - self.key_bits)
        else:
            key = Uint32(value) + Uint32(self._bias)
        return key ^ Uint32(self._flip)

    def value_of(self, key: Uint32) -> Number:
        """A value that has this key."""
        key = key ^ Uint32(self._flip)
        if not self.is_float:
            return Int32(key - Uint32(self._bias))
        dropped = 32 - self.key_bits
        bits = Int32(key << dropped)
        return reinterpret((bits ^ (~bits >> 31 | -_SIGN)) & (-1 << dropped), Float32)

    def bits_of(self, key: Uint32) -> Uint32:
        """The element that has this key, unless the key `is_shared`."""
        value = self.value_of(key)
        if self.dtype == "float16":
            return compute("cvt.rn.f16x2.f32", Uint32, value, value)
        return reinterpret(value, Uint32) >> (16 if self.dtype == "bfloat16" else 0)

    def is_shared(self, key: Uint32) -> Boolean:
        """Whether elements with different bits have this key: zeros and NaNs."""
        if not self.is_float:
            return Boolean(False)
        return compute("setp.equ.f32", Boolean, self.value_of(key), Float32(0))

    @property
    def _extreme(self) -> str:
        """NaN is the largest element: `max.NaN` keeps it, and plain `min` drops it."""
        if not self.largest:
            return "min"
        return "max.NaN" if self.is_float else "max"

    @property
    def _bias(self) -> int:
        return 0 if self.dtype == "uint8" else 1 << (self.key_bits - 1)

    @property
    def _flip(self) -> int:
        return 0 if self.largest else (1 << self.key_bits) - 1
