"""Whether CuTeDSL can compile here, answered from package metadata and the driver's version."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING

from native_core.plugin import Obstacle, settings
from native_cutedsl.versions import (
    DISTRIBUTION,
    FFI,
    LIBRARIES,
    NEWEST_PYTHON,
    SUPPORTED,
    dotted,
    driver_version,
    installed_version,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from packaging.version import Version

REQUIREMENT = f"{DISTRIBUTION}[cu13]{SUPPORTED[DISTRIBUTION]}"


@cache
def obstacle() -> Obstacle | None:
    import torch

    return find_obstacle(torch.version.cuda, installed_version, driver_version())


def find_obstacle(
    cuda: str | None,
    version_of: Callable[[str], Version | None],
    driver: tuple[int, int] | None = None,
) -> Obstacle | None:
    """What keeps these distributions from compiling, beside a torch that is built for `cuda`."""
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    for title, distribution in (("CuTeDSL", DISTRIBUTION), ("tvm-ffi", FFI)):
        version, supported = version_of(distribution), SUPPORTED[distribution]
        if version is None:
            return Obstacle(f"{title} is not installed", _how_to_install())
        if not (settings.skip_version_check or SpecifierSet(supported).contains(version, False)):
            why = f"{title} {version} is outside the supported range {supported}"
            return Obstacle(why, _how_to_install())

    dsl = version_of(DISTRIBUTION)
    libraries = {major: found for major, name in LIBRARIES.items() if (found := version_of(name))}
    fix = f'pip install "{DISTRIBUTION}[cu13]=={dsl}"'
    # Any driver that runs this torch has its major. With neither, any libraries will do.
    newest = dotted(driver) if driver else cuda or str(max(LIBRARIES))
    if not any(major <= Version(newest).major for major in libraries):
        return Obstacle(f"CuTeDSL has no libraries for CUDA {newest}", fix)
    for major, found in libraries.items():
        if found != dsl:  # upgrading CuTeDSL without its extra leaves the CUDA 13 ones behind
            return Obstacle(f"CuTeDSL {dsl} has the CUDA {major} libraries of {found}", fix)
    return None


def _how_to_install() -> str:
    if (python := sys.version_info[:2]) > NEWEST_PYTHON:
        newest = dotted(NEWEST_PYTHON)
        return f"use Python {newest} or older; CuTeDSL has no wheel for Python {dotted(python)}"
    return f'pip install "{REQUIREMENT}" "{FFI}{SUPPORTED[FFI]}"'
