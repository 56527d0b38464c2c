"""The distributions that kernels are built with, and which of their versions are supported."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import TYPE_CHECKING

from native_core.base.interrupts import reraise_interrupt

if TYPE_CHECKING:
    from packaging.version import Version

DISTRIBUTION = "nvidia-cutlass-dsl"
FFI = "apache-tvm-ffi"
#: The compile tests pass at both ends of these ranges: `hatch run cutedsl-range:test`.
SUPPORTED = {DISTRIBUTION: ">=4.6.2,<4.10", FFI: ">=0.1.11,<0.2"}
#: CuTeDSL's compiler and runtime, by CUDA major. It loads the newest that the driver can run.
LIBRARIES = {major: f"{DISTRIBUTION}-libs-cu{major}" for major in (12, 13)}
#: The runtime of both sets looks up functions of CUDA 12.8 in the driver, to launch any kernel.
#: Prebuilt kernels are made with the CUDA 12 set, so they load on such a driver too.
OLDEST_DRIVER = (12, 8)
#: The newest Python that those versions have wheels for. pyproject.toml has it too.
NEWEST_PYTHON = (3, 14)


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


@cache
def installed_version(distribution: str) -> Version | None:
    from importlib import metadata

    from packaging.version import Version

    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver, or only the linker's stub.

    This is how CuTeDSL asks. It needs no `cuInit`, so fork stays safe.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError) as error:
        reraise_interrupt(error)
        return None
    return None if failed or not version.value else divmod(version.value // 10, 100)
