"""What answers a call: tensors to allocate, steps to take, and results to return.

Tensors are named by *slot*: first the call's own, in order, and then the buffers. Sizes may be
traced. `runtime/execute.py` runs a program in Python, and `gate/program.h` in the gate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_uint64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from native_core.plan.question import Operand, Question
from native_core.plan.tape import Number


class Buffer(NamedTuple):
    shape: Sequence[Number]
    dtype: str
    strides: Sequence[Number] | None = None
    """None means contiguous."""


class Pointer(NamedTuple):
    """The address of a tensor's first element, or with no slot, the current stream."""

    slot: int | None


class Invoke(NamedTuple):
    kernel: int
    """Its place in the program's list of kernels."""
    arguments: Sequence[Any]
    """Numbers, `Pointer`s, and lists, which are passed as the address of their 64-bit items."""
    overwrites: bool = False
    """It may write over an input, after which no other kernel can take the call."""


class Resize(NamedTuple):
    slot: int
    to: Buffer


class Assign(NamedTuple):
    """`target.copy_(source)`"""

    target: int
    source: int


Step = Invoke | Resize | Assign


class Program(NamedTuple):
    buffers: Sequence[Buffer]
    steps: Sequence[Step]
    results: Sequence[int | None]
    """A slot for each of the op's results, or None for an absent one."""


@dataclass
class Kernel:
    launch: Callable[..., None]
    """`launch(device_index, *arguments)` uses that device's current stream. If it fails, it raises
    `KernelUnavailable`."""
    pointer: Callable[[Any], Any]
    """What `launch` takes for a tensor."""
    address: int = 0
    """Of a C function with tvm-ffi's calling convention, which is never unloaded. Without one, the
    gate cannot launch it."""
    stream: int = 0
    """The address of `int32_t f(int32_t device, void** stream)`, which gives the current one."""
    hits: c_uint64 = field(default_factory=c_uint64)
    failures: int = 0
    """Of launches, in a row."""


class InvalidProgram(ValueError):
    pass


def written_slots(question: Question) -> list[int]:
    pairs = zip(question.schema.parameters, question.values, strict=True)
    written = (v if type(v) is tuple else (v,) for parameter, v in pairs if parameter.is_written)
    return [item.slot for items in written for item in items if type(item) is Operand]


def validate(program: Program, question: Question) -> None:
    """Raise `InvalidProgram` unless it does only what the op's schema allows."""
    schema, first = question.schema, len(question.operands)
    buffers, returns = range(first, first + len(program.buffers)), schema.returns
    if not schema.returns_tensors:
        raise InvalidProgram("the op returns a view, a list or a number")
    if len(program.results) != len(returns):
        raise InvalidProgram(f"it has {len(program.results)} results, and the op {len(returns)}")
    for number, (slot, parameter) in enumerate(zip(program.results, returns, strict=True)):
        if parameter is not None:
            if slot != question.values[parameter].slot:
                name = schema.parameters[parameter].name
                raise InvalidProgram(f"result {number} must be the argument `{name}`")
        elif slot is not None and (slot not in buffers or program.results.count(slot) > 1):
            raise InvalidProgram(f"result {number} must be a new tensor")

    writable = {*written_slots(question), *buffers}
    for step in program.steps:
        if isinstance(step, Invoke):
            used = {item.slot for item in step.arguments if type(item) is Pointer}
        else:
            used = {step.source} if isinstance(step, Assign) else set()
            if step[0] not in writable:
                raise InvalidProgram("it writes to an argument that the op only reads")
        if not used <= {*range(buffers.stop), None}:
            raise InvalidProgram("it names a buffer that it does not have")
