"""Compiled kernels on disk, as shared libraries that load without the DSL."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from native_core import disk
from native_core.plugin import settings
from native_cutedsl.versions import DISTRIBUTION, FFI, LIBRARIES, installed_version

_SYMBOL = "launch"


class Compiled(NamedTuple):
    function: Callable[..., None]
    c_address: int = 0
    """Only one that was loaded from disk has it."""


_loaded: list[Compiled] = []  # never unloaded, since a captured graph may use the code


@cache
def _source_digest(package: str) -> str:
    root = Path(str(sys.modules[package].__file__))
    files = sorted(root.parent.rglob("*.py")) if root.name == "__init__.py" else [root]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _cuda_major() -> int:
    """Of the libraries that CuTeDSL would load: the newest that the driver, if any, can run."""
    version = ctypes.c_int(1000 * max(LIBRARIES))
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return min(version.value // 1000, max(LIBRARIES))


def entry_path(spec: object, arch: str) -> Path:
    """Where `spec` is kept. The name covers everything that its machine code depends on."""
    dsl = find_spec("cutlass")
    identity = (
        type(spec).__module__,
        repr(spec),
        arch,
        _source_digest(type(spec).__module__.partition(".")[0]),
        _source_digest("native_cutedsl"),
        installed_version(DISTRIBUTION),
        installed_version(FFI),
        _cuda_major(),
        dsl and dsl.origin,  # an entry links against the runtime library of one install
    )
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return settings.cache_dir / "cutedsl" / f"{name}.so"


def load(path: Path) -> Compiled | None:
    """The kernel at `path`, or None if there is none. A damaged entry raises."""
    if not path.exists():
        return None
    disk.verify(path)

    import tvm_ffi

    function = tvm_ffi.load_module(str(path))[_SYMBOL]
    symbol = ctypes.CDLL(str(path))[f"__tvm_ffi_{_SYMBOL}"]
    kernel = Compiled(function, ctypes.cast(symbol, ctypes.c_void_p).value or 0)
    _loaded.append(kernel)
    return kernel


def save(compiled: Any, path: Path) -> None:
    """Link `compiled` and publish it at `path` in one step."""
    from cutlass import cute

    libraries = cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    search = [word for lib in libraries for word in ("-rpath", os.path.dirname(lib))]
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        code, library = Path(work, "kernel.o"), Path(work, "kernel.so")
        compiled.export_to_c(str(code), _SYMBOL, export_only_tvm_ffi_symbols=True)
        link = ["ld", "-shared", "-z", "noexecstack", "-o", str(library), str(code)]
        subprocess.run([*link, *libraries, *search], check=True, capture_output=True)
        disk.publish(library, path)
