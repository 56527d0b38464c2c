"""What a plan may know about a GPU."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from native_core.plugin import Decline, warn_once

# Warp `redux` and the NaN-propagating `max` arrived with Ampere.
OLDEST_CAPABILITY = 80


class Device(NamedTuple):
    arch: str
    """The compiler's target, such as `sm_90`."""
    capability: int
    """Ten times the major compute capability, plus the minor."""
    sms: int
    smem: int
    """The most shared memory that one block can opt in to, in bytes."""

    @property
    def can_overlap(self) -> bool:
        """Whether a launch can start before the one before it has ended, as from Hopper."""
        return self.capability >= 90

    @property
    def has_clusters(self) -> bool:
        """Whether blocks can run together and reach one another's shared memory."""
        return self.capability >= 90


A100 = Device("sm_80", 80, 108, 163 * 1024)
H100 = Device("sm_90", 90, 132, 227 * 1024)
B200 = Device("sm_100", 100, 148, 227 * 1024)
RTX3090 = Device("sm_86", 86, 82, 99 * 1024)
RTX5090 = Device("sm_120", 120, 170, 99 * 1024)

#: The architectures that kernels are prebuilt for, each with a GPU that its lists are made for.
PREBUILT = {device.arch: device for device in (A100, RTX3090, H100, B200, RTX5090)}
#: These run the machine code of an earlier one, and with as much shared memory get the same plans.
RUNS_CODE_OF = {"sm_89": "sm_86", "sm_103": "sm_100"}


def resolve(major: int, minor: int, sms: int, smem: int) -> Device | Decline:
    capability = 10 * major + minor
    if capability < OLDEST_CAPABILITY:
        return Decline(f"sm_{capability} is older than sm_{OLDEST_CAPABILITY}")
    return Device(f"sm_{capability}", capability, sms, smem)


@cache
def describe(index: int) -> Device | Decline:
    """Describe CUDA device `index`. An unsupported one warns once."""
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)
    device = resolve(
        gpu.major, gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    )
    if isinstance(device, Decline):
        warn_once(f"{gpu.name} keeps aten's kernels: {device.reason}")
    return device


def every_device() -> list[Device | Decline]:
    import torch

    return list(map(describe, range(torch.cuda.device_count() if torch.version.cuda else 0)))
