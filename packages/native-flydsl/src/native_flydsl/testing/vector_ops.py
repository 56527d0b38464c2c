"""What each vector ALU opcode computes, after the pseudocode in AMD's CDNA instruction set manual.

Opcodes are those of the VOP3 encoding: VOPC from 0, VOP2 from 0x100, VOP1 from 0x140, and the
packed VOP3P from 0x380. To teach the emulator an opcode, add a line.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from native_flydsl.testing.registers import LANE

Lanes = Any
"""An array with a value for each lane, or one NumPy scalar for all."""


class Op(NamedTuple):
    name: str
    signature: str
    """`results=sources`, in the type letters of `registers`. `D` is the float in the destination,
    `K` a float that follows the instruction, and `T` the truth table of `v_bitop3`.
    """
    compute: Callable[..., Lanes]


def _with_carry(exact: Lanes) -> tuple[Lanes, Lanes]:
    return exact, exact >> 32 != 0


def _wide(a: Lanes) -> Lanes:
    return a.astype(np.int64)


def _mad_u64(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    total = a.astype(np.uint64) * b + c
    return total, total < c


def _u24(a: Lanes) -> Lanes:
    return a & 0xFF_FFFF


def _i24(a: Lanes) -> Lanes:
    return a << 8 >> 8


def _fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """The product is exact in float64. Rounding the sum to odd avoids a double rounding."""
    product = np.float64(a) * np.float64(b)
    total = np.atleast_1d(product + c)
    error = (product - (total - (total - product))) + (c - (total - product))
    inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


def _maximum(a: Lanes, b: Lanes) -> Lanes:
    """IEEE 754-2019: NaN wins, and +0 is above -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _max(a: Lanes, b: Lanes) -> Lanes:
    """IEEE 754-2008: a number beats a quiet NaN, but not a signalling one."""
    quiet = 1 << np.finfo(a.dtype).nmant - 1
    a_quiet, b_quiet = (np.isnan(x) & (x.view(f"u{x.itemsize}") & quiet != 0) for x in (a, b))
    return np.where(a_quiet, b, np.where(b_quiet, a, _maximum(a, b)))


