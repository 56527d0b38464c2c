"""The names of kernels, and the disk cache of those that were compiled here."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from native_core.base import disk
from native_core.base.interrupts import reraise_interrupt
from native_core.plugin import settings, warn_once
from native_core.runtime import sources
from native_cutedsl import loader, shim
from native_cutedsl.versions import DISTRIBUTION, FFI, LIBRARIES, driver_version, installed_version

#: These modules have no part in a kernel, so a release that changes only them keeps prebuilt ones.
HOST_SIDE = frozenset(
    f"native_cutedsl/{name}.py"
    for name in (
        *("__init__", "archives", "backend", "cache", "compiler", "guard", "inventory", "loader"),
        *("misses", "shim", "store", "versions", "warm", "worker"),
    )
)


def source_digest(module: str) -> str:
    """Of all the source that a kernel is made from, if its spec is defined in `module`."""
    return sources.digest(module.partition(".")[0], __name__, without=HOST_SIDE)


def kernel_name(spec: object, arch: str, *toolchain: object) -> str:
    module = type(spec).__module__
    identity = module, repr(spec), arch, source_digest(module), *toolchain
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + ".so"


@cache
def _cuda_major() -> int:
    """Of the libraries that CuTeDSL would load: the newest installed that a driver here can run."""
    driver, majors = driver_version(), [m for m in LIBRARIES if installed_version(LIBRARIES[m])]
    return max((major for major in majors if not driver or major <= driver[0]), default=0)


def entry_path(spec: object, arch: str) -> Path:
    """Where `spec` is kept. The name covers everything that its machine code depends on."""
    dsl = find_spec("cutlass")
    name = kernel_name(
        spec,
        arch,
        os.uname().machine,
        installed_version(DISTRIBUTION),
        installed_version(FFI),
        _cuda_major(),
        # Without the shim, an entry is linked with the runtime library of one install.
        "shim" if shim.find() else dsl and dsl.origin,
    )
    return settings.cache_dir / "cutedsl" / name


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


def load(path: Path) -> loader.Compiled | None:
    """The kernel at `path`, or None if there is none. A damaged entry also warns."""
    try:
        if not path.exists():
            return None
        disk.verify(path)
        return loader.load_file(str(path.absolute()))
    except OSError as error:
        reraise_interrupt(error)
        warn_once(f"ignoring unusable kernels in {path.parent}; they are compiled again")
        return None
