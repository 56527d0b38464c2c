"""From a kernel's description to something that launches it: memory, then disk, then compiler."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, NamedTuple, Protocol

import torch

from native_core import disk
from native_core.backend import Track
from native_core.gate.link import forget
from native_core.plugin import (
    KernelUnavailable,
    NativeOpsWarning,
    record_compile,
    settings,
    warn_once,
)
from native_core.replay import STREAM, Address, Replay
from native_cutedsl import store

Launcher = Callable[..., None]
"""`launcher(device_index, *scalars)` launches on that device's current stream."""


class Spec(Protocol):
    """A hashable record whose `repr`, with its package's source, determines a kernel.

    One for which that is not so, because it holds a user's code, sets `persistent = False`.
    """

    def build(self) -> Any:
        """An object whose `@cute.jit __call__` takes annotated scalars and then a stream."""


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    currsize: int


_FORBIDDEN = "a kernel is not in the cache, and NATIVE_OPS_COMPILE=never"
_refusals: list[set[tuple[Spec, str]]] = []  # one for each open `precompile_calls`


class KernelCache:
    """The kernels that this process has asked for. A failure is remembered, not retried."""

    def __init__(self) -> None:
        self._launchers: dict[tuple[Spec, str], Launcher] = {}
        self._failures: dict[tuple[Spec, str], str] = {}
        self._addresses: dict[tuple[Spec, str], int] = {}
        self._lock = threading.Lock()
        self._hits = self._misses = 0
        self._replays = ctypes.c_uint64()

    def get(self, spec: Spec, arch: str) -> Launcher:
        """The launcher of `spec`. Raises `KernelUnavailable` if it cannot be had."""
        launcher = self._launchers.get((spec, arch))
        if launcher is None:
            return self._miss(spec, arch)
        self._hits += 1
        return launcher

    def replay(
        self,
        spec: Spec,
        arch: str,
        arguments: Sequence[int | float | Address | list[int]],
        buffers: Sequence[tuple[Sequence[int], torch.dtype]],
    ) -> Replay | None:
        """A launch of `spec` for the C++ gate to repeat. None unless it was loaded from disk."""
        if launch := self._addresses.get((spec, arch)):
            return Replay(launch, [*arguments, STREAM], buffers, _current_stream(), self._replays)
        return None

    def info(self) -> CacheInfo:
        return CacheInfo(self._hits + self._replays.value, self._misses, len(self._launchers))

    def clear(self) -> None:
        """Forget the kernels. Their code stays loaded, for the graphs that captured it."""
        with self._lock:
            self._launchers.clear()
            self._failures.clear()
            self._addresses.clear()
            forget()
            self._hits = self._misses = self._replays.value = 0

    def _miss(self, spec: Spec, arch: str) -> Launcher:
        key = spec, arch
        with self._lock:
            if key in self._failures:
                raise KernelUnavailable(self._failures[key])
            if key not in self._launchers:
                self._misses += 1
                try:
                    function, c_address = _obtain(spec, arch)
                except (KernelUnavailable, NativeOpsWarning):  # the latter under `-W error`
                    raise
                except Exception as error:
                    self._failures[key] = f"CuTeDSL could not compile a kernel: {_brief(error)}"
                    raise KernelUnavailable(self._failures[key]) from error
                self._addresses[key] = c_address
                self._launchers[key] = _on_device(function)
            return self._launchers[key]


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


def _obtain(spec: Spec, arch: str) -> store.Kernel:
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


def _load(path: Path) -> store.Kernel | None:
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


def _compile(spec: Spec, arch: str) -> store.Kernel:
    if settings.compile == "never":
        for refused in _refusals:
            refused.add((spec, arch))
        raise KernelUnavailable(_FORBIDDEN)
    if settings.compile == "warn":
        warn_once(f"compiling {spec} for {arch}")
    started = time.perf_counter()
    from native_cutedsl.launch import compile_kernel, scalar_arguments

    kernel = spec.build()
    compiled = compile_kernel(kernel, *scalar_arguments(kernel), arch=arch)
    record_compile(repr(spec), time.perf_counter() - started)
    return store.Kernel(compiled)


def _on_device(function: Callable[..., None]) -> Launcher:
    """Add what torch does not give a Python kernel: a device guard and the current stream."""

    def launcher(index: int, *scalars: float) -> None:
        previous = torch._C._cuda_exchangeDevice(index)
        try:
            function(*scalars, torch._C._cuda_getCurrentRawStream(index))
        except Exception as error:
            raise KernelUnavailable(f"a CuTeDSL kernel did not launch: {_brief(error)}") from error
        finally:
            if previous != index:
                torch._C._cuda_maybeExchangeDevice(previous)

    return launcher


@cache
def _current_stream() -> int:
    """The address of the function in torch's stable C interface that gives the current stream."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
