"""Whether CuTeDSL can be used here, answered from package metadata alone."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from native_core.plugin import Backend, Decline, Obstacle, settings

if TYPE_CHECKING:
    from packaging.version import Version

DISTRIBUTION = "nvidia-cutlass-dsl"
SUPPORTED = ">=4.8,<5"
_INSTALL = f'pip install "{DISTRIBUTION}{SUPPORTED}" apache-tvm-ffi'


@cache
def installed_version(distribution: str) -> Version | None:
    from importlib import metadata

    from packaging.version import Version

    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def find_obstacle(cuda_build: bool, dsl: Version | None, ffi: Version | None) -> Obstacle | None:
    """What keeps this combination of torch, CuTeDSL and tvm-ffi from running kernels."""
    from packaging.specifiers import SpecifierSet

    if not cuda_build:
        return Obstacle("this torch is not a CUDA build", "install a CUDA build of torch")
    if dsl is None:
        return Obstacle("CuTeDSL is not installed", _INSTALL)
    if ffi is None:
        return Obstacle("tvm-ffi is not installed", _INSTALL)
    if not (settings.skip_version_check or SpecifierSet(SUPPORTED).contains(dsl, False)):
        return Obstacle(f"CuTeDSL {dsl} is outside the supported range {SUPPORTED}", _INSTALL)
    return None


@cache
def _obstacle() -> Obstacle | None:
    import torch

    return find_obstacle(
        torch.version.cuda is not None,
        installed_version(DISTRIBUTION),
        installed_version("apache-tvm-ffi"),
    )


class CuteDSL(Backend):
    name = "cutedsl"
    platform = "cuda"

    def version(self) -> Version | None:
        return installed_version(DISTRIBUTION)

    def obstacle(self) -> Obstacle | None:
        return _obstacle()

    def devices(self) -> list[str]:
        import torch

        from native_cutedsl.device import describe

        lines = []
        for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
            device = describe(index)
            state = device.reason if isinstance(device, Decline) else device.arch
            lines.append(f"cuda:{index} {torch.cuda.get_device_name(index)} ({state})")
        return lines


BACKEND = CuteDSL()
