"""From a kernel's description to something that launches it: memory, then the prebuilt kernels,
then the disk cache, then the compiler."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from native_core.base import disk
from native_core.base.errors import Decline, KernelMissing, KernelPending
from native_core.base.interrupts import reraise_interrupt
from native_core.gate.link import forget
from native_core.kit.kernels import Kernel, KernelMemo, Spec, brief
from native_core.plugin import KernelUnavailable
from native_core.runtime import compiling, sources
from native_core.runtime.backend import Track
from native_core.runtime.counts import CacheInfo
from native_core.torch_private import cuda
from native_core.torch_private.tensors import address
from native_cutedsl import archives, compiler, store
from native_cutedsl.device import describe
from native_cutedsl.loader import Compiled

__all__ = ["CacheInfo", "KernelCache", "Spec", "precompile", "precompile_calls"]

_NOT_PREBUILT = "some kernels are not prebuilt"

_refusals: list[set[tuple[Spec, str]]] = []  # one for each open `precompile_calls`


class KernelCache(KernelMemo):
    """The kernels that this process has asked for, by spec and arch.

    A spec's `build()` gives an object whose `@cute.jit __call__` takes annotated scalars and then
    a stream.
    """

    def __init__(self) -> None:
        super().__init__("CuTeDSL", _arch_of, _kernel)


def _arch_of(index: int) -> str:
    device = describe(index)
    if isinstance(device, Decline):
        raise KernelMissing(device.reason)
    return device.arch


def _kernel(spec: Spec, arch: str) -> Kernel:
    function, c_address = _obtain(spec, arch)
    return Kernel(_on_device(function), address, c_address, _current_stream())


def precompile(
    specs: Iterable[Spec], arch: str, jobs: int | None = None, track: Track | None = None
) -> None:
    """Put those that are not prebuilt in the disk cache, compiling in parallel. Needs no GPU.

    Raises OSError if they cannot be saved, and RuntimeError if one does not compile.
    """
    wanted = [spec for spec in specs if _is_persistent(spec) and not archives.find(spec, arch)]
    if wanted and (obstacle := compiler.obstacle()):
        raise RuntimeError(f"{_NOT_PREBUILT}, and {obstacle.why}. To fix it: {obstacle.fix}")
    paths = {spec: store.entry_path(spec, arch) for spec in wanted}
    if missing := {spec: path for spec, path in paths.items() if not disk.is_sound(path)}:
        from native_cutedsl.misses import compile_all

        compile_all(missing, arch, jobs or len(os.sched_getaffinity(0)), track)


@contextmanager
def precompile_calls(track: Track | None = None) -> Iterator[None]:
    """Calls in this block fall back rather than compile. Their kernels are precompiled after it."""
    refused: set[tuple[Spec, str]] = set()
    _refusals.append(refused)
    forget()  # or a call that the gate declines, for want of a kernel, would go unnoticed
    try:
        yield
    finally:
        _refusals.pop()
        forget()
    for arch in {arch for _, arch in refused}:
        precompile([spec for spec, wanted_for in refused if wanted_for == arch], arch, track=track)


def _is_persistent(spec: Spec) -> bool:
    return getattr(spec, "persistent", True) and sources.has_source(type(spec).__module__)


def _obtain(spec: Spec, arch: str) -> Compiled:
    if kernel := archives.load(spec, arch):
        return kernel
    if obstacle := compiler.obstacle():
        cure = f"{obstacle.why}. To fix it: {obstacle.fix}"
        if any(archives.usable_for(spec, arch)) and not compiling.is_required():
            # Nothing is amiss: a rare kernel is left to the compiler, and the user wants none.
            raise KernelPending(f"its kernel is not in the prebuilt set, and {cure}")
        raise KernelMissing(f"{_NOT_PREBUILT} for {arch} (see `native-ops doctor`), and {cure}")
    path = store.claim_entry(spec, arch) if _is_persistent(spec) else None
    if path and (kernel := store.load(path)):
        return kernel
    if _refusals and not compiling.is_required():
        for refused in _refusals:
            refused.add((spec, arch))
        raise KernelPending("its kernel will be compiled afterwards")
    compiling.permit(spec, arch)
    from native_cutedsl.misses import compile_one  # which a cached kernel does without

    return compile_one(spec, arch, path)


def _on_device(function: Callable[..., None]) -> Callable[..., None]:
    """Add what torch does not give a Python kernel: a device guard and the current stream."""

    def launcher(index: int, *scalars: float) -> None:
        previous = cuda.enter_device(index)
        try:
            function(*scalars, cuda.current_stream(index))
        except Exception as error:
            reraise_interrupt(error)
            raise KernelUnavailable(f"a CuTeDSL kernel did not launch: {brief(error)}") from error
        finally:
            if previous != index:
                cuda.leave_device(previous)

    return launcher


@cache
def _current_stream() -> int:
    """The address of the function in torch's stable C interface that gives the current stream."""
    if not torch.version.cuda:  # kernels can be compiled all the same
        return 0
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0
