"""Compile a `@flyc.jit` function and call it as torch would: on the right device and stream."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl._mlir.extras import types
from flydsl.compiler import jit_executor

from native_core.plugin import KernelUnavailable
from native_core.torch_private import cuda
from native_core.torch_private.tensors import address

_Slots = list[tuple[type, Callable[[Any, ctypes.c_int64], None]]]


class Input(fx.Int64, width=64, signed=True, ir_type=types.i64):  # type: ignore[call-arg]
    """Annotates a tensor that arrives as its address. A copy-on-write tensor stays shared."""

    def __c_abi_spec__(self) -> _Slots:
        def fill(tensor: Any, slot: ctypes.c_int64) -> None:
            if isinstance(tensor, torch.Tensor):
                slot.value = address(tensor)

        return [(ctypes.c_int64, fill)]


class Output(fx.Int64, width=64, signed=True, ir_type=types.i64):  # type: ignore[call-arg]
    """As `Input`, for a tensor that is written: a copy-on-write one gets storage of its own."""

    def __c_abi_spec__(self) -> _Slots:
        def fill(tensor: Any, slot: ctypes.c_int64) -> None:
            if isinstance(tensor, torch.Tensor):
                slot.value = tensor.data_ptr()

        return [(ctypes.c_int64, fill)]


def compile_kernel(function: Any, device_index: int) -> Callable[..., None]:
    """Compile `function` and load it on a device.

    Its parameters are annotated as `Input`, `Output` or numbers, and the last as `fx.Stream`.
    FlyDSL calls a function in order to compile it, so given zeros it must launch nothing.
    """
    last_error = hip_last_error()
    zeros = [p.annotation(0) for p in inspect.signature(function.func).parameters.values()]
    previous = cuda.enter_device(device_index)
    try:
        last_error()  # an earlier error is not this kernel's
        compiled = flyc.compile(function, *zeros)
        if error := last_error():
            raise RuntimeError(f"loading its code gave HIP error {error}")
    finally:
        cuda.leave_device(previous)

    def launcher(*arguments: object) -> None:
        previous = cuda.enter_device(device_index)
        try:
            compiled(*arguments, cuda.current_stream(device_index))
            if error := last_error():
                raise KernelUnavailable(f"a FlyDSL kernel did not launch: HIP error {error}")
        finally:
            if previous != device_index:
                cuda.leave_device(previous)

    return launcher


def hip_last_error() -> Callable[[], int]:
    """`hipGetLastError`, of the HIP library that FlyDSL's runtime links.

    That runtime prints a failure and carries on, which would pass off unwritten outputs as results.
    """
    return ctypes.CDLL(jit_executor._resolve_runtime_libs()[0]).hipGetLastError
