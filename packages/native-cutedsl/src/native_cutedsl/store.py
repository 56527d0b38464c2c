"""Compiled kernels on disk, as shared libraries that load without the DSL."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from native_core import disk
from native_core.interrupts import reraise_interrupt
from native_core.kit import sources
from native_core.plugin import settings, warn_once
from native_cutedsl.guard import handlers_kept
from native_cutedsl.versions import DISTRIBUTION, FFI, LIBRARIES, driver_version, installed_version

SYMBOL = "launch"


class Compiled(NamedTuple):
    function: Callable[..., None]
    c_address: int = 0
    """Only one that was loaded from disk has it."""


_loaded: list[Compiled] = []  # never unloaded, since a captured graph may use the code


def source_digest(spec: object) -> str:
    return sources.digest(type(spec).__module__, __name__)


@cache
def _cuda_major() -> int:
    """Of the libraries that CuTeDSL would load: the newest that the driver, if any, can run."""
    driver, newest = driver_version(), max(LIBRARIES)
    return min(driver[0], newest) if driver else newest


def entry_path(spec: object, arch: str) -> Path:
    """Where `spec` is kept. The name covers everything that its machine code depends on."""
    dsl = find_spec("cutlass")
    identity = (
        type(spec).__module__,
        repr(spec),
        arch,
        os.uname().machine,
        source_digest(spec),
        installed_version(DISTRIBUTION),
        installed_version(FFI),
        _cuda_major(),
        dsl and dsl.origin,  # an entry links against the runtime library of one install
    )
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return settings.cache_dir / "cutedsl" / f"{name}.so"


def claim_entry(spec: object, arch: str) -> Path | None:
    """`entry_path`, or None and a warning if its folder cannot be made or trusted."""
    path = entry_path(spec, arch)
    try:
        disk.claim_directory(path.parent)
    except OSError as error:
        reraise_interrupt(error)
        warn_unsaved(error)
        return None
    return path


def warn_unsaved(error: OSError) -> None:
    warn_once(f"{why_unsaved(error)}. Until then, each process compiles its own")


def why_unsaved(error: OSError) -> str:
    return (
        f"compiled kernels cannot be saved in {settings.cache_dir} ({error.strerror}); "
        "saving needs a writable NATIVE_OPS_CACHE_DIR and the linker `ld`"
    )


def load(path: Path) -> Compiled | None:
    """The kernel at `path`, or None if there is none. A damaged entry also warns."""
    try:
        if not path.exists():
            return None
        disk.verify(path)
        function = _tvm_ffi().load_module(str(path))[SYMBOL]
        library = ctypes.CDLL(str(path))
    except (OSError, RuntimeError) as error:
        reraise_interrupt(error)
        warn_once(f"ignoring unusable kernels in {path.parent}; they are compiled again")
        return None
    symbol = library[f"__tvm_ffi_{SYMBOL}"]
    kernel = Compiled(function, ctypes.cast(symbol, ctypes.c_void_p).value or 0)
    _loaded.append(kernel)
    return kernel


@cache
def _tvm_ffi() -> Any:
    with handlers_kept():
        import tvm_ffi
    return tvm_ffi
