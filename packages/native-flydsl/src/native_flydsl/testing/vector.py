"""The vector ALU's encodings and operand modifiers: VOP1, VOP2, VOPC, VOP3, VOP3P, DPP and SDWA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from native_flydsl.testing import cross_lane
from native_flydsl.testing.registers import (
    DTYPES,
    FIRST_VGPR,
    LITERAL,
    UNSIGNED,
    VCC,
    Bits,
    Instruction,
    Reader,
    Wave,
    look_up,
    mask_of,
    refuse,
    vector_source,
)
from native_flydsl.testing.vector_ops import OPS, Op

_SDWA, _DPP = 249, 250
_PACKED, _PK_MOV = 0x380, 0x3B3
# An SDWA selection: its unsigned and signed type, and its place in the register.
_SELECTIONS = [*(("bc", part) for part in range(4)), ("ws", 0), ("ws", 1), ("ui", 0)]

Writer = Callable[[Wave, Any, np.ndarray], None]


def decode_short(bits: Bits) -> Instruction:
    """VOP1, VOP2 and VOPC, whose lane masks are in VCC."""
    opcode = {0x3E: bits[24:17], 0x3F: 0x140 + bits[16:9]}.get(bits[30:25], 0x100 + bits[30:25])
    destination, codes = bits[24:17], [bits[8:0], FIRST_VGPR + bits[16:9], VCC]
    if opcode in cross_lane.OPS:
        return cross_lane.decode(opcode, destination, codes)
    op = look_up(OPS, "vector", opcode)
    if codes[0] == _DPP:
        return _with_dpp(op, destination, codes, Bits(bits >> 32))
    if codes[0] == _SDWA:
        return _with_sdwa(op, destination, codes, Bits(bits >> 32))
    size = 8 if codes[0] == LITERAL or "K" in op.signature else 4
    readers = _readers(op, destination, codes, bits[63:32])
    return Instruction(op.name, size, _step(op, readers, _writers(op, destination, VCC)))


def decode_long(bits: Bits) -> Instruction:
    """VOP3 and VOP3P."""
    opcode, destination, codes = bits[25:16], bits[7:0], [bits[40:32], bits[49:41], bits[58:50]]
    if opcode in cross_lane.OPS:
        return cross_lane.decode(opcode, destination, codes)._replace(size=8)
    if opcode >= _PACKED:
        return _packed(opcode, destination, codes, bits)
    op = look_up(OPS, "vector", opcode)
    absolute, negate, scale, masks = bits[10:8], bits[63:61], bits[60:59], destination
    if "m=" in op.signature[1:]:  # the second result's register takes the place of two modifiers
        absolute, masks = 0, bits[14:8]
    else:
        refuse(op.name, op_sel=bits[14:11])
    table = 0
    if "T" in op.signature:
        table, absolute, negate, scale = scale << 6 | absolute << 3 | negate, 0, 0, 0
    refuse(op.name, clamp=bits[15], omod=scale)
    readers = [
        _modified(read, absolute >> i & 1, negate >> i & 1)
        for i, read in enumerate(_readers(op, destination, codes, table))
    ]
    return Instruction(op.name, 8, _step(op, readers, _writers(op, destination, masks)))


def _step(
    op: Op, readers: list[Reader], writers: list[Writer], enabled: Reader = lambda w: w.active
) -> Callable[[Wave], None]:
    def run(wave: Wave) -> None:
        writers[0](wave, op.compute(*[read(wave) for read in readers]), enabled(wave))

    def run_with_carry(wave: Wave) -> None:
        results, lanes = op.compute(*[read(wave) for read in readers]), enabled(wave)
        for write, result in zip(writers, results, strict=True):
            write(wave, result, lanes)

    return run if len(writers) == 1 else run_with_carry


def _readers(op: Op, destination: int, codes: list[int], constant: int) -> list[Reader]:
    implied = {
        "D": vector_source(FIRST_VGPR + destination, "f"),
        "K": vector_source(LITERAL, "f", constant),
        "T": lambda wave: constant,
    }
    unused = iter(codes)
    letters = op.signature.partition("=")[2]
    return [implied.get(t) or vector_source(next(unused), t, constant) for t in letters]


def _writers(op: Op, destination: int, masks: int) -> list[Writer]:
    def write_mask(wave: Wave, result: Any, lanes: np.ndarray) -> None:
        wave.set_pair(masks, mask_of(result & lanes))

    letters = op.signature.partition("=")[0]
    return [write_mask if t == "m" else _writer(destination, t) for t in letters]


def _writer(register: int, letter: str, part: int = 0, clear: bool = True) -> Writer:
    """Writes element `part` of a register. The rest of a 32-bit one is zeroed if `clear`."""
    size = DTYPES[letter].itemsize
    row = register * 4 // size + part

    def write(wave: Wave, result: Any, lanes: np.ndarray) -> None:
        if size < 4 and clear:
            result = np.array(result)  # it may be a view of the register
            wave.v["u"][register][lanes] = 0
        np.copyto(wave.v[letter][row], result, "unsafe", lanes)

    return write


def _modified(read: Reader, absolute: int, negate: int) -> Reader:
    """The float modifiers act on the sign bit, whatever the opcode's type."""

    def modified(wave: Wave) -> Any:
        value = read(wave)
        raw = value.view(f"u{value.itemsize}")
        sign = raw.dtype.type(1 << 8 * value.itemsize - 1)
        raw = raw & ~sign if absolute else raw
        return (raw ^ sign if negate else raw).view(value.dtype)

    return modified if absolute or negate else read


