"""Running a program in Python. `gate/program.h` runs it in the gate."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from native_core.base.errors import KernelMissing, KernelUnavailable
from native_core.plan.lists import Addresses, address_table
from native_core.plan.program import Program, Slot
from native_core.plan.tape import plain
from native_core.plan.types import Allocate, Copy, Launch, Part, Zero, contiguous_strides
from native_core.runtime.kernels import Kernel, KernelMemo
from native_core.torch_private.modes import unseen_by_autograd

# A launch can fail by accident, as in a capture that has gone wrong. So many in a row are none.
_LASTING_FAILURES = 3


def execute(
    program: Program,
    memo: KernelMemo,
    tensors: Sequence[Tensor],
    lists: Mapping[int, list[Tensor]] = MappingProxyType({}),
) -> Any:
    """The op's result. If it raises `KernelUnavailable`, the inputs are as they were.

    `lists` has the long lists that some of the slots stand for.
    """
    slots, index = [*tensors], tensors[0].get_device()
    place = memo.place_of(index)
    allocators, launchers = _prepared(program)
    launches = zip(launchers, [memo.find(spec, place) for spec in program.specs], strict=True)
    for allocate in allocators:
        try:
            slots.append(allocate(slots))
        except torch.OutOfMemoryError:
            if len(slots) in program.results:
                raise
            slots.clear()  # aten needs the results' memory, and a traceback can outlive this call
            raise KernelUnavailable("there is no memory for a kernel's scratch") from None
    # A copy-on-write tensor gets memory of its own, which moves every view of its storage.
    for slot in program.written:
        for tensor in lists.get(slot) or [slots[slot]]:
            tensor.untyped_storage().data_ptr()
    addresses = array("q", address_table([*lists.values()])) if lists else None

    for number, step in enumerate(program.steps):
        if type(step) is Launch:
            launch, kernel = next(launches)
            try:
                launch(kernel, index, slots, addresses)
            except KernelUnavailable as error:
                if program.first_update is None or number <= program.first_update:
                    raise
                lost = "a launch failed after an earlier one had overwritten the input"
                raise RuntimeError(f"native-ops: {lost}") from error
        else:
            _change(slots[step.target.number], step, slots)
    results = [None if slot is None else slots[slot] for slot in program.results]
    return results[0] if len(results) == 1 else tuple(results) or None


@lru_cache(maxsize=1024)
def _prepared(program: Program) -> tuple[list[Callable[..., Tensor]], list[Callable[..., None]]]:
    """Each allocation and launch with its numbers worked out, since most programs run again."""
    launches = [_launcher(step.arguments) for step in program.steps if type(step) is Launch]
    return [*map(_allocator, program.buffers)], launches


def _allocator(buffer: Allocate | Part) -> Callable[[list[Tensor]], Tensor]:
    shape, dtype = [*map(plain, buffer.shape)], getattr(torch, buffer.dtype)
    if isinstance(buffer, Part):
        view = plain(buffer.offset) // dtype.itemsize, shape, contiguous_strides(shape)
        return lambda slots: (
            slots[0]
            .new_empty(0, dtype=dtype)
            .set_(slots[buffer.of.number].untyped_storage(), *view)
        )
    if strides := [*map(plain, buffer.strides or ())]:
        return lambda slots: slots[0].new_empty_strided(shape, strides, dtype=dtype)
    return lambda slots: slots[0].new_empty(shape, dtype=dtype)


def _launcher(arguments: Sequence[Any]) -> Callable[..., None]:
    fixed = [array("q", map(plain, a)) if type(a) is list else plain(a) for a in arguments]
    pointers = [(at, value.number) for at, value in enumerate(fixed) if type(value) is Slot]
    tables = [(at, value) for at, value in enumerate(fixed) if type(value) in (array, Addresses)]

    def launch(kernel: Kernel, index: int, slots: list[Tensor], addresses: Any) -> None:
        values = fixed.copy()
        for position, slot in pointers:
            values[position] = kernel.pointer(slots[slot])
        for position, table in tables:
            values[position] = (addresses if type(table) is Addresses else table).buffer_info()[0]
        try:
            kernel.launch(index, *values)
        except KernelUnavailable as error:
            kernel.failures += 1
            if kernel.failures < _LASTING_FAILURES:
                raise
            raise KernelMissing(str(error)) from error
        kernel.failures = 0

    return launch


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
