"""From a kernel's description to something that launches it: memory, then disk, then compiler."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from native_core.base import disk
from native_core.base.errors import KernelMissing
from native_core.base.interrupts import reraise_interrupt
from native_core.kit.kernels import CompileError, Kernel, KernelMemo, Spec
from native_core.plugin import record_compile, settings
from native_core.runtime import compiling, sources
from native_flydsl.device import resolve_rocm_arch
from native_flydsl.versions import installed_version

# FlyDSL is configured through the environment, so one kernel compiles at a time.
_compiler = threading.Lock()

# HIP loads code onto one device, so each has kernels of its own: its index and its architecture.
Place = tuple[int, str | None]


def new_memo() -> KernelMemo:
    """A spec's `build()` gives a new `@flyc.jit` function, as `launch.compile_kernel` takes."""
    return KernelMemo("FlyDSL", lambda index: (index, resolve_rocm_arch(index)), _load)


def _load(spec: Spec, place: Place) -> Kernel:
    device_index, arch = place
    if arch is None:
        raise KernelMissing(f"the architecture of device {device_index} is unknown")
    folder = _folder(spec, arch)
    # Entries are pickles, which run code as they load, so only their owner may write there.
    try:
        disk.claim_directory(folder.parent)
        disk.claim_directory(folder)
    except OSError as error:
        reraise_interrupt(error)
        why = f"{folder.parent} cannot be its cache: {error.strerror}"
        raise CompileError(why) from error
    saved = any(folder.rglob("*.pkl"))
    if not saved:
        compiling.permit(spec, arch)
        compiling.announce_wait()
    started = time.perf_counter()
    with (
        _compiler,
        compiling.warnings_as_warnings(),
        _environment(
            FLYDSL_GPU_ARCH=arch,
            ARCH=arch,  # FlyDSL prefers this name, which build tools also set, as to x86_64
            COMPILE_ONLY="0",
            FLYDSL_RUNTIME_CACHE_DIR=str(folder),
            FLYDSL_RUNTIME_RUN_ONLY=str(int(compiling.policy() == "never")),
        ),
    ):
        from native_flydsl import launch

        launcher = launch.compile_kernel(spec.build(), device_index)
    if not saved:
        record_compile(repr(spec), time.perf_counter() - started)
    # The launcher knows its device, and reads the address of a tensor itself.
    return Kernel(lambda _, *arguments: launcher(*arguments), pointer=lambda tensor: tensor)


def _folder(spec: Spec, arch: str) -> Path:
    """A disk cache for this kernel alone.

    FlyDSL 0.3 leaves records, and helpers from other folders, out of its own key, so in a shared
    cache it would return another specialisation, or stale code.
    """
    source = sources.digest(type(spec).__module__, __name__)
    key = hashlib.sha256(f"{spec!r} {installed_version()} {source}".encode()).hexdigest()
    return Path(settings.cache_dir, "flydsl", f"{arch}-{key[:32]}")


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
