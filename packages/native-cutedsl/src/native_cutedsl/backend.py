"""The backend as core sees it. `import torch` loads this module, so the rest loads later."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from native_core.plugin import Backend, Decline, Obstacle
from native_cutedsl import compiler
from native_cutedsl.device import Device, describe, every_device
from native_cutedsl.versions import (
    DISTRIBUTION,
    OLDEST_DRIVER,
    dotted,
    driver_version,
    installed_version,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from packaging.version import Version

    from native_core.kit.kernels import KernelMemo
    from native_core.runtime.backend import Track


@cache
def _obstacle() -> Obstacle | None:
    """Having no driver is no obstacle: kernels can still be compiled, for another machine."""
    import torch

    from native_cutedsl import archives

    if torch.version.cuda is None:
        return Obstacle("this torch is not a CUDA build", "install a CUDA build of torch")
    if (driver := driver_version()) and driver < OLDEST_DRIVER:
        return Obstacle(
            f"the NVIDIA driver supports only CUDA {dotted(driver)}, "
            f"and our kernels need {dotted(OLDEST_DRIVER)}",
            "upgrade the driver to 575.51.03 or later",  # what NVIDIA supports CuTeDSL on
        )
    if not archives.installed() and (obstacle := compiler.obstacle()):
        return obstacle._replace(why=f"no prebuilt kernels are installed, and {obstacle.why}")
    return None


@cache
def _kernels() -> KernelMemo:
    from native_cutedsl.cache import KernelCache

    return KernelCache()


class CuteDSL(Backend):
    name = "cutedsl"
    platform = "cuda"
    requirement = compiler.REQUIREMENT

    def version(self) -> Version | None:
        return installed_version(DISTRIBUTION)

    def obstacle(self) -> Obstacle | None:
        return _obstacle()

    def devices(self) -> list[str]:
        import torch

        lines = []
        for index, device in enumerate(every_device()):
            state = device.reason if isinstance(device, Decline) else device.arch
            lines.append(f"cuda:{index} {torch.cuda.get_device_name(index)} ({state})")
        return lines

    def inventory(self) -> list[str]:
        from native_cutedsl.inventory import inventory

        return list(inventory({gpu.arch for gpu in every_device() if isinstance(gpu, Device)}))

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
