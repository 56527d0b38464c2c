"""A stand-in for the HIP runtime, as FlyDSL's host code and torch's device queries see it."""

from __future__ import annotations

import ctypes
import os
import struct
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from flydsl._mlir.execution_engine import ExecutionEngine
from flydsl.compiler import jit_executor

from native_core.torch_private import cuda
from native_flydsl import device, launch
from native_flydsl.testing.code_object import ARCHES, Kernel
from native_flydsl.testing.dispatch import Dispatch, Shape
from native_flydsl.testing.faults import Fault
from native_flydsl.testing.toolkit import make_toolkit


class Launch(NamedTuple):
    """A launch that ran to its end."""

    kernel: Kernel
    grid: Shape
    block: Shape
    device: int
    stream: int
    instructions: int
    """Executed, summed over the waves. A measure of work, not of time."""


class Emulator:
    """Inside `with`, FlyDSL compiles for `arch` and its launches run on the CPU.

    A kernel may touch the CPU tensors among its launch's arguments, and those in `reachable`.
    torch's device queries describe `devices` GPUs; a CPU tensor's index, -1, is the current one.
    `seed` decides the order of waves and what registers start with. For use by one thread.
    """

    def __init__(
        self, arch: str = "gfx950", *, compute_units: int = 2, devices: int = 1, seed: int = 0
    ) -> None:
        if arch not in ARCHES.values():
            raise ValueError(f"the emulator runs {' and '.join(ARCHES.values())}, not {arch!r}")
        self.arch, self.compute_units, self.devices = arch, compute_units, devices
        self.current_device = 0
        self.current_stream = 0
        self.reachable: list[torch.Tensor] = []
        self.launches: list[Launch] = []
        self._noise = np.random.default_rng(seed)
        self._arguments: tuple[Any, ...] = ()
        self._errors: list[BaseException] = []

    def __enter__(self) -> Emulator:
        with ExitStack() as stack:
            rocm = make_toolkit(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            variables = {"ROCM_PATH": str(rocm), "FLYDSL_GPU_ARCH": self.arch, "ARCH": self.arch}
            stack.enter_context(mock.patch.dict(os.environ, variables))
            call = jit_executor.CallState.__call__
            for owner, name, replacement in (
                (jit_executor, "_resolve_runtime_libs", list),
                (jit_executor, "ExecutionEngine", _make_engine),
                (jit_executor.CallState, "__call__", lambda *a: self._call(call, *a)),
                (launch, "hip_last_error", lambda: int),  # errors are raised instead
                (torch.cuda, "get_device_properties", self._properties),
            ):
                stack.enter_context(mock.patch.object(owner, name, replacement))
            for path in cuda.ENTER, cuda.LEAVE:
                stack.enter_context(mock.patch(path, _exchange_device))
            # A CPU build of torch has no streams.
            stack.enter_context(mock.patch(cuda.STREAM, lambda _: self.current_stream, create=True))
            _forget_devices()
            stack.callback(_forget_devices)
            _active.append(self)
            stack.callback(_active.pop)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def _properties(self, index: int) -> SimpleNamespace:
        if index >= self.devices:
            raise AssertionError("Invalid device id")
        return SimpleNamespace(
            name=f"emulated {self.arch}",
            gcnArchName=f"{self.arch}:sramecc+:xnack-",
            multi_processor_count=self.compute_units,
        )

    def _call(self, call: Callable[..., Any], state: Any, arguments: tuple[Any, ...]) -> Any:
        self._arguments = arguments
        try:
            result = call(state, arguments)
            if self._errors:
                raise self._errors[0]
            return result
        finally:
            self._arguments, self._errors = (), []

    def _launch(
        self, kernel: Kernel, shapes: tuple[Shape, Shape], lds: int, stream: int, parameters: Any
    ) -> None:
        slots = [s for s in kernel.metadata.get(".args", []) if "hidden" not in s[".value_kind"]]
        values = [ctypes.string_at(parameters[i], slot[".size"]) for i, slot in enumerate(slots)]
        given = [getattr(argument, "torch_tensor", argument) for argument in self._arguments]
        tensors = [t for t in (*given, *self.reachable) if isinstance(t, torch.Tensor)]
        if not all(tensor.is_cpu for tensor in tensors):
            raise Fault("the emulator takes CPU tensors only")
        dispatch = Dispatch(kernel, *shapes, lds, self._noise)
        dispatch.run(values, tensors)
        done = Launch(kernel, *shapes, self.current_device, stream, dispatch.instructions)
        self.launches.append(done)


class _Module(NamedTuple):
    image: bytes
    device: int
    kernels: dict[bytes, Kernel]


# Compiled host code keeps its handles and callbacks for good, so they outlive an `Emulator`.
# A handle is a position in one of these lists, plus 1.
_active: list[Emulator] = []
_modules: list[_Module] = []
_kernels: list[Kernel] = []


def _callback(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """ctypes would swallow an exception, so keep it for when the host code has returned."""

    def wrap(function: Callable[..., Any]) -> Any:
        def guarded(*arguments: Any) -> Any:
            if not _active:
                raise Fault("a function that was loaded in the emulator runs only there")
            emulator = _active[-1]
            try:
                return None if emulator._errors else function(emulator, *arguments)
            except BaseException as error:
                emulator._errors.append(error)
                return None

        return ctypes.CFUNCTYPE(*signature)(guarded)

    return wrap


@_callback(c_void_p, c_void_p)
def _load_module(emulator: Emulator, address: int) -> int:
    # The section headers end the file.
    start, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(address, 62))
    _modules.append(
        _Module(ctypes.string_at(address, start + size * count), emulator.current_device, {})
    )
    return len(_modules)


@_callback(c_void_p, c_void_p, c_char_p)
def _get_function(emulator: Emulator, handle: int, name: bytes) -> int:
    image, loaded_on, kernels = _modules[handle - 1]
    if name not in kernels:
        kernels[name] = Kernel(image, name.decode())
        _kernels.append(kernels[name])
    if (kernels[name].arch, loaded_on) != (emulator.arch, emulator.current_device):
        raise Fault(
            f"{kernels[name].arch} code loaded on device {loaded_on} is launched "
            f"on device {emulator.current_device}, a {emulator.arch}"
        )
    return _kernels.index(kernels[name]) + 1


@_callback(None, c_void_p, *[c_size_t] * 6, c_int32, c_size_t, ctypes.POINTER(c_void_p))
def _launch_kernel(emulator: Emulator, handle: int, *arguments: Any) -> None:
    emulator._launch(_kernels[handle - 1], (arguments[:3], arguments[3:6]), *arguments[6:])


def _make_engine(module: Any, opt_level: int, shared_libs: list[str]) -> Any:
    engine = ExecutionEngine(module, opt_level=opt_level)
    # Unloading can happen while Python shuts down, so what does nothing must not be Python.
    idle = ctypes.CDLL(None).getpid
    symbols = dict.fromkeys(("ModuleUnload", "StreamCreate", "StreamDestroy"), idle) | {
        "StreamSynchronize": idle,
        "ModuleLoad": _load_module,
        "ModuleGetFunction": _get_function,
        "LaunchKernel": _launch_kernel,
    }
    for name, function in symbols.items():
        engine.raw_register_runtime(f"mgpu{name}", ctypes.cast(function, c_void_p))
    return engine


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous, _active[-1].current_device = _active[-1].current_device, index
    return previous


def _forget_devices() -> None:
    for query in (device.describe, device.resolve_rocm_arch, device.is_supported_arch):
        query.cache_clear()
