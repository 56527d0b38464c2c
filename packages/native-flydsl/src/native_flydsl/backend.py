"""Whether FlyDSL can be used here, answered from package metadata alone."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING

from native_core.plugin import Backend, Decline, Obstacle, settings
from native_flydsl.device import Device, describe, resolve_rocm_arch
from native_flydsl.versions import NEWEST_PYTHON, installed_version

if TYPE_CHECKING:
    from packaging.version import Version

    from native_core.kit.kernels import KernelMemo

SUPPORTED = ">=0.3,!=0.4.*,<0.6"
_REQUIREMENT = f"flydsl{SUPPORTED}"


@cache
def version_is_ok() -> bool:
    """Whether FlyDSL is a stable release of a series that the kernels are tested on."""
    import logging

    from packaging.specifiers import SpecifierSet

    if settings.skip_version_check:
        return True
    version = installed_version()
    if version is not None and SpecifierSet(SUPPORTED).contains(version, prereleases=False):
        return True
    logging.getLogger("native_flydsl").info(
        "%s; NATIVE_OPS_SKIP_VERSION_CHECK=1 uses it anyway", _refusal(version)
    )
    return False


def _refusal(version: Version | None) -> str:
    return f"FlyDSL version {version or 'unknown'} is not a stable 0.3 or 0.5 release"


def _how_to_install() -> str:
    if sys.version_info[:2] > NEWEST_PYTHON:
        newest, python = ("{}.{}".format(*version) for version in (NEWEST_PYTHON, sys.version_info))
        return f"use Python {newest} or older; FlyDSL has no wheel for Python {python}"
    return f'pip install "{_REQUIREMENT}"'


@cache  # the router asks on every call
def find_obstacle() -> Obstacle | None:
    from importlib.util import find_spec

    import torch

    if torch.version.hip is None:
        return Obstacle("this torch is not a ROCm build", "install a ROCm build of torch")
    if find_spec("flydsl") is None:
        return Obstacle("FlyDSL is not installed", _how_to_install())
    if not version_is_ok():
        return Obstacle(_refusal(installed_version()), _how_to_install())
    return None


@cache
def _kernels() -> KernelMemo:
    from native_flydsl.cache import new_memo

    return new_memo()


class FlyDSL(Backend):
    name = "flydsl"
    platform = "rocm"
    requirement = _REQUIREMENT

    def version(self) -> Version | None:
        return installed_version()

    def obstacle(self) -> Obstacle | None:
        return find_obstacle()

    def describe(self, index: int) -> Device | Decline:
        return describe(index)

    def kernels(self) -> KernelMemo:
        return _kernels()

    def devices(self) -> list[str]:
        import torch

        return [
            f"cuda:{index} {torch.cuda.get_device_name(index)} "
            f"({resolve_rocm_arch(index) or 'unknown architecture'})"
            for index in range(torch.cuda.device_count() if torch.version.hip else 0)
        ]


BACKEND = FlyDSL()
