"""Finding, building and loading shim.c, which lets kernels run without CuTeDSL's runtime."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from native_core.base import disk, prebuilt
from native_core.base.interrupts import suppress_faults
from native_core.plugin import settings
from native_cutedsl.build import SHIM_NAME

SOURCE = Path(__file__).with_name("shim.c")
FOLDER = "shim"


def find() -> Path | None:
    """The shim, now loaded. It is prebuilt, or in the cache, or built in a fraction of a second."""
    return _find(settings.cache_dir, may_build=settings.compile != "never")


@cache
def _find(cache_dir: Path, may_build: bool) -> Path | None:
    name = library_name()
    for path in prebuilt.files(FOLDER, name):
        with suppress_faults(OSError):  # it is damaged, or needs a newer C library
            return _load(path)
    path = cache_dir / FOLDER / name
    with suppress_faults(OSError, subprocess.CalledProcessError):
        disk.claim_directory(path.parent)
        if may_build and not disk.is_sound(path):
            build_at(path)
        return _load(path)
    return None


def _load(path: Path) -> Path:
    """A kernel asks for the shim by `SHIM_NAME`, which the system matches with this loaded one."""
    disk.verify(path)
    ctypes.CDLL(str(path))
    return path


def library_name() -> str:
    identity = f"{SHIM_NAME} {os.uname().machine}".encode()
    return hashlib.sha256(identity + SOURCE.read_bytes()).hexdigest()[:32] + ".so"


def build_at(path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        draft = Path(work, SHIM_NAME)
        command = [
            *shlex.split(os.environ.get("CC") or "cc"),
            *("-std=gnu11", "-O2", "-shared", "-fPIC", "-s", "-fvisibility=hidden", "-pthread"),
            *(f"-Wl,-soname,{SHIM_NAME}", str(SOURCE), "-o", str(draft), "-ldl"),
        ]
        subprocess.run(command, check=True, capture_output=True)
        disk.publish(draft, path)
