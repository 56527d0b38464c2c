"""A plan in the making, for ops that put theirs together from several functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from native_core.plan.types import (
    ALIGNMENT,
    Allocate,
    Copy,
    Launch,
    Output,
    Plan,
    Reference,
    Scratch,
    View,
    Zero,
    contiguous_strides,
)


class Source(NamedTuple):
    """An input, or a copy of it."""

    reference: Reference
    strides: Sequence[int]
    align: int = ALIGNMENT


class Steps:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.launches: list[Launch | Copy | Zero] = []
        self._scratch: list[Allocate] = []
        self._outputs: list[Allocate | None] = []
        #: The kernels, as `explain` names them.
        self.names: list[str] = []

    def output(self, shape: Sequence[int], dtype: str, **layout: Any) -> Output:
        """`layout` is the rest of an `Allocate`."""
        self._outputs.append(Allocate(shape, dtype, **layout))
        return Output(len(self._outputs) - 1)

    def output_if(
        self, wanted: bool, shape: Sequence[int], dtype: str, **layout: Any
    ) -> Output | None:
        if wanted:
            return self.output(shape, dtype, **layout)
        self._outputs.append(None)
        return None

    def scratch(
        self, shape: Sequence[int], dtype: str = "float32", strides: Sequence[int] | None = None
    ) -> Scratch:
        self._scratch.append(Allocate(shape, dtype, strides))
        return Scratch(len(self._scratch) - 1)

    def source(self, view: View, as_it_is: bool, strides: Sequence[int] | None = None) -> Source:
        """The view itself, or else a copy that is contiguous or has these dense `strides`."""
        if as_it_is:
            return Source(view, view.strides, view.align)
        copy = self.scratch(view.shape, view.dtype, strides)
        self.launches.append(Copy(copy, view))
        return Source(copy, strides or contiguous_strides(view.shape))

    def plan(self, in_place: bool = False) -> Plan:
        return Plan(" ".join(self.names), self._outputs, self.launches, self._scratch, in_place)