def _mirrored(larger: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda a, b: -larger(-a, -b)


def _of_three(combine: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda a, b, c: combine(combine(a, b), c)


def _median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _truncate(low: int, high: int) -> Callable[..., Lanes]:
    return lambda a: np.clip(np.nan_to_num(np.float64(a)), low, high).astype(np.int64)


def _bit_length(a: Lanes) -> Lanes:
    return np.frexp(a.astype(np.float64))[1]


def _signed_field(a: Lanes, offset: Lanes, width: Lanes) -> Lanes:
    size = 1 << (_wide(width) & 31)
    return (a >> (offset & 31) & size - 1 ^ size >> 1) - (size >> 1)


def _bitop3(a: Lanes, b: Lanes, c: Lanes, table: int) -> Lanes:
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
    return reduce(operator.or_, terms, a & 0)


def _perm(a: Lanes, b: Lanes, selectors: Lanes) -> Lanes:
    data, result = _wide(a) << 32 | b, 0
    for shift in (0, 8, 16, 24):
        pick = _wide(selectors >> shift & 0xFF)
        sign = data >> (16 * (pick & 3) + 15) & 1
        byte = np.select([pick < 8, pick < 12, pick == 12], [data >> 8 * (pick & 7), -sign, 0], -1)
        result |= (byte & 0xFF) << shift
    return result


_LOWER_LANES = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)

_INTEGER_TYPES = {
    0xA0: "i16s",
    0xA8: "u16w",
    0xC0: "i32i",
    0xC8: "u32u",
    0xE0: "i64I",
    0xE8: "u64U",
}
_FLOAT_TESTS = "lt eq le gt lg ge o u nge nlg ngt nle neq nlt".split()


def _float_test(relations: int) -> Callable[..., Lanes]:
    """The opcode's low bits admit, in turn, less, equal, greater and unordered."""
    tests = (operator.lt, operator.eq, operator.gt, lambda a, b: np.isnan(a) | np.isnan(b))
    chosen = [test for bit, test in enumerate(tests) if relations >> bit & 1]
    return lambda a, b: reduce(operator.or_, (test(a, b) for test in chosen))


OPS: dict[int, Op] = {
    **{
        first + i: Op(f"v_cmp_{name}_{t[:3]}", f"m={t[3] * 2}", getattr(operator, name))
        for first, t in _INTEGER_TYPES.items()
        for i, name in enumerate(("lt", "eq", "le", "gt", "ne", "ge"), 1)
    },
    **{
        first + i: Op(f"v_cmp_{name}_{t[:3]}", f"m={t[3] * 2}", _float_test(i))
        for first, t in {0x20: "f16h", 0x40: "f32f"}.items()
        for i, name in enumerate(_FLOAT_TESTS, 1)
    },
    0x100: Op("v_cndmask_b32", "u=uum", lambda a, b, mask: np.where(mask, b, a)),
    0x101: Op("v_add_f32", "f=ff", operator.add),
    0x102: Op("v_sub_f32", "f=ff", operator.sub),
    0x103: Op("v_subrev_f32", "f=ff", lambda a, b: b - a),
    0x105: Op("v_mul_f32", "f=ff", operator.mul),
    0x106: Op("v_mul_i32_i24", "i=ii", lambda a, b: _i24(a) * _i24(b)),
    0x108: Op("v_mul_u32_u24", "u=uu", lambda a, b: _u24(a) * _u24(b)),
    0x109: Op("v_mul_hi_u32_u24", "u=uu", lambda a, b: _wide(_u24(a)) * _u24(b) >> 32),
    0x10A: Op("v_min_f32", "f=ff", _mirrored(_max)),
    0x10B: Op("v_max_f32", "f=ff", _max),
    0x10C: Op("v_min_i32", "i=ii", np.minimum),
    0x10D: Op("v_max_i32", "i=ii", np.maximum),
    0x10E: Op("v_min_u32", "u=uu", np.minimum),
    0x10F: Op("v_max_u32", "u=uu", np.maximum),
    0x110: Op("v_lshrrev_b32", "u=uu", lambda a, b: b >> (a & 31)),
    0x111: Op("v_ashrrev_i32", "i=ii", lambda a, b: b >> (a & 31)),
    0x112: Op("v_lshlrev_b32", "u=uu", lambda a, b: b << (a & 31)),
    0x113: Op("v_and_b32", "u=uu", operator.and_),
    0x114: Op("v_or_b32", "u=uu", operator.or_),
    0x115: Op("v_xor_b32", "u=uu", operator.xor),
    0x117: Op("v_fmamk_f32", "f=fKf", _fma),
    0x118: Op("v_fmaak_f32", "f=ffK", _fma),
    0x119: Op("v_add_co_u32", "um=uu", lambda a, b: _with_carry(_wide(a) + b)),
    0x11A: Op("v_sub_co_u32", "um=uu", lambda a, b: _with_carry(_wide(a) - b)),
    0x11B: Op("v_subrev_co_u32", "um=uu", lambda a, b: _with_carry(_wide(b) - a)),
    0x11C: Op("v_addc_co_u32", "um=uum", lambda a, b, c: _with_carry(_wide(a) + b + c)),
    0x11D: Op("v_subb_co_u32", "um=uum", lambda a, b, c: _with_carry(_wide(a) - b - c)),
    0x11E: Op("v_subbrev_co_u32", "um=uum", lambda a, b, c: _with_carry(_wide(b) - a - c)),
    0x11F: Op("v_add_f16", "h=hh", operator.add),
    0x120: Op("v_sub_f16", "h=hh", operator.sub),
    0x122: Op("v_mul_f16", "h=hh", operator.mul),
    0x126: Op("v_add_u16", "w=ww", operator.add),
    0x127: Op("v_sub_u16", "w=ww", operator.sub),
    0x12A: Op("v_lshlrev_b16", "w=ww", lambda a, b: b << (a & 15)),
    0x12B: Op("v_lshrrev_b16", "w=ww", lambda a, b: b >> (a & 15)),
    0x12C: Op("v_ashrrev_i16", "s=ss", lambda a, b: b >> (a & 15)),
    0x12D: Op("v_max_f16", "h=hh", _max),
    0x12E: Op("v_min_f16", "h=hh", _mirrored(_max)),
    0x134: Op("v_add_u32", "u=uu", operator.add),
    0x135: Op("v_sub_u32", "u=uu", operator.sub),
    0x136: Op("v_subrev_u32", "u=uu", lambda a, b: b - a),
    0x13B: Op("v_fmac_f32", "f=ffD", _fma),
    0x13D: Op("v_xnor_b32", "u=uu", lambda a, b: ~(a ^ b)),
    0x141: Op("v_mov_b32", "u=u", operator.pos),
    0x145: Op("v_cvt_f32_i32", "f=i", operator.pos),
    0x146: Op("v_cvt_f32_u32", "f=u", operator.pos),
    0x147: Op("v_cvt_u32_f32", "u=f", _truncate(0, 2**32 - 1)),
    0x148: Op("v_cvt_i32_f32", "i=f", _truncate(-(2**31), 2**31 - 1)),
    0x14A: Op("v_cvt_f16_f32", "h=f", operator.pos),
    0x14B: Op("v_cvt_f32_f16", "f=h", operator.pos),
    0x15C: Op("v_trunc_f32", "f=f", np.trunc),
    0x15E: Op("v_rndne_f32", "f=f", np.rint),
    0x15F: Op("v_floor_f32", "f=f", np.floor),
    # Hardware approximates these six, and flushes their denormals, so its last bit may differ.
    0x160: Op("v_exp_f32", "f=f", np.exp2),
    0x161: Op("v_log_f32", "f=f", np.log2),
    0x162: Op("v_rcp_f32", "f=f", np.reciprocal),
    0x163: Op("v_rcp_iflag_f32", "f=f", np.reciprocal),
    0x164: Op("v_rsq_f32", "f=f", lambda a: np.float64(a) ** -0.5),
    0x167: Op("v_sqrt_f32", "f=f", np.sqrt),
    0x16B: Op("v_not_b32", "u=u", operator.invert),
    0x16C: Op("v_bfrev_b32", "u=u", lambda a: sum((a >> i & 1) << 31 - i for i in range(32))),
    0x16D: Op("v_ffbh_u32", "i=u", lambda a: np.where(a, 32 - _bit_length(a), -1)),
    0x16E: Op("v_ffbl_b32", "i=u", lambda a: _bit_length(a & -a) - 1),
    0x178: Op("v_mov_b64", "U=U", operator.pos),
    0x1C2: Op("v_mad_i32_i24", "i=iii", lambda a, b, c: _i24(a) * _i24(b) + c),
    0x1C3: Op("v_mad_u32_u24", "u=uuu", lambda a, b, c: _u24(a) * _u24(b) + c),
    0x1C8: Op("v_bfe_u32", "u=uuu", lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1),
    0x1C9: Op("v_bfe_i32", "i=iii", _signed_field),
    0x1CA: Op("v_bfi_b32", "u=uuu", lambda a, b, c: a & b | ~a & c),
    0x1CB: Op("v_fma_f32", "f=fff", _fma),
    0x1CE: Op("v_alignbit_b32", "u=uuu", lambda a, b, c: (_wide(a) << 32 | b) >> (c & 31)),
    0x1D0: Op("v_min3_f32", "f=fff", _of_three(_mirrored(_max))),
    0x1D1: Op("v_min3_i32", "i=iii", _of_three(np.minimum)),
    0x1D2: Op("v_min3_u32", "u=uuu", _of_three(np.minimum)),
    0x1D3: Op("v_max3_f32", "f=fff", _of_three(_max)),
    0x1D4: Op("v_max3_i32", "i=iii", _of_three(np.maximum)),
    0x1D5: Op("v_max3_u32", "u=uuu", _of_three(np.maximum)),
    0x1D7: Op("v_med3_i32", "i=iii", _median),
    0x1D8: Op("v_med3_u32", "u=uuu", _median),
    0x1E8: Op("v_mad_u64_u32", "Um=uuU", _mad_u64),
    0x1ED: Op("v_perm_b32", "u=uuu", _perm),
    0x1F3: Op("v_xad_u32", "u=uuu", lambda a, b, c: (a ^ b) + c),
    0x1FD: Op("v_lshl_add_u32", "u=uuu", lambda a, b, c: (a << (b & 31)) + c),
    0x1FE: Op("v_add_lshl_u32", "u=uuu", lambda a, b, c: a + b << (c & 31)),
    0x1FF: Op("v_add3_u32", "u=uuu", _of_three(operator.add)),
    0x200: Op("v_lshl_or_b32", "u=uuu", lambda a, b, c: a << (b & 31) | c),
    0x201: Op("v_and_or_b32", "u=uuu", lambda a, b, c: a & b | c),
    0x202: Op("v_or3_b32", "u=uuu", _of_three(operator.or_)),
    0x208: Op("v_lshl_add_u64", "U=UuU", lambda a, b, c: (a << (b & 7)) + c),
    0x234: Op("v_bitop3_b32", "u=uuuT", _bitop3),
    0x285: Op("v_mul_lo_u32", "u=uu", operator.mul),
    0x286: Op("v_mul_hi_u32", "u=uu", lambda a, b: _wide(a) * b >> 32),
    0x287: Op("v_mul_hi_i32", "i=ii", lambda a, b: _wide(a) * b >> 32),
    0x28B: Op("v_bcnt_u32_b32", "u=uu", lambda a, b: np.bitwise_count(a) + b),
    0x28C: Op("v_mbcnt_lo_u32_b32", "u=uu", lambda a, b: np.bitwise_count(a & _LOWER_LANES) + b),
    0x28D: Op(
        "v_mbcnt_hi_u32_b32", "u=uu", lambda a, b: np.bitwise_count(a & _LOWER_LANES >> 32) + b
    ),
    0x28F: Op("v_lshlrev_b64", "U=uU", lambda a, b: b << (a & 63)),
    0x290: Op("v_lshrrev_b64", "U=uU", lambda a, b: b >> (a & 63)),
    0x291: Op("v_ashrrev_i64", "I=iI", lambda a, b: b >> (a & 63)),
    0x2A0: Op("v_pack_b32_f16", "u=hh", lambda a, b: _wide(b.view("u2")) << 16 | a.view("u2")),
    0x2A8: Op("v_minimum3_f32", "f=fff", _of_three(_mirrored(_maximum))),
    0x2A9: Op("v_maximum3_f32", "f=fff", _of_three(_maximum)),
    # Packed: the operation is applied to the low halves and to the high halves.
    0x38F: Op("v_pk_add_f16", "h=hh", operator.add),
    0x390: Op("v_pk_mul_f16", "h=hh", operator.mul),
    0x391: Op("v_pk_min_f16", "h=hh", _mirrored(_max)),
    0x392: Op("v_pk_max_f16", "h=hh", _max),
    0x39C: Op("v_pk_maximum3_f16", "h=hhh", _of_three(_maximum)),
    0x3B0: Op("v_pk_fma_f32", "f=fff", _fma),
    0x3B1: Op("v_pk_mul_f32", "f=ff", operator.mul),
    0x3B2: Op("v_pk_add_f32", "f=ff", operator.add),
}
