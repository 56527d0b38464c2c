"""A call as a plan sees it, with the numbers that one recording leaves open.

Those are each tensor's address, storage, alignment, sizes and strides, each `SymInt`, `float` and
`Scalar`, and a number in a tensor's place. `gate/arguments.h` reads them in that order. All else is
the call's *signature*, and has recordings of its own: dtypes, ranks, dims, flags, other integers,
and whether a `Scalar` is an int, a float or a bool.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from native_core.base.dtypes import type_name
from native_core.plan.lists import TensorList, summarise
from native_core.plan.tape import Number, Tape, pin_all
from native_core.plan.types import View
from native_core.torch_private.schema import Schema
from native_core.torch_private.tensors import address, storage_id


class Question:
    def __init__(self, schema: Schema, given: Sequence[Any], tape: Tape | None = None) -> None:
        self.schema, self.given, self.tape = schema, given, tape
        #: These three are indexed by slot. A place is an address and a storage's identity.
        self.tensors = schema.slots(given)
        self.views: list[View] = []
        self.places: list[tuple[Number, Number]] = []
        #: For each parameter. A tensor is a `View`, a list a tuple, and a dtype its name.
        self.values = [
            self._describe(value, parameter.may_vary or parameter.is_tensor)
            for parameter, value in zip(schema.parameters, given, strict=True)
        ]

    def pinned(self) -> Question:
        """The call in plain numbers. Its recording then holds only for these, at any address."""
        pin_all(tuple(self.values))
        return Question(self.schema, self.given)

    def _describe(self, value: Any, may_vary: bool) -> Any:
        if type(value) is list:
            if self.schema.has_long_lists and value and isinstance(value[0], torch.Tensor):
                numbers = summarise(value, next(iter(self.schema.long_lists(self.given).values())))
                return TensorList(self._describe(value[0], True), *map(self._input, numbers))
            return tuple([self._describe(item, may_vary) for item in value])
        if isinstance(value, torch.Tensor):
            self.places.append((self._input(address(value)), self._input(storage_id(value))))
            shape, strides, dtype, align, _ = View.of(value)
            align = self._input(align)
            shape, strides = (tuple(map(self._input, numbers)) for numbers in (shape, strides))
            self.views.append(View(shape, strides, dtype, align, len(self.views)))
            return self.views[-1]
        if type(value) is torch.dtype:
            return type_name(value)
        return self._input(value) if may_vary and type(value) in (int, float) else value

    def _input(self, number: float) -> Number:
        return self.tape.input(number) if self.tape else number
