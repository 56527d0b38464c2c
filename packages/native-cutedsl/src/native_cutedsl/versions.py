"""The distributions that kernels are built with, and which of their versions are supported."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

DISTRIBUTION = "nvidia-cutlass-dsl"
FFI = "apache-tvm-ffi"
#: The compile tests pass at both ends of these ranges: `hatch run cutedsl-range:test`.
SUPPORTED = {DISTRIBUTION: ">=4.8,<4.10", FFI: ">=0.1.11,<0.2"}
#: CuTeDSL's compiler and runtime, by CUDA major. It loads the newest that the driver can run.
LIBRARIES = {major: f"{DISTRIBUTION}-libs-cu{major}" for major in (12, 13)}


@cache
def installed_version(distribution: str) -> Version | None:
    from importlib import metadata

    from packaging.version import Version

    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None
