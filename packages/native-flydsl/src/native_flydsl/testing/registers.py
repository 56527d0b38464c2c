"""The state of a wave, and how an instruction's fields name parts of it.

Operand types are letters. Integers: `u`, `i` have 32 bits, `U`, `I` 64, `w`, `s` 16, `b`, `c` 8,
the unsigned first. Floats: `f` has 32 bits and `h` 16. `m` is a lane mask, in two scalar registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from native_flydsl.testing.faults import Unsupported
from native_flydsl.testing.memory import GlobalMemory, Lds

LANE = np.arange(64)
VCC, EXEC, LITERAL, FIRST_VGPR = 106, 126, 255, 256
WORD = 0xFFFF_FFFF
DTYPES = dict(
    zip("uiUIwsbcfh", map(np.dtype, "u4 i4 u8 i8 u2 i2 u1 i1 f4 f2".split()), strict=True)
)
UNSIGNED = {1: "b", 2: "w", 4: "u", 8: "U"}

_FLOAT_CONSTANTS = (0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 1 / (2 * math.pi))


class Wave:
    """Registers start as noise, so that a kernel which relies on them gives wrong answers."""

    def __init__(
        self, index: int, vgprs: int, memory: GlobalMemory, lds: Lds, noise: np.random.Generator
    ) -> None:
        self.index, self.memory, self.lds = index, memory, lds
        self.pc = 0
        self.scc = False
        self.s: list[int] = noise.integers(0, WORD, 128).tolist()
        self.bytes = noise.integers(0, 2**64, (64, vgprs // 2), np.uint64).view(np.uint8)
        """The vector registers, by lane."""
        self.v = {letter: self.bytes.view(dtype).T for letter, dtype in DTYPES.items()}
        """The same, by type: `v["u"][3]` is v3, and `v["w"][7]` is its upper half."""

    def pair(self, first: int) -> int:
        return self.s[first] | self.s[first + 1] << 32

    def set_pair(self, first: int, value: int) -> None:
        self.s[first : first + 2] = value & WORD, value >> 32 & WORD

    @property
    def active(self) -> np.ndarray:
        return lanes_of(self.s[EXEC] | self.s[EXEC + 1] << 32)


Reader = Callable[[Wave], Any]


class Instruction(NamedTuple):
    name: str
    size: int
    run: Callable[[Wave], str | None]
    """Returns "barrier" or "end" to stop the wave. `Wave.pc` is already past the instruction."""


class Bits(int):
    """An instruction's first 64 bits. `bits[high:low]` is inclusive, as in AMD's manual."""

    def __getitem__(self, field: slice | int) -> int:
        high, low = (field.start, field.stop) if isinstance(field, slice) else (field, field)
        return int(self >> low & (2 << high - low) - 1)


def look_up(table: dict[int, Any], encoding: str, opcode: int) -> Any:
    if opcode not in table:
        raise Unsupported(f"unknown {encoding} opcode {opcode:#x}")
    return table[opcode]


def refuse(name: str, **modifiers: int) -> None:
    if used := [modifier for modifier, value in modifiers.items() if value]:
        raise Unsupported(f"{name} with {', '.join(used)}")


def signed(value: int, width: int) -> int:
    sign = 1 << width - 1
    return (value & 2 * sign - 1 ^ sign) - sign


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> np.ndarray:
    return np.unpackbits(np.array([mask], "<u8").view(np.uint8), bitorder="little").view(bool)


def mask_of(lanes: np.ndarray) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def scalar_source(code: int, letter: str, literal: int = 0) -> Reader:
    """Reads a scalar register or a constant as a Python integer, which may have extra bits."""
    size = DTYPES[letter].itemsize
    if code < 128:
        return (lambda wave: wave.pair(code)) if size == 8 else (lambda wave: wave.s[code])
    if code <= 208:
        value = code - 128 if code <= 192 else 192 - code
    elif 240 <= code <= 248 and (size >= 4 or letter == "h"):
        value = int(np.array(_FLOAT_CONSTANTS[code - 240], f"f{size}").view(f"u{size}"))
    elif code == LITERAL:
        value = signed(literal, 32) if letter == "I" else literal
    else:
        raise Unsupported(f"operand {code}")
    return lambda wave: value


def vector_source(code: int, letter: str, literal: int = 0, part: int = 0) -> Reader:
    """Reads any operand as a NumPy array or scalar: element `part` of it, if it is packed."""
    if letter == "m":
        mask = scalar_source(code, "U")
        return lambda wave: lanes_of(mask(wave) & 2**64 - 1)
    dtype = DTYPES[letter]
    if code >= FIRST_VGPR:
        row = (code - FIRST_VGPR) * 4 // dtype.itemsize + part
        return lambda wave: wave.v[letter][row]
    width = 8 * dtype.itemsize
    if code < 128 and part * width == 32:
        code, part = code + 1, 0
    read, unsigned = scalar_source(code, letter, literal), DTYPES[UNSIGNED[dtype.itemsize]].type
    shift, ones = part * width, (1 << width) - 1
    if code >= 128:
        constant = unsigned(read(None) >> shift & ones).view(dtype)  # type: ignore[arg-type]
        return lambda wave: constant
    return lambda wave: unsigned(read(wave) >> shift & ones).view(dtype)
