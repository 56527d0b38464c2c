"""Device asserts, as aten has them for an index out of range.

A thread that fails calls the driver's `__assertfail` and goes no further. The driver prints the
message on stderr, and every later CUDA call of the process gives "device-side assert triggered".
The call is made here, because CuTeDSL drops its own asserts unless an option keeps them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from native_cutedsl.ptx import emit, select

Index = Any
"""A 32- or 64-bit CuTe integer, taken as signed."""

_TYPES = {32: (Int32, Uint32), 64: (Int64, Uint64)}
_ASSERT_FAIL = "__assertfail"  # (message, file, line, function, bytes in a character)


def checked(indices: Sequence[Index], size: Index, message: str, wrap: bool = False) -> list[Index]:
    """The `indices` in the type of `size`, each in `[0, size)`: a thread with any other stops here.

    With `wrap`, those in `[-size, 0)` count from the end. All of them share one branch, so check
    together those whose loads are to be in flight together.
    """
    positions, faults = [], []
    for index in indices:
        signed, unsigned = _TYPES[max(index.width, size.width)]
        position, end = signed(_TYPES[index.width][0](index)), signed(size)
        if wrap:
            position = select(position < 0, position + end, position)
        faults.append(unsigned(position) >= unsigned(end))  # a negative one is above any size
        positions.append(type(size)(position))
    fail_if(reduce(or_, faults), message)
    return positions


@cute.jit
def fail_if(condition: Boolean, message: str) -> None:
    if condition:
        _fail(message)


def _fail(message: str) -> None:
    _declare(_ASSERT_FAIL, "llvm.func @{}(!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i64)")
    line, character_bytes = Int32(0).ir_value(), Int64(1).ir_value()
    arguments = [_text(message), _text("native-ops"), line, _text("kernel"), character_bytes]
    llvm.call(None, arguments, [], [], callee=_ASSERT_FAIL)
    # Nothing is then live across the call, so the good path saves no registers for it.
    emit("exit;", [])


def _text(text: str) -> ir.Value:
    """A pointer to a C string in the kernel's module."""
    content = text.encode() + b"\0"
    name = f"text_{hashlib.sha256(content).hexdigest()[:16]}"
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    _declare(name, f'llvm.mlir.global internal constant @{{}}("{escaped}")')
    return llvm.mlir_addressof(ir.Type.parse("!llvm.ptr"), name)


def _declare(name: str, declaration: str) -> None:
    """Add a symbol to the module of the kernel that is being traced, unless it is there."""
    module = ir.InsertionPoint.current.block.owner.operation
    while module.name != "gpu.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        parsed = ir.Module.parse(declaration.format(name))
        parsed.body.operations[0].operation.clone(
            ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
        )
