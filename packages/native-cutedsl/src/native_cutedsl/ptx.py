"""Single PTX instructions, for what the DSL has no stable name for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {
    Boolean: "b",
    Int32: "r",
    Uint32: "r",
    Int64: "l",
    Uint64: "l",
    Float32: "f",
    Float64: "d",
}


def emit(
    text: str, results: Sequence[Any], *operands: Any, effects: bool = True, updates: bool = False
) -> list[Any]:
    """Inline `text`, where `$0`, `$1`... name the results and then the operands.

    A Python int operand is a 32-bit word. With `effects`, the instruction is neither dropped nor
    moved across memory accesses. With `updates`, the last operands are the results' old values,
    which a predicated instruction may leave as they are.
    """
    values = [Uint32(x & 0xFFFFFFFF) if isinstance(x, int) else x for x in operands]
    inputs = [_CONSTRAINTS[type(value)] for value in values]
    if updates:
        inputs[-len(results) :] = map(str, range(len(results)))
    outputs = ["=" + _CONSTRAINTS[dtype] for dtype in results]
    types = [dtype.mlir_type for dtype in results]
    packed = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.ir_value() for value in values],
        text,
        ",".join(outputs + inputs + ["~{memory}"] * effects),
        has_side_effects=effects,
    )
    if len(results) == 1:
        return [results[0](packed)]
    return [t(llvm.extractvalue(t.mlir_type, packed, [i])) for i, t in enumerate(results)]


def compute(opcode: str, dtype: Any, *operands: Any) -> Any:
    """One instruction with one result and no side effect: `compute("max.u32", Uint32, a, b)`."""
    registers = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return emit(f"{opcode} {registers};", [dtype], *operands, effects=False)[0]


def rounded(operation: str, *operands: Any) -> Float32:
    """One float32 operation, such as `mul`, which the compiler may not fuse with another."""
    return compute(f"{operation}.rn.f32", Float32, *map(Float32, operands))


def forbid_fusing() -> None:
    """As a kernel's last step: round each product that it has made, before anything adds to it.

    Left to choose which product of `a * b + c * d` to fuse, the compiler may choose differently in
    two kernels, or in two places of one. An explicit `fma` stays as it is.
    """

    def visit(operation: Any) -> Any:
        if operation.name == "arith.mulf":
            number = Float32 if isinstance(operation.result.type, ir.F32Type) else Float64
            with ir.InsertionPoint(operation):
                factors = map(number, operation.operands)
                product = compute(f"mul.rn.f{number.width}", number, *factors)
            operation.result.replace_all_uses_with(product.ir_value())
        return ir.WalkResult.ADVANCE

    ir.InsertionPoint.current.block.owner.operation.walk(visit)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose without a branch. At least one of the two values is a CuTe number."""
    dtype = type(if_false if isinstance(if_true, int | float) else if_true)
    chosen = llvm.select(
        Boolean(condition).ir_value(), dtype(if_true).ir_value(), dtype(if_false).ir_value()
    )
    return dtype(chosen)


def count_if(count: Any, flag: Any, step: int = 1) -> Int32:
    """`count + flag * step`, as one predicated addition."""
    text = f"@$1 add.s32 $0, $0, {step};"
    return emit(text, [Int32], Boolean(flag), count, effects=False, updates=True)[0]


def bit_mask(flags: Sequence[Any]) -> Uint32:
    """The word whose bit i is `flags[i]`, at one predicated instruction each."""
    mask = Uint32(0)
    for bit, flag in enumerate(flags):
        text = f"@$1 or.b32 $0, $0, {1 << bit};"
        (mask,) = emit(text, [Uint32], flag, mask, effects=False, updates=True)
    return mask


def popcount(word: Any) -> Int32:
    return compute("popc.b32", Int32, word)


def leading_zeros(word: Any) -> Int32:
    """Of a 32-bit word; 32 for zero."""
    return compute("clz.b32", Int32, word)


def take_bit(mask: Uint32) -> tuple[Int32, Uint32]:
    """The number of the highest set bit, and the mask without it."""
    bit = compute("bfind.u32", Int32, mask)
    return bit, mask ^ Uint32(1) << Uint32(bit)


def join(low: Any, high: Any) -> Uint64:
    return emit("mov.b64 $0, {$1, $2};", [Uint64], low, high, effects=False)[0]


def split(wide: Any) -> list[Uint32]:
    """The low and the high word of a 64-bit value."""
    return emit("mov.b64 {$0, $1}, $2;", [Uint32, Uint32], wide, effects=False)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    return compute(f"mov.b{dtype.width}", dtype, value)


def smaller(a: Any, b: Any) -> Any:
    """The minimum of two integers. Python's `min` cannot compare run-time values."""
    return select(a < b, a, b)


def larger(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def divide(a: Any, b: Any) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative 32-bit integers, without the sign fix-up of `//`."""
    quotient = compute("div.u32", Int32, a, b)
    return quotient, a - quotient * b


def quotient(a: Any, magic: Any, shift: Any) -> Int32:
    """`a // divisor` in three instructions, for `a` below 2**31. See `sizes.reciprocal`."""
    return Int32((compute("mul.hi.u32", Uint32, a, magic) + Uint32(a)) >> Uint32(shift))
