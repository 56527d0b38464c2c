"""Running a program in Python. `gate/program.h` runs it in the gate."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from native_core.base.errors import KernelMissing, KernelUnavailable
from native_core.plan.program import Program, Slot
from native_core.plan.tape import plain
from native_core.plan.types import Allocate, Copy, Launch, Part, Zero, contiguous_strides
from native_core.runtime.kernels import Kernel, KernelMemo
from native_core.torch_private.modes import unseen_by_autograd

# A launch can fail by accident, as in a capture that has gone wrong. So many in a row are none.
_LASTING_FAILURES = 3


def execute(program: Program, memo: KernelMemo, tensors: Sequence[Tensor]) -> Any:
    """The op's result. If it raises `KernelUnavailable`, the inputs are as they were."""
    slots, index = [*tensors], tensors[0].get_device()
    place = memo.place_of(index)
    kernels = iter([memo.find(spec, place) for spec in program.specs])
    for buffer in program.buffers:
        try:
            slots.append(_allocate(buffer, slots))
        except torch.OutOfMemoryError:
            if len(slots) in program.results:
                raise
            raise KernelUnavailable("there is no memory for a kernel's scratch") from None
    # A copy-on-write tensor gets memory of its own, which moves every view of its storage.
    for slot in program.written:
        slots[slot].untyped_storage().data_ptr()

    for number, step in enumerate(program.steps):
        if type(step) is Launch:
            try:
                _launch(next(kernels), index, step.arguments, slots)
            except KernelUnavailable as error:
                if program.first_update is None or number <= program.first_update:
                    raise
                lost = "a launch failed after an earlier one had overwritten the input"
                raise RuntimeError(f"native-ops: {lost}") from error
        else:
            _change(slots[step.target.number], step, slots)
    results = [None if slot is None else slots[slot] for slot in program.results]
    return results[0] if len(results) == 1 else tuple(results) or None


def _allocate(buffer: Allocate | Part, slots: list[Tensor]) -> Tensor:
    x, shape, dtype = slots[0], [*map(plain, buffer.shape)], getattr(torch, buffer.dtype)
    if isinstance(buffer, Part):
        storage, offset = slots[buffer.of.number].untyped_storage(), plain(buffer.offset)
        part = x.new_empty(0, dtype=dtype)
        return part.set_(storage, offset // dtype.itemsize, shape, contiguous_strides(shape))
    if buffer.strides:
        return x.new_empty_strided(shape, [*map(plain, buffer.strides)], dtype=dtype)
    return x.new_empty(shape, dtype=dtype)


def _launch(kernel: Kernel, index: int, arguments: Sequence[Any], slots: list[Tensor]) -> None:
    values, tables = [*map(plain, arguments)], []
    for position, value in enumerate(values):
        if type(value) is Slot:
            values[position] = kernel.pointer(slots[value.number])
        elif type(value) is list:
            tables.append(array("q", map(plain, value)))
            values[position] = tables[-1].buffer_info()[0]
    try:
        kernel.launch(index, *values)
    except KernelUnavailable as error:
        kernel.failures += 1
        if kernel.failures < _LASTING_FAILURES:
            raise
        raise KernelMissing(str(error)) from error
    kernel.failures = 0


def _change(target: Tensor, step: Any, slots: list[Tensor]) -> None:
    if type(step) is Copy:
        target.copy_(slots[step.source.number])  # type: ignore[union-attr]
    elif type(step) is Zero:
        target.zero_()
    else:
        shape = [*map(plain, step.to.shape)]
        with unseen_by_autograd():  # as aten's resize is, even in a composite
            target.resize_(shape)
            if step.to.strides:
                target.as_strided_(shape, [*map(plain, step.to.strides)])
