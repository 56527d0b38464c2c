"""The numbers of a call that one recording leaves open. `arguments.h` reads them in that order.

They are each tensor's address, storage, sizes and strides, each `SymInt`, `float` and `Scalar`, and
a number in a tensor's place. All else is the call's *signature*, and has recordings of its own:
dtypes, ranks, dims, flags, other integers, and whether a `Scalar` is an int, a float or a bool.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from native_core.base.dtypes import type_name
from native_core.plan.tape import Number, Tape, pin
from native_core.torch_private.schema import Schema, tensors_among
from native_core.torch_private.tensors import address, storage_id


class Operand(NamedTuple):
    """What may be known of a tensor argument."""

    slot: int
    address: Number
    storage: Number
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    dtype: str
    itemsize: int

    @staticmethod
    def of(slot: int, tensor: Tensor) -> Operand:
        place = address(tensor), storage_id(tensor)
        element = type_name(tensor.dtype), tensor.itemsize
        return Operand(slot, *place, tuple(tensor.shape), tensor.stride(), *element)


class Question:
    """One call, with an `Operand` for each tensor and a tuple for each list."""

    def __init__(self, schema: Schema, values: Sequence[Any], tape: Tape | None = None) -> None:
        self.schema, self.tape = schema, tape
        self.tensors = tensors_among(values)
        self.operands: list[Operand] = []
        self.values = [
            self._describe(value, parameter.may_vary or parameter.is_tensor)
            for parameter, value in zip(schema.parameters, values, strict=True)
        ]

    def pin(self) -> None:
        """Make the answer hold for these sizes and strides, and addresses modulo 16, alone."""
        for operand in self.operands:
            for number in *operand.shape, *operand.strides, operand.address & 15:
                pin(number)
        for value in self.values:
            for number in value if type(value) is tuple else (value,):
                pin(number)

    def _describe(self, value: Any, may_change: bool) -> Any:
        if type(value) is list:
            return tuple([self._describe(item, may_change) for item in value])
        if isinstance(value, Tensor):
            operand = Operand.of(len(self.operands), value)
            self.operands.append(_traced(operand, self.tape.input) if self.tape else operand)
            return self.operands[-1]
        is_open = may_change and type(value) in (int, float)
        return self.tape.input(value) if self.tape and is_open else value


def _traced(operand: Operand, trace: Callable[[int], Number]) -> Operand:
    slot, start, storage, shape, strides, dtype, itemsize = operand
    place = trace(start), trace(storage)
    layout = tuple(map(trace, shape)), tuple(map(trace, strides))
    return Operand(slot, *place, *layout, dtype, itemsize)
