"""Whether CuTeDSL can be used here, answered from package metadata and the driver's version."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING

from native_core.plugin import Backend, Decline, Obstacle, settings
from native_cutedsl.device import Device, describe
from native_cutedsl.versions import (
    DISTRIBUTION,
    FFI,
    LIBRARIES,
    NEWEST_PYTHON,
    OLDEST_DRIVER,
    SUPPORTED,
    driver_version,
    installed_version,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from packaging.version import Version

    from native_core.backend import Track
    from native_core.kit.kernels import KernelMemo

_REQUIREMENT = f"{DISTRIBUTION}[cu13]{SUPPORTED[DISTRIBUTION]}"


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _how_to_install() -> str:
    if (python := sys.version_info[:2]) > NEWEST_PYTHON:
        newest = _dotted(NEWEST_PYTHON)
        return f"use Python {newest} or older; CuTeDSL has no wheel for Python {_dotted(python)}"
    return f'pip install "{_REQUIREMENT}" "{FFI}{SUPPORTED[FFI]}"'


def find_obstacle(
    cuda: str | None,
    version_of: Callable[[str], Version | None],
    driver: tuple[int, int] | None = None,
) -> Obstacle | None:
    """What keeps a torch built for `cuda`, with these distributions, from running kernels.

    Having no driver is no obstacle: kernels can still be compiled, for another machine.
    """
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    if cuda is None:
        return Obstacle("this torch is not a CUDA build", "install a CUDA build of torch")
    if driver and driver < OLDEST_DRIVER:
        return Obstacle(
            f"the NVIDIA driver supports only CUDA {_dotted(driver)}, "
            f"and CuTeDSL's kernels need {_dotted(OLDEST_DRIVER)}",
            "upgrade the driver to 575.51.03 or later",  # what NVIDIA supports CuTeDSL on
        )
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
    newest = _dotted(driver) if driver else cuda  # any driver that runs this torch has its major
    if not any(major <= Version(newest).major for major in libraries):
        return Obstacle(f"CuTeDSL has no libraries for CUDA {newest}", fix)
    for major, found in libraries.items():
        if found != dsl:  # upgrading CuTeDSL without its extra leaves the CUDA 13 ones behind
            return Obstacle(f"CuTeDSL {dsl} has the CUDA {major} libraries of {found}", fix)
    return None


@cache
def _obstacle() -> Obstacle | None:
    import torch

    return find_obstacle(torch.version.cuda, installed_version, driver_version())


@cache
def _kernels() -> KernelMemo:
    from native_cutedsl.cache import KernelCache

    return KernelCache()


class CuteDSL(Backend):
    name = "cutedsl"
    platform = "cuda"
    requirement = _REQUIREMENT

    def version(self) -> Version | None:
        return installed_version(DISTRIBUTION)

    def obstacle(self) -> Obstacle | None:
        return _obstacle()

    def devices(self) -> list[str]:
        import torch

        lines = []
        for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
            device = describe(index)
            state = device.reason if isinstance(device, Decline) else device.arch
            lines.append(f"cuda:{index} {torch.cuda.get_device_name(index)} ({state})")
        return lines

    def describe(self, index: int) -> Device | Decline:
        return describe(index)

    def kernels(self) -> KernelMemo:
        return _kernels()

    def warm(self, arch: str | None, program: Callable[[], None] | None, track: Track) -> None:
        from native_cutedsl.warm import warm

        warm(arch, program, track)

    def warm_all(self, arch: str | None, track: Track) -> None:
        from native_cutedsl.warm import warm_all

        warm_all(arch, track)


BACKEND = CuteDSL()
