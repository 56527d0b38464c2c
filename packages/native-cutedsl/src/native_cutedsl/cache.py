"""From a kernel's description to something that launches it: memory, then disk, then compiler."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError

import torch

from native_core import disk
from native_core.backend import Track
from native_core.kit.counts import CacheInfo
from native_core.kit.kernels import Kernel, KernelMemo, Spec, brief
from native_core.override import Decline, KernelMissing
from native_core.plugin import (
    KernelUnavailable,
    record_compile,
    settings,
    warn_once,
)
from native_core.replay import STREAM, Address, Replay
from native_core.torch_private import cuda
from native_core.torch_private.tensors import address
from native_cutedsl import store
from native_cutedsl.device import describe

__all__ = ["CacheInfo", "KernelCache", "Launcher", "Spec", "precompile", "precompile_calls"]

Launcher = Callable[..., None]
"""`launcher(device_index, *scalars)` launches on that device's current stream."""


_FORBIDDEN = "a kernel is not in the cache, and NATIVE_OPS_COMPILE=never"
_refusals: list[set[tuple[Spec, str]]] = []  # one for each open `precompile_calls`


class KernelCache(KernelMemo):
    """The kernels that this process has asked for, by spec and arch.

    A spec's `build()` gives an object whose `@cute.jit __call__` takes annotated scalars and then
    a stream.
    """

    def __init__(self) -> None:
        super().__init__("CuTeDSL", _arch_of, _kernel)

    def get(self, spec: Spec, arch: str) -> Launcher:
        """The launcher of `spec`. Raises `KernelUnavailable` if it cannot be had."""
        return self.find(spec, arch).launch

    def replay(
        self,
        spec: Spec,
        arch: str,
        arguments: Sequence[int | float | Address | list[int]],
        buffers: Sequence[tuple[Sequence[int], torch.dtype]],
    ) -> Replay | None:
        """A launch of `spec` for the C++ gate to repeat. None unless it was loaded from disk."""
        if (kernel := self.peek(spec, arch)) and kernel.address:
            return Replay(kernel.address, [*arguments, STREAM], buffers, kernel.stream, kernel.hits)
        return None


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
    """Put `specs` in the disk cache, compiling in parallel processes. Needs no GPU."""
    kept = {spec for spec in specs if getattr(spec, "persistent", True)}
    missing = [spec for spec in kept if not disk.is_sound(store.entry_path(spec, arch))]
    if missing:
        jobs = min(jobs or len(os.sched_getaffinity(0)), len(missing))
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            pending = [pool.submit(_fill, spec, arch, settings.cache_dir) for spec in missing]
            finished = as_completed(pending)
            for done in track(finished, len(pending)) if track else finished:
                done.result()


@contextmanager
def precompile_calls(track: Track | None = None) -> Iterator[None]:
    """Calls in this block fall back rather than compile. Their kernels are precompiled after it."""
    refused: set[tuple[Spec, str]] = set()
    _refusals.append(refused)
    before, settings.compile = settings.compile, "never"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{_FORBIDDEN}")
            yield
    finally:
        settings.compile = before
        _refusals.pop()
    for arch in {arch for _, arch in refused}:
        precompile([spec for spec, wanted_for in refused if wanted_for == arch], arch, track=track)


def _fill(spec: Spec, arch: str, cache_dir: Path) -> None:
    settings.cache_dir, settings.compile = cache_dir, "allow"
    _obtain(spec, arch)
    if not store.entry_path(spec, arch).exists():
        raise OSError(f"compiled kernels cannot be saved in {cache_dir}")


def _obtain(spec: Spec, arch: str) -> store.Compiled:
    if not getattr(spec, "persistent", True):
        return _compile(spec, arch)
    path = store.entry_path(spec, arch)
    with ExitStack() as held:
        try:
            disk.claim_directory(path.parent)
            if kernel := _load(path):
                return kernel
            from filelock import FileLock  # a slow import, which a cached kernel does without

            held.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _warn_unsaved(error)
            return _compile(spec, arch)
        if kernel := _load(path):  # another process compiled it while this one waited
            return kernel
        compiled = _compile(spec, arch)
        try:
            store.save(compiled.function, path)
        except (OSError, CalledProcessError) as error:
            _warn_unsaved(error)
            return compiled
        return _load(path) or compiled


def _load(path: Path) -> store.Compiled | None:
    try:
        return store.load(path)
    except (OSError, RuntimeError):
        warn_once(f"ignoring unusable kernels in {path.parent}; they are compiled again")
        return None


def _warn_unsaved(error: Exception) -> None:
    why = error.strerror if isinstance(error, OSError) else "the linker failed"
    warn_once(
        f"compiled kernels cannot be saved in {settings.cache_dir} ({why}), so each process "
        "compiles its own; saving needs a writable NATIVE_OPS_CACHE_DIR and the linker `ld`"
    )


def _compile(spec: Spec, arch: str) -> store.Compiled:
    if settings.compile == "never":
        for refused in _refusals:
            refused.add((spec, arch))
        raise KernelMissing(_FORBIDDEN)
    if settings.compile == "warn":
        warn_once(f"compiling {spec} for {arch}")
    started = time.perf_counter()
    from native_cutedsl.launch import compile_kernel, scalar_arguments

    kernel = spec.build()
    compiled = compile_kernel(kernel, *scalar_arguments(kernel), arch=arch)
    record_compile(repr(spec), time.perf_counter() - started)
    return store.Compiled(compiled)


def _on_device(function: Callable[..., None]) -> Launcher:
    """Add what torch does not give a Python kernel: a device guard and the current stream."""

    def launcher(index: int, *scalars: float) -> None:
        previous = cuda.enter_device(index)
        try:
            function(*scalars, cuda.current_stream(index))
        except Exception as error:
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