def _with_dpp(op: Op, destination: int, codes: list[int], dpp: Bits) -> Instruction:
    """The first source comes from another lane."""
    refuse(op.name, dpp_float_modifiers=dpp[23:20])
    readers = _readers(op, destination, [FIRST_VGPR + dpp[7:0], *codes[1:]], 0)
    readers[0], enabled = cross_lane.dpp(readers[0], dpp)
    return Instruction(op.name, 8, _step(op, readers, _writers(op, destination, VCC), enabled))


def _with_sdwa(op: Op, destination: int, codes: list[int], sdwa: Bits) -> Instruction:
    """The sources and the result are bytes or halves of registers."""
    results, letters = op.signature.split("=")
    codes = [sdwa[7:0] + FIRST_VGPR * (1 - sdwa[23]), codes[1] - FIRST_VGPR * sdwa[31], VCC]
    readers = _readers(op, destination, codes, 0)
    for i, letter in enumerate(letters[:2]):
        fields = Bits(sdwa >> 16 + 8 * i)
        selected = _selected(codes[i], letter, *_SELECTIONS[fields[2:0]], extend=fields[3])
        readers[i] = _modified(selected, fields[5], fields[4])
    if results == "m":
        writers = _writers(op, destination, sdwa[14:8] if sdwa[15] else VCC)
    else:
        refuse(op.name, clamp=sdwa[13], omod=sdwa[15:14], dst_sext=sdwa[12:11] == 1)
        writers = _writers(op, destination, VCC)
        types, part = _SELECTIONS[sdwa[10:8]]
        if types != "ui":
            dtype, write = DTYPES[results[0]], _writer(destination, types[0], part, not sdwa[12])
            raw = DTYPES[UNSIGNED[dtype.itemsize]]
            writers[0] = lambda w, result, lanes: write(w, result.astype(dtype).view(raw), lanes)
    return Instruction(op.name, 8, _step(op, readers, writers))


def _selected(code: int, letter: str, types: str, part: int, extend: int) -> Reader:
    if types == "ui":
        return vector_source(code, letter)
    read, dtype = vector_source(code, types[extend], part=part), DTYPES[letter]
    return lambda wave: read(wave).astype(DTYPES[UNSIGNED[dtype.itemsize]]).view(dtype)


def _packed(opcode: int, destination: int, codes: list[int], bits: Bits) -> Instruction:
    """Each half of the result takes, from each source, the half that its op_sel bit names."""
    selects, negates = (bits[13:11], bits[14] << 2 | bits[60:59]), (bits[63:61], bits[10:8])
    if opcode == _PK_MOV:
        op = Op("v_pk_mov_b32", "u=u", np.positive)
        halves = [[vector_source(codes[i], "u", part=selects[0] >> i & 1)] for i in (0, 1)]
    else:
        op = look_up(OPS, "vector", opcode)
        halves = [
            [
                _modified(vector_source(codes[i], t, part=select >> i & 1), 0, negate >> i & 1)
                for i, t in enumerate(op.signature[2:])
            ]
            for select, negate in zip(selects, negates, strict=True)
        ]
    refuse(op.name, clamp=bits[15])
    writers = [_writer(destination, op.signature[0], part, clear=False) for part in (0, 1)]

    def run(wave: Wave) -> None:
        results = [op.compute(*[read(wave) for read in readers]) for readers in halves]
        for write, result in zip(writers, results, strict=True):
            write(wave, result, wave.active)

    return Instruction(op.name, 8, run)
