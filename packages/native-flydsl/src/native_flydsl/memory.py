"""Arrays in global memory and in LDS."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm

from native_flydsl.control import Value

VECTOR_BYTES = 16
"""The widest load."""

_RUN_TIME_INDEX = -(2**31)  # how getelementptr marks an index that is an operand


class Array:
    """A typed pointer. Indices are unsigned, and below 2**32 in bytes."""

    def __init__(self, pointer: Any, element: Any) -> None:
        self._pointer = pointer
        self.element = element
        self.itemsize: int = element.width // 8

    @classmethod
    def at(cls, address: Value, element: Any) -> Array:
        """Global memory from `address` on."""
        return cls(llvm.inttoptr(ir.Type.parse("!llvm.ptr<1>"), address.ir_value()), element)

    @classmethod
    def shared(cls, allocator: Any, element: Any, count: int) -> Array:
        """Uninitialised LDS from the kernel's `fx.SharedAllocator`."""
        storage = allocator.allocate(fx.Array[element, count, VECTOR_BYTES])
        return cls(fx.to_llvm_ptr(storage.peek().ptr), element)

    def view(self, element: Any) -> Array:
        return Array(self._pointer, element)

    def __getitem__(self, index: Value) -> Value:
        pointer = self._locate(index)
        return self.element(llvm.load(self.element.ir_type, pointer, alignment=self.itemsize))

    def __setitem__(self, index: Value, value: Value) -> None:
        llvm.store(self.element(value).ir_value(), self._locate(index), alignment=self.itemsize)

    def load_vector(self, index: Value, align: int = VECTOR_BYTES) -> list[Value]:
        """The 16 bytes from element `index` on, as four words."""
        word = fx.Uint32.ir_type
        vector = llvm.load(ir.VectorType.get([4], word), self._locate(index), alignment=align)
        return [fx.Uint32(llvm.extractelement(vector, fx.Int32(i).ir_value())) for i in range(4)]

    def fetch_add(self, index: Value, amount: Value) -> Value:
        """Add atomically within the block, and return the earlier value."""
        earlier = llvm.atomicrmw(
            llvm.AtomicBinOp.add,
            self._locate(index),
            self.element(amount).ir_value(),
            llvm.AtomicOrdering.monotonic,
            syncscope="workgroup",
        )
        return self.element(earlier)

    def _locate(self, index: Value) -> Any:
        # A scalar base plus a 32-bit byte offset is an addressing mode: no 64-bit vector add.
        offset = fx.Uint64(fx.Uint32(index) * self.itemsize).ir_value()
        byte = fx.Uint8.ir_type
        pointer = self._pointer
        return llvm.getelementptr(pointer.type, pointer, [offset], [_RUN_TIME_INDEX], byte, None)
