"""From a plan to a program, and running that in Python. `gate/program.h` runs it in the gate."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from native_core.base.errors import KernelMissing, KernelUnavailable
from native_core.plan.outputs import Placement, Way
from native_core.plan.program import Assign, Buffer, Invoke, Kernel, Pointer, Program, Resize, Step
from native_core.plan.tape import Traced, pin, plain
from native_core.plan.types import Allocate, Copy, Launch, Output, Plan, Scratch, Spec, View
from native_core.runtime.kernels import KernelMemo
from native_core.torch_private.modes import unseen_by_autograd

# A launch can fail by accident, as in a capture that has gone wrong. So many in a row are none.
_LASTING_FAILURES = 3


class Execution:
    """A plan, for a call with so many `tensors`.

    `targets` has, for each output, the slot of the given tensor that must receive it, or None.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: int,
        targets: Sequence[int | None] = (),
        placement: Placement = (),
    ) -> None:
        self.specs: list[Spec] = []
        self._ways = dict(placement)
        self._buffers: list[Buffer] = []
        self._first_buffer = tensors
        self._before: list[Step] = []
        self._after: list[Step] = []

        pairs = list(zip(plan.outputs, targets or [None] * len(plan.outputs), strict=True))
        outputs = [self._destination(*pair) for pair in pairs]
        results = [
            target if target is not None and isinstance(output, Allocate) else slot
            for (output, target), slot in zip(pairs, outputs, strict=True)
        ]
        scratch = list(map(self._allocate, plan.scratch))
        self._slots: dict[type, Sequence[int | None]] = {Output: outputs, Scratch: scratch}
        steps = [self._step(launch, plan.outputs) for launch in plan.launches]
        self.program = Program(self._buffers, [*self._before, *steps, *self._after], results)
        self._allocations = list(map(_plain_buffer, self._buffers))
        self._launches = [_PlainLaunch(step) for step in steps if isinstance(step, Invoke)]

    def _destination(self, output: Allocate | View | None, target: int | None) -> int | None:
        """The slot that the kernels write."""
        if not isinstance(output, Allocate):
            return None if output is None else output.slot
        if target is None:
            return self._allocate(output)
        way, resize = self._ways[target], Resize(target, Buffer(*output[:3]))
        if way not in (Way.COPIED, Way.RESIZED_AND_COPIED):
            self._before += [resize] if way is Way.RESIZED else []
            return target
        temporary = self._allocate(output)
        self._after += [resize] if way is Way.RESIZED_AND_COPIED else []
        self._after.append(Assign(target, temporary))
        return temporary

    def _allocate(self, tensor: Allocate) -> int:
        self._buffers.append(Buffer(*tensor[:3]))
        return self._first_buffer + len(self._buffers) - 1

    def _slot(self, reference: Any) -> Any:
        if type(reference) is View:
            return reference.slot
        return self._slots[type(reference)][reference.number]

    def _step(self, launch: Launch | Copy, outputs: Sequence[Any]) -> Step:
        if isinstance(launch, Copy):
            return Assign(*map(self._slot, launch))
        arguments, overwrites = list[Any](), False
        for argument in launch.arguments:
            kind = type(argument)
            if kind is View or kind is Output or kind is Scratch:
                slot = self._slot(argument)
                if self._ways.get(slot) is Way.IN_PLACE:
                    overwrites |= kind is Output or any(argument is output for output in outputs)
                arguments.append(0 if slot is None else Pointer(slot))
            else:
                arguments.append(0 if argument is None else argument)
        self.specs.append(_pinned(launch.spec))
        return Invoke(len(self.specs) - 1, arguments, overwrites)

    def run(self, memo: KernelMemo, tensors: Sequence[Tensor]) -> Any:
        """The op's result. If it raises `KernelUnavailable`, the inputs are as they were."""
        x = tensors[0]
        index = x.get_device()
        place = memo.place_of(index)
        kernels = [memo.find(spec, place) for spec in self.specs]
        slots = [*tensors]
        for shape, dtype, strides in self._allocations:
            try:
                if strides:
                    slots.append(x.new_empty_strided(shape, strides, dtype=dtype))
                else:
                    slots.append(x.new_empty(shape, dtype=dtype))
            except torch.OutOfMemoryError:
                if len(slots) in self.program.results:
                    raise
                raise KernelUnavailable("there is no memory for a kernel's scratch") from None
        # A copy-on-write tensor gets memory of its own, which moves every view of its storage.
        for slot in self._ways:
            slots[slot].untyped_storage().data_ptr()
        self._take_steps(kernels, index, slots)
        results = [None if slot is None else slots[slot] for slot in self.program.results]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _take_steps(self, kernels: list[Kernel], index: int, slots: list[Tensor]) -> None:
        input_is_lost = False
        for step in self.program.steps:
            if isinstance(step, Invoke):
                kernel = kernels[step.kernel]
                try:
                    self._launches[step.kernel](kernel, index, slots)
                except KernelUnavailable as error:
                    if input_is_lost:
                        lost = "a launch failed after an earlier one had overwritten the input"
                        raise RuntimeError(f"native-ops: {lost}") from error
                    kernel.failures += 1
                    if kernel.failures < _LASTING_FAILURES:
                        raise
                    raise KernelMissing(str(error)) from error
                kernel.failures = 0
                input_is_lost |= step.overwrites
            elif isinstance(step, Assign):
                slots[step.target].copy_(slots[step.source])
            else:
                shape, _, strides = _plain_buffer(step.to)
                with unseen_by_autograd():  # as aten's resize is, even in a composite
                    slots[step.slot].resize_(shape)
                    if strides:
                        slots[step.slot].as_strided_(shape, strides)


class _PlainLaunch:
    """An `Invoke` with this call's numbers, ready to be made many times."""

    def __init__(self, step: Invoke) -> None:
        self.arguments = list(map(plain, step.arguments))
        self.pointers, self.tables = [], []
        for position, argument in enumerate(self.arguments):
            if type(argument) is Pointer:
                self.pointers.append((position, argument.slot))
            elif type(argument) is list:
                self.tables.append(array("q", map(plain, argument)))
                self.arguments[position] = self.tables[-1].buffer_info()[0]

    def __call__(self, kernel: Kernel, index: int, slots: list[Tensor]) -> None:
        arguments = self.arguments.copy()
        for position, slot in self.pointers:
            arguments[position] = kernel.pointer(slots[slot])  # type: ignore[index]
        kernel.launch(index, *arguments)


def _plain_buffer(buffer: Buffer) -> tuple[list[int], torch.dtype, list[int]]:
    shape, strides = (list(map(plain, numbers)) for numbers in (buffer.shape, buffer.strides or ()))
    return shape, getattr(torch, buffer.dtype), strides


def _pinned(value: Any) -> Any:
    """A spec is compiled in, so the gate must see that its numbers stay the same."""
    if type(value) is Traced:
        return pin(value)
    if isinstance(value, tuple):
        items = map(_pinned, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, _pinned(getattr(value, field.name)))
    return value
