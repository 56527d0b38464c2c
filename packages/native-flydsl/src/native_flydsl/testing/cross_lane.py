"""Moves between lanes: DPP, `ds_swizzle`, the lane reads and writes, and the permlane swaps."""

from typing import Any

import numpy as np

from native_flydsl.testing.faults import Unsupported
from native_flydsl.testing.registers import (
    FIRST_VGPR,
    LANE,
    WORD,
    Bits,
    Instruction,
    Reader,
    Wave,
    refuse,
    scalar_source,
)

OPS = {
    0x142: "v_readfirstlane_b32",
    0x199: "v_permlane16_swap_b32",
    0x19A: "v_permlane32_swap_b32",
    0x289: "v_readlane_b32",
    0x28A: "v_writelane_b32",
}


def decode(opcode: int, destination: int, codes: list[int]) -> Instruction:
    name, source = OPS[opcode], codes[0] - FIRST_VGPR
    if name == "v_writelane_b32":
        value, lane = scalar_source(codes[0], "u"), scalar_source(codes[1], "u")

        def run(wave: Wave) -> None:
            wave.v["u"][destination, lane(wave) & 63] = value(wave) & WORD

    elif "read" in name:
        refuse(name, scalar_source=source < 0)
        lane = (lambda w: w.active.argmax()) if "first" in name else scalar_source(codes[1], "u")

        def run(wave: Wave) -> None:
            wave.s[destination] = int(wave.v["u"][source, lane(wave) & 63])

    else:
        distance = 16 if "16" in name else 32
        lower = LANE[LANE & distance == 0]

        def run(wave: Wave) -> None:
            refuse(name, inactive_lanes=not wave.active.all())
            a, b = wave.v["u"][source], wave.v["u"][destination]
            a[lower], b[lower + distance] = b[lower + distance], a[lower]

    return Instruction(name, 4, run)


def dpp(read: Reader, fields: Bits) -> tuple[Reader, Reader]:
    """The moved operand, and the lanes that write a result.

    A lane whose source is missing or inactive reads 0 under `bound_ctrl`, and otherwise sits out.
    """
    source, exists = _dpp_source(fields[16:8])
    source, bound_ctrl = source & 63, fields[19]
    unmasked = (fields[31:28] >> LANE // 16 & fields[27:24] >> LANE % 16 // 4 & 1).astype(bool)

    def moved(wave: Wave) -> np.ndarray:
        return np.where(wave.active[source] & exists, read(wave)[source], 0)

    def enabled(wave: Wave) -> np.ndarray:
        lanes = wave.active & unmasked
        return lanes if bound_ctrl else lanes & wave.active[source] & exists

    return moved, enabled


def _dpp_source(control: int) -> tuple[np.ndarray, Any]:
    row, column, count = LANE & ~15, LANE & 15, control & 15
    if control < 0x100:
        return _within_quads(control), True
    if count and control >> 4 == 0x10:  # row_shl
        return LANE + count, column + count < 16
    if count and control >> 4 == 0x11:  # row_shr
        return LANE - count, column >= count
    if count and control >> 4 == 0x12:  # row_ror
        return row + (column - count) % 16, True
    others = {
        0x140: (LANE ^ 15, True),  # row_mirror
        0x141: (LANE ^ 7, True),  # row_half_mirror
        0x142: (row - 1, LANE >= 16),  # row_bcast:15
        0x143: (np.full(64, 31), LANE >= 32),  # row_bcast:31
    }
    if control not in others:
        raise Unsupported(f"DPP control {control:#x}")
    return others[control]


def swizzle_source(pattern: Bits) -> np.ndarray:
    """The lane that each lane reads in `ds_swizzle_b32`."""
    if pattern >= 0xC000:
        raise Unsupported("ds_swizzle_b32 in rotate or FFT mode")
    if pattern[15]:
        return _within_quads(pattern[7:0])
    return (LANE & pattern[4:0] | pattern[9:5]) ^ pattern[14:10] | LANE & 32


def _within_quads(picks: int) -> np.ndarray:
    return LANE & ~3 | picks >> 2 * (LANE & 3) & 3
