"""Run-time control flow that composes like ordinary Python.

FlyDSL rewrites `if` and `for` only in the source of a decorated function, and carries only its
own value types through them. These forms work in any helper, method or generator. Each traces its
body once; a value that outlives the body goes through a `Cell`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm, scf

Value: TypeAlias = Any
"""A FlyDSL number, such as an `fx.Uint32`, or a Python constant that stands for one."""


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition.ir_value()).then_block):
        yield
        scf.YieldOp([])


def loop(start: Value, stop: Value, step: int) -> Iterator[Value]:
    """`range`, over unsigned values below 2**31."""
    op = scf.ForOp(*(fx.Uint32(bound).ir_value() for bound in (start, stop, step)))
    with ir.InsertionPoint(op.body):
        yield fx.Uint32(op.induction_variable)
        scf.YieldOp([])


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(condition().ir_value(), [])
    with ir.InsertionPoint(op.after.blocks.append()):
        yield
        scf.YieldOp([])


class Cell:
    """A variable that can be set inside `when` and loops. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._type = type(initial)
        function = ir.InsertionPoint.current.block.owner.operation
        while function.name != "gpu.func":
            function = function.parent
        # Only an allocation in the entry block is promoted to registers.
        with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
            private = ir.Type.parse("!llvm.ptr<5>")
            self._slot = llvm.alloca(private, fx.Int32(1).ir_value(), self._type.ir_type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._type(llvm.load(self._type.ir_type, self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        llvm.store(self._type(new).ir_value(), self._slot)


def intrinsic(name: str, result: Any, *operands: Value) -> Value:
    """Call the LLVM intrinsic `llvm.<name>`, whose result has the FlyDSL type `result`, or None."""
    arguments = [operand.ir_value() for operand in operands]
    value = llvm.call_intrinsic(result and result.ir_type, f"llvm.{name}", arguments, [], [])
    return result and result(value)


def umin(a: Value, b: Value) -> Value:
    return intrinsic("umin", fx.Uint32, fx.Uint32(a), fx.Uint32(b))


def umax(a: Value, b: Value) -> Value:
    return intrinsic("umax", fx.Uint32, fx.Uint32(a), fx.Uint32(b))
