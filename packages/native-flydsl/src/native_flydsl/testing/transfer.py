"""Loads, stores and LDS atomics: the SMEM, DS, GLOBAL and MUBUF encodings."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from native_flydsl.testing.cross_lane import swizzle_source
from native_flydsl.testing.registers import (
    WORD,
    Bits,
    Instruction,
    Wave,
    look_up,
    refuse,
    scalar_source,
    signed,
)

SMEM = {0: "dword", 1: "dwordx2", 2: "dwordx4", 3: "dwordx8", 4: "dwordx16"}
MEMORY = {  # GLOBAL and MUBUF: the name without its prefix, and the bytes that a lane moves
    0x10: ("load_ubyte", 1),
    0x11: ("load_sbyte", 1),
    0x12: ("load_ushort", 2),
    0x13: ("load_sshort", 2),
    0x14: ("load_dword", 4),
    0x15: ("load_dwordx2", 8),
    0x16: ("load_dwordx3", 12),
    0x17: ("load_dwordx4", 16),
    0x18: ("store_byte", 1),
    0x1A: ("store_short", 2),
    0x1C: ("store_dword", 4),
    0x1D: ("store_dwordx2", 8),
    0x1E: ("store_dwordx3", 12),
    0x1F: ("store_dwordx4", 16),
}


class LdsOp(NamedTuple):
    name: str
    size: int
    pair_unit: int = 0
    """If there are two accesses, the bytes that each of their offsets counts."""


DS = {
    0x0D: LdsOp("ds_write_b32", 4),
    0x0E: LdsOp("ds_write2_b32", 4, 4),
    0x0F: LdsOp("ds_write2st64_b32", 4, 256),
    0x1E: LdsOp("ds_write_b8", 1),
    0x1F: LdsOp("ds_write_b16", 2),
    0x36: LdsOp("ds_read_b32", 4),
    0x37: LdsOp("ds_read2_b32", 4, 4),
    0x38: LdsOp("ds_read2st64_b32", 4, 256),
    0x3A: LdsOp("ds_read_u8", 1),
    0x3C: LdsOp("ds_read_u16", 2),
    0x4D: LdsOp("ds_write_b64", 8),
    0x4E: LdsOp("ds_write2_b64", 8, 8),
    0x4F: LdsOp("ds_write2st64_b64", 8, 512),
    0x76: LdsOp("ds_read_b64", 8),
    0x77: LdsOp("ds_read2_b64", 8, 8),
    0x78: LdsOp("ds_read2st64_b64", 8, 512),
    0xDE: LdsOp("ds_write_b96", 12),
    0xDF: LdsOp("ds_write_b128", 16),
    0xFE: LdsOp("ds_read_b96", 12),
    0xFF: LdsOp("ds_read_b128", 16),
}
DS_ATOMICS: dict[int, tuple[str, Callable[[int, int], int]]] = {  # adding 0x20 returns the old word
    0x00: ("ds_add{}_u32", operator.add),
    0x01: ("ds_sub{}_u32", operator.sub),
    0x07: ("ds_min{}_u32", min),
    0x08: ("ds_max{}_u32", max),
    0x09: ("ds_and{}_b32", operator.and_),
    0x0A: ("ds_or{}_b32", operator.or_),
}
DS_MOVES = {0x3D: "ds_swizzle_b32", 0x3F: "ds_bpermute_b32"}  # these use no LDS


def decode_scalar(bits: Bits) -> Instruction:
    name, size = "s_load_" + look_up(SMEM, "SMEM", bits[25:18]), 4 << bits[25:18]
    base, first, offset = 2 * bits[5:0], bits[12:6], signed(bits[52:32], 21) * bits[17]
    register = bits[63:57] if bits[14] else None if bits[17] else bits[38:32]

    def run(wave: Wave) -> None:
        extra = 0 if register is None else wave.s[register]
        address = np.array([wave.pair(base) + offset + extra & ~3])
        wave.s[first : first + size // 4] = wave.memory.read(address, size).view("u4")[0].tolist()

    return Instruction(name, 8, run)


def decode_global(bits: Bits) -> Instruction:
    action, size = look_up(MEMORY, "FLAT", bits[24:18])
    refuse(action, flat_or_scratch_addressing=bits[15:14] != 2, lds=bits[13], agpr=bits[55])
    vector, scalar, offset = bits[39:32], bits[54:48], signed(bits[12:0], 13)
    register = bits[63:56] if "load" in action else bits[47:40]

    def run(wave: Wave) -> None:
        if scalar == 0x7F:
            addresses = wave.v["I"][vector // 2] + offset
        else:
            addresses = wave.v["u"][vector].astype(np.int64) + signed(
                wave.pair(scalar) + offset, 64
            )
        _move(wave, action, register, size, addresses, wave.active)

    return Instruction("global_" + action, 8, run)


def decode_buffer(bits: Bits) -> Instruction:
    """Raw buffers. A word beyond the descriptor's size reads as 0 or is dropped, as on hardware."""
    action, size = look_up(MEMORY, "MUBUF", bits[24:18])
    refuse(action, idxen=bits[13], lds=bits[16], agpr=bits[55])
    descriptor, scalar_offset = 4 * bits[52:48], scalar_source(bits[63:56], "u")

    def run(wave: Wave) -> None:
        base, records = wave.pair(descriptor), wave.s[descriptor + 2]
        refuse(action, strided_descriptor=base >> 48)
        start = wave.v["u"][bits[39:32]].astype(np.int64) * bits[12] + bits[11:0]
        for word in range(max(size // 4, 1)):
            register, offsets = bits[47:40] + word, start + 4 * word
            inside = offsets + min(size, 4) <= records
            if "load" in action:
                wave.v["u"][register][wave.active & ~inside] = 0
            addresses = offsets + base + (scalar_offset(wave) & WORD)
            _move(wave, action, register, min(size, 4), addresses, wave.active & inside)

    return Instruction("buffer_" + action, 8, run)


def decode_lds(bits: Bits) -> Instruction:
    opcode = bits[24:17]
    refuse("an LDS instruction", gds=bits[16], agpr=bits[25])
    if opcode in DS_MOVES:
        return _lane_move(DS_MOVES[opcode], bits)
    if opcode & ~0x20 in DS_ATOMICS:
        return _atomic(*DS_ATOMICS[opcode & ~0x20], opcode >= 0x20, bits)
    name, size, unit = look_up(DS, "DS", opcode)
    offsets = [bits[7:0] * unit, bits[15:8] * unit] if unit else [bits[15:0]]
    address, sources, destination = bits[39:32], (bits[47:40], bits[55:48]), bits[63:56]

    def run(wave: Wave) -> None:
        if not (lanes := wave.active).any():
            return
        base = wave.v["u"][address][lanes]
        for i, offset in enumerate(offsets):
            addresses = (base + offset).astype(np.int64)
            if "write" in name:
                wave.lds.write(wave.index, addresses, _take(wave, sources[i], size, lanes))
            else:
                data = wave.lds.read(wave.index, addresses, size)
                _put(wave, destination + i * size // 4, data, lanes)

    return Instruction(name, 8, run)


def _atomic(name: str, update: Callable[[int, int], int], returns: bool, bits: Bits) -> Instruction:
    def run(wave: Wave) -> None:
        if not (lanes := wave.active).any():
            return
        addresses = (wave.v["u"][bits[39:32]][lanes] + bits[15:0]).astype(np.int64)
        words, earlier = wave.lds.update(wave.index, addresses), []
        for word, value in zip(addresses // 4, wave.v["u"][bits[47:40]][lanes], strict=True):
            earlier.append(words[word])
            words[word] = update(earlier[-1], value)
        if returns:
            wave.v["u"][bits[63:56]][lanes] = earlier

    return Instruction(name.format("_rtn" if returns else ""), 8, run)


def _lane_move(name: str, bits: Bits) -> Instruction:
    first, second, destination, offset = bits[39:32], bits[47:40], bits[63:56], bits[15:0]
    pattern = swizzle_source(Bits(offset)) if name == "ds_swizzle_b32" else None

    def run(wave: Wave) -> None:
        v, lanes = wave.v["u"], wave.active
        if pattern is None:
            source, values = (v[first] + offset) // 4 % 64, v[second]
        else:
            source, values = pattern, v[first]
        np.copyto(v[destination], np.where(lanes, values, 0)[source], where=lanes)

    return Instruction(name, 8, run)


def _move(
    wave: Wave, action: str, register: int, size: int, addresses: np.ndarray, lanes: np.ndarray
) -> None:
    if not lanes.any():
        return
    if "store" in action:
        wave.memory.write(addresses[lanes], _take(wave, register, size, lanes))
    else:
        _put(wave, register, wave.memory.read(addresses[lanes], size), lanes, "load_s" in action)


def _take(wave: Wave, register: int, size: int, lanes: np.ndarray) -> np.ndarray:
    return wave.bytes[lanes, 4 * register : 4 * register + size]


def _put(
    wave: Wave, register: int, data: np.ndarray, lanes: np.ndarray, extend_sign: bool = False
) -> None:
    if data.shape[1] < 4:
        narrow = data.view(f"{'i' if extend_sign else 'u'}{data.shape[1]}")
        data = narrow.astype(np.uint32).view(np.uint8)
    wave.bytes[lanes, 4 * register : 4 * register + data.shape[1]] = data
