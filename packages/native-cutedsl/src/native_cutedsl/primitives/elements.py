"""Between numbers in registers and the 32-bit words that memory holds. Types are torch's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Float64, Int32, Int64, Uint32

from native_core.kit.dtypes import FLOATS, ITEMSIZE, widened
from native_cutedsl.primitives.memory import Load, Pointer, Store, Where, Words
from native_cutedsl.ptx import compute, emit, join, reinterpret, select, smaller, split

Number = Any
"""A CuTe number, such as a `Float32`."""

NumberType = Any
"""`Float32`, `Float64`, `Int32` or `Int64`: the types in which registers hold elements."""

NUMBERS = {"float32": Float32, "float64": Float64, "int32": Int32, "int64": Int64}
NAMES = {number: name for name, number in NUMBERS.items()}

_ROUND_PAIR = {"float16": "cvt.rn.f16x2.f32", "bfloat16": "cvt.rn.bf16x2.f32"}


def widen(word: Uint32, dtype: str, slot: int = 0) -> Number:
    """Element `slot` of a word of floats or integers, as a `Float32` or an `Int32`."""
    if dtype == "float16":
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{slot}; }}"
        return emit(text, [Float32], word, effects=False)[0]
    if dtype == "bfloat16":
        word = word & Uint32(0xFFFF0000) if slot else word << 16
    if dtype in FLOATS:
        return reinterpret(word, Float32)
    if ITEMSIZE[dtype] == 4:
        return Int32(word)
    bits = 8 * ITEMSIZE[dtype]
    return compute("bfe.u32" if dtype == "uint8" else "bfe.s32", Int32, word, slot * bits, bits)


def unpack(words: Sequence[Uint32], dtype: str, count: int) -> list[Number]:
    """The first `count` elements of `words`, widened."""
    if ITEMSIZE[dtype] == 8:
        pairs = [join(*words[2 * i : 2 * i + 2]) for i in range(count)]
        return [reinterpret(pair, NUMBERS[dtype]) for pair in pairs]
    if dtype == "bool":  # any byte but zero is true, as in aten
        return [smaller(byte, 1) for byte in unpack(words, "uint8", count)]
    per_word = 4 // ITEMSIZE[dtype]
    return [widen(words[i // per_word], dtype, i % per_word) for i in range(count)]


def pack(values: Sequence[Number], dtype: str) -> Words:
    """`values` converted to `dtype`, side by side."""
    if dtype == "bool":
        values = [select(value != 0, Int32(1), 0) for value in values]
    values = [NUMBERS[widened(dtype)](value) for value in values]
    if ITEMSIZE[dtype] == 8:
        return [word for value in values for word in split(value)]
    if ITEMSIZE[dtype] == 4:
        return [reinterpret(value, Uint32) for value in values]
    per_word, bits = 4 // ITEMSIZE[dtype], 8 * ITEMSIZE[dtype]
    groups = [values[i : i + per_word] for i in range(0, len(values), per_word)]
    if dtype in FLOATS:
        return [compute(_ROUND_PAIR[dtype], Uint32, group[-1], group[0]) for group in groups]
    masked = [[Uint32(value) & (1 << bits) - 1 for value in group] for group in groups]
    return [sum(value << bits * k for k, value in enumerate(group)) for group in masked]


def convert(value: Number, dtype: str) -> Number:
    """`value` rounded to the float type `dtype`, and widened again."""
    return unpack(pack([value], dtype), dtype, 1)[0]


def put(
    store: Store, address: Pointer, values: Sequence[Number], dtype: str, where: Where = None
) -> None:
    """Store `values` side by side, at an address aligned to their total size or to 16 bytes."""
    words, nbytes = pack(values, dtype), min(len(values) * ITEMSIZE[dtype], 16)
    for i in range(0, len(words), 4):
        store(address + 4 * i, words[i : i + 4], where, nbytes)


def get(load: Load, address: Pointer, number: NumberType, where: Where = None) -> Number:
    """Load one `number`, such as a Float32."""
    return unpack(load(address, number.width // 8, where), NAMES[number], 1)[0]
