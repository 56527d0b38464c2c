"""From a kernel's description to something that launches it: memory, then disk, then compiler."""

from __future__ import annotations

import hashlib
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from native_core.plugin import KernelUnavailable, record_compile, settings, warn_once
from native_flydsl.backend import installed_version
from native_flydsl.device import resolve_rocm_arch

Launcher = Callable[..., None]
"""Takes the kernel's arguments without the stream, and launches on its device's current one."""

# FlyDSL is configured through the environment, so one kernel compiles at a time.
_compiler = threading.Lock()
# Freeing a kernel unloads its code, which a captured graph may still replay.
_loaded: list[object] = []


class Spec(Protocol):
    """A hashable record whose `repr`, with the source in its folder, determines a kernel."""

    def build(self) -> Any:
        """A new `@flyc.jit` function, as `native_flydsl.launch.compile_kernel` takes."""


_Key = tuple[Spec, int, str | None]  # with the device and its architecture


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    currsize: int


class KernelCache:
    """The kernels that this process has asked for. A failure is remembered, not retried.

    HIP loads code onto one device, so each device has entries of its own.
    """

    def __init__(self) -> None:
        self._launchers: dict[_Key, Launcher] = {}
        self._failures: dict[_Key, str] = {}
        self._hits = self._misses = 0

    def get(self, spec: Spec, device_index: int) -> Launcher:
        """The launcher of `spec`. Raises `KernelUnavailable` if it cannot be had."""
        key = spec, device_index, resolve_rocm_arch(device_index)
        launcher = self._launchers.get(key)
        if launcher is None:
            return self._miss(key)
        self._hits += 1
        return launcher

    def info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, len(self._launchers))

    def clear(self) -> None:
        with _compiler:
            self._launchers.clear()
            self._failures.clear()
            self._hits = self._misses = 0

    def _miss(self, key: _Key) -> Launcher:
        with _compiler:
            if key in self._failures:
                raise KernelUnavailable(self._failures[key])
            if key not in self._launchers:
                self._misses += 1
                try:
                    self._launchers[key] = _load(*key)
                except KernelUnavailable:
                    raise
                except Exception as error:
                    brief = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                    self._failures[key] = f"FlyDSL could not compile a kernel: {brief}"
                    raise KernelUnavailable(self._failures[key]) from error
            return self._launchers[key]


def _load(spec: Spec, device_index: int, arch: str | None) -> Launcher:
    if arch is None:
        raise KernelUnavailable(f"the architecture of device {device_index} is unknown")
    folder = _folder(spec, arch)
    saved = any(folder.rglob("*.pkl"))
    if not saved and settings.compile == "never":
        raise KernelUnavailable("a kernel is not in the cache, and NATIVE_OPS_COMPILE=never")
    if not saved and settings.compile == "warn":
        warn_once(f"compiling {spec} for {arch}")
    started = time.perf_counter()
    from native_flydsl import launch

    # Entries are executable code, so only their owner may write there.
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _environment(
        FLYDSL_GPU_ARCH=arch,
        ARCH=arch,  # FlyDSL prefers this name, which build tools also set, to x86_64 for instance
        COMPILE_ONLY="0",
        FLYDSL_RUNTIME_CACHE_DIR=str(folder),
        FLYDSL_RUNTIME_RUN_ONLY=str(int(settings.compile == "never")),
    ):
        launcher = launch.compile_kernel(spec.build(), device_index)
    if not saved:
        record_compile(repr(spec), time.perf_counter() - started)
    _loaded.append(launcher)
    return launcher


def _folder(spec: Spec, arch: str) -> Path:
    """A disk cache for this kernel alone.

    FlyDSL 0.3 leaves records, and helpers from other folders, out of its own key, so in a shared
    cache it would return another specialisation, or stale code.
    """
    key = hashlib.sha256(f"{spec!r} {_fingerprint(type(spec))}".encode()).hexdigest()
    return Path(settings.cache_dir, "flydsl", f"{arch}-{key[:32]}")


@cache
def _fingerprint(kind: type) -> str:
    """FlyDSL's version, and the source beside this file and beside the spec's."""
    folders = Path(__file__).parent, Path(inspect.getfile(kind)).parent
    source = b"".join(file.read_bytes() for f in folders for file in sorted(f.glob("*.py")))
    return f"{installed_version()} {hashlib.sha256(source).hexdigest()}"


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)
