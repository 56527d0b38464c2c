"""The scalar ALU and control flow: the SOP1, SOP2, SOPK, SOPC and SOPP encodings."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from native_flydsl.testing.registers import (
    DTYPES,
    EXEC,
    LITERAL,
    VCC,
    WORD,
    Bits,
    Instruction,
    Reader,
    Wave,
    look_up,
    scalar_source,
    signed,
)

SccRule = Callable[[int, int, list[int]], bool]


def nonzero(exact: int, result: int, sources: list[int]) -> bool:
    return result != 0


def overflow(exact: int, result: int, sources: list[int]) -> bool:
    return result != exact


def less(exact: int, result: int, sources: list[int]) -> bool:
    return sources[0] < sources[1]


def not_less(exact: int, result: int, sources: list[int]) -> bool:
    return sources[0] >= sources[1]


class Op(NamedTuple):
    name: str
    signature: str
    """`result=sources`, in the type letters of `registers`. `?` is SCC, and `D` the destination."""
    compute: Callable[..., int]
    scc: SccRule | None = None


def _both_widths(opcode: int, name: str, compute: Callable[..., int]) -> dict[int, Op]:
    return {
        opcode: Op(f"{name}_b32", "u=uu", compute, nonzero),
        opcode + 1: Op(f"{name}_b64", "U=UU", compute, nonzero),
    }


def _comparisons(first: int, stem: str) -> dict[int, Op]:
    relations = {"eq": "eq", "lg": "ne", "gt": "gt", "ge": "ge", "lt": "lt", "le": "le"}
    return {
        first + 6 * row + column: Op(f"{stem}_{name}_{t}32", f"?={t}{t}", getattr(operator, test))
        for row, t in enumerate("iu")
        for column, (name, test) in enumerate(relations.items())
    }


def _field(a: int, b: int) -> int:
    return a >> (b & 31) & (1 << (b >> 16 & 127)) - 1


SOP2 = {
    0x00: Op("s_add_u32", "u=uu", operator.add, overflow),
    0x01: Op("s_sub_u32", "u=uu", operator.sub, overflow),
    0x02: Op("s_add_i32", "i=ii", operator.add, overflow),
    0x03: Op("s_sub_i32", "i=ii", operator.sub, overflow),
    0x04: Op("s_addc_u32", "u=uu?", lambda a, b, carry: a + b + carry, overflow),
    0x05: Op("s_subb_u32", "u=uu?", lambda a, b, borrow: a - b - borrow, overflow),
    0x06: Op("s_min_i32", "i=ii", min, less),
    0x07: Op("s_min_u32", "u=uu", min, less),
    0x08: Op("s_max_i32", "i=ii", max, not_less),
    0x09: Op("s_max_u32", "u=uu", max, not_less),
    0x0A: Op("s_cselect_b32", "u=uu?", lambda a, b, scc: a if scc else b),
    0x0B: Op("s_cselect_b64", "U=UU?", lambda a, b, scc: a if scc else b),
    **_both_widths(0x0C, "s_and", operator.and_),
    **_both_widths(0x0E, "s_or", operator.or_),
    **_both_widths(0x10, "s_xor", operator.xor),
    **_both_widths(0x12, "s_andn2", lambda a, b: a & ~b),
    **_both_widths(0x14, "s_orn2", lambda a, b: a | ~b),
    **_both_widths(0x16, "s_nand", lambda a, b: ~(a & b)),
    **_both_widths(0x18, "s_nor", lambda a, b: ~(a | b)),
    **_both_widths(0x1A, "s_xnor", lambda a, b: ~(a ^ b)),
    0x1C: Op("s_lshl_b32", "u=uu", lambda a, b: a << (b & 31), nonzero),
    0x1D: Op("s_lshl_b64", "U=Uu", lambda a, b: a << (b & 63), nonzero),
    0x1E: Op("s_lshr_b32", "u=uu", lambda a, b: a >> (b & 31), nonzero),
    0x1F: Op("s_lshr_b64", "U=Uu", lambda a, b: a >> (b & 63), nonzero),
    0x20: Op("s_ashr_i32", "i=iu", lambda a, b: a >> (b & 31), nonzero),
    0x21: Op("s_ashr_i64", "I=Iu", lambda a, b: a >> (b & 63), nonzero),
    0x22: Op("s_bfm_b32", "u=uu", lambda a, b: (1 << (a & 31)) - 1 << (b & 31)),
    0x24: Op("s_mul_i32", "i=ii", operator.mul),
    0x25: Op("s_bfe_u32", "u=uu", _field, nonzero),
    0x2C: Op("s_mul_hi_u32", "u=uu", lambda a, b: a * b >> 32),
    0x2D: Op("s_mul_hi_i32", "i=ii", lambda a, b: a * b >> 32),
    0x2E: Op("s_lshl1_add_u32", "u=uu", lambda a, b: (a << 1) + b, overflow),
    0x2F: Op("s_lshl2_add_u32", "u=uu", lambda a, b: (a << 2) + b, overflow),
    0x30: Op("s_lshl3_add_u32", "u=uu", lambda a, b: (a << 3) + b, overflow),
    0x31: Op("s_lshl4_add_u32", "u=uu", lambda a, b: (a << 4) + b, overflow),
}
SOP1 = {
    0x00: Op("s_mov_b32", "u=u", operator.pos),
    0x01: Op("s_mov_b64", "U=U", operator.pos),
    0x04: Op("s_not_b32", "u=u", operator.invert, nonzero),
    0x05: Op("s_not_b64", "U=U", operator.invert, nonzero),
    0x08: Op("s_brev_b32", "u=u", lambda a: int(f"{a:032b}"[::-1], 2)),
    0x0C: Op("s_bcnt1_i32_b32", "i=u", int.bit_count, nonzero),
    0x0D: Op("s_bcnt1_i32_b64", "i=U", int.bit_count, nonzero),
    0x10: Op("s_ff1_i32_b32", "i=u", lambda a: (a & -a).bit_length() - 1),
    0x11: Op("s_ff1_i32_b64", "i=U", lambda a: (a & -a).bit_length() - 1),
    0x12: Op("s_flbit_i32_b32", "i=u", lambda a: 32 - a.bit_length() if a else -1),
    0x13: Op("s_flbit_i32_b64", "i=U", lambda a: 64 - a.bit_length() if a else -1),
    0x17: Op("s_sext_i32_i16", "i=u", lambda a: signed(a, 16)),
    0x18: Op("s_bitset0_b32", "u=uD", lambda a, old: old & ~(1 << (a & 31))),
    0x1A: Op("s_bitset1_b32", "u=uD", lambda a, old: old | 1 << (a & 31)),
    0x30: Op("s_abs_i32", "i=i", abs, nonzero),
}
SAVE_EXEC = {  # also SOP1: the destination gets EXEC, and EXEC gets compute(source, EXEC)
    0x20: Op("s_and_saveexec_b64", "U=U", operator.and_),
    0x21: Op("s_or_saveexec_b64", "U=U", operator.or_),
    0x22: Op("s_xor_saveexec_b64", "U=U", operator.xor),
    0x23: Op("s_andn2_saveexec_b64", "U=U", lambda a, b: a & ~b),
}
SOPC = {
    **_comparisons(0x00, "s_cmp"),
    0x0C: Op("s_bitcmp0_b32", "?=uu", lambda a, b: ~a >> (b & 31) & 1),
    0x0D: Op("s_bitcmp1_b32", "?=uu", lambda a, b: a >> (b & 31) & 1),
    0x12: Op("s_cmp_eq_u64", "?=UU", operator.eq),
    0x13: Op("s_cmp_lg_u64", "?=UU", operator.ne),
}
SOPK = {  # the sources are the destination register and the 16-bit constant
    0x00: Op("s_movk_i32", "i=ii", lambda _, k: k),
    **_comparisons(0x02, "s_cmpk"),
    0x0E: Op("s_addk_i32", "i=ii", operator.add, overflow),
    0x0F: Op("s_mulk_i32", "i=ii", operator.mul),
}
BRANCHES: dict[int, tuple[str, Reader]] = {
    0x02: ("s_branch", lambda wave: True),
    0x04: ("s_cbranch_scc0", lambda wave: not wave.scc),
    0x05: ("s_cbranch_scc1", lambda wave: wave.scc),
    0x06: ("s_cbranch_vccz", lambda wave: not wave.pair(VCC)),
    0x07: ("s_cbranch_vccnz", lambda wave: wave.pair(VCC)),
    0x08: ("s_cbranch_execz", lambda wave: not wave.pair(EXEC)),
    0x09: ("s_cbranch_execnz", lambda wave: wave.pair(EXEC)),
}
SIGNALS = {  # the rest of SOPP. Memory is instant here, so waiting does nothing.
    0x00: ("s_nop", None),
    0x01: ("s_endpgm", "end"),
    0x0A: ("s_barrier", "barrier"),
    0x0C: ("s_waitcnt", None),
    0x0F: ("s_setprio", None),
}


def decode(bits: Bits) -> Instruction:
    destination, codes = bits[22:16], [bits[7:0], bits[15:8]]
    match bits[31:23]:
        case 0b101111111:
            return _control(bits[22:16], signed(bits[15:0], 16))
        case 0b101111110:
            op = look_up(SOPC, "SOPC", bits[22:16])
        case 0b101111101 if bits[15:8] in SAVE_EXEC:
            return _save_exec(SAVE_EXEC[bits[15:8]], destination, codes[0], bits[63:32])
        case 0b101111101:
            op, codes = look_up(SOP1, "SOP1", bits[15:8]), codes[:1]
        case _ if bits[31:28] == 0b1011:
            op = look_up(SOPK, "SOPK", bits[27:23])
            constant = signed(bits[15:0], 16) if op.signature.endswith("i") else bits[15:0]
            return Instruction(op.name, 4, _alu(op, destination, [destination, LITERAL], constant))
        case _:
            op = look_up(SOP2, "SOP2", bits[29:23])
    size = 8 if LITERAL in codes else 4
    return Instruction(op.name, size, _alu(op, destination, codes, bits[63:32]))


def _alu(op: Op, destination: int, codes: list[int], literal: int) -> Callable[[Wave], None]:
    kind, letters = op.signature.split("=")
    readers = [_source(c, t, literal) for c, t in zip(codes, letters, strict=False)]
    if letters.endswith("?"):
        readers.append(lambda wave: wave.scc)
    elif letters.endswith("D"):
        readers.append(_source(destination, kind, 0))
    wrap = bool if kind == "?" else _wrapper(kind)

    def run(wave: Wave) -> None:
        sources = [read(wave) for read in readers]
        exact = op.compute(*sources)
        result = wrap(exact)
        if kind == "?":
            wave.scc = bool(result)
        elif kind in "UI":
            wave.set_pair(destination, result)
        else:
            wave.s[destination] = result & WORD
        if op.scc:
            wave.scc = op.scc(exact, result, sources)

    return run


def _source(code: int, letter: str, literal: int) -> Reader:
    read, wrap = scalar_source(code, letter, literal), _wrapper(letter)
    return lambda wave: wrap(read(wave))


def _wrapper(letter: str) -> Callable[[int], int]:
    """Brings an integer into the range of a type."""
    ones = (1 << 8 * DTYPES[letter].itemsize) - 1
    sign = (ones + 1) // 2 if letter in "iI" else 0
    return lambda value: (value & ones ^ sign) - sign


def _save_exec(op: Op, destination: int, code: int, literal: int) -> Instruction:
    read = _source(code, "U", literal)

    def run(wave: Wave) -> None:
        saved = wave.pair(EXEC)
        wave.set_pair(EXEC, op.compute(read(wave), saved))
        wave.set_pair(destination, saved)
        wave.scc = wave.pair(EXEC) != 0

    return Instruction(op.name, 8 if code == LITERAL else 4, run)


def _control(opcode: int, words: int) -> Instruction:
    if opcode not in BRANCHES:
        name, signal = look_up(SIGNALS, "SOPP", opcode)
        return Instruction(name, 4, lambda wave: signal)
    name, taken = BRANCHES[opcode]

    def run(wave: Wave) -> None:
        if taken(wave):
            wave.pc += 4 * words

    return Instruction(name, 4, run)
