"""Compiled kernels on disk, as shared libraries that load without the DSL.

An entry ends with the SHA-256 of what precedes it. The dynamic loader ignores those bytes, and
would crash on a truncated library, so they are checked first.
"""

from __future__ import annotations

import errno
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from native_core.plugin import settings
from native_cutedsl.backend import DISTRIBUTION, installed_version

_SYMBOL = "launch"
_DIGEST_BYTES = hashlib.sha256().digest_size
_loaded: list[Any] = []  # unloading a library would pull code from under a captured graph


@cache
def _source_digest(package: str) -> str:
    root = Path(str(sys.modules[package].__file__))
    files = sorted(root.parent.rglob("*.py")) if root.name == "__init__.py" else [root]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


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
        installed_version("apache-tvm-ffi"),
        dsl and dsl.origin,  # an entry links against the runtime library of one install
    )
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return settings.cache_dir / "cutedsl" / f"{name}.so"


def claim_directory(directory: Path) -> None:
    """Entries are executable code, so raise unless no other user can have put them there."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "other users can write there")


def load(path: Path) -> Callable[..., None] | None:
    """The kernel at `path`, or None if there is none. A damaged entry raises."""
    if not path.exists():
        return None
    content = path.read_bytes()
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise OSError("its checksum does not match")

    import tvm_ffi

    module = tvm_ffi.load_module(str(path))
    _loaded.append(module)
    function: Callable[..., None] = module[_SYMBOL]
    return function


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
        content = library.read_bytes()
        library.write_bytes(content + hashlib.sha256(content).digest())
        library.replace(path)
