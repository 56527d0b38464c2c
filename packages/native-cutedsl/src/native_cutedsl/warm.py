"""This backend's part of `native-ops warm`."""

from __future__ import annotations

import re
from collections.abc import Callable

from native_core.kit.common import all_specs, common_specs
from native_core.plugin import Decline
from native_core.runtime.backend import Track
from native_cutedsl.cache import Spec, precompile, precompile_calls
from native_cutedsl.device import PREBUILT, Device, every_device, resolve


def warm(arch: str | None, program: Callable[[], None] | None, track: Track) -> None:
    if program:
        with precompile_calls(track):
            program()
    else:
        _warm_from(common_specs, arch, track)


def warm_all(arch: str | None, track: Track) -> None:
    _warm_from(all_specs, arch, track)


def _warm_from(listed: Callable[[str, Device], set[Spec]], arch: str | None, track: Track) -> None:
    for device in [typical_device(arch)] if arch else _devices_at_hand():
        precompile(listed("cutedsl", device), device.arch, track=track)


def typical_device(arch: str) -> Device:
    match = re.fullmatch(r"sm_(\d+)(\d)[af]?", arch)
    if not match:
        raise ValueError(f"{arch!r} is not an arch such as sm_90")
    # Apart from the data-centre chips, GPUs have about 80 SMs and 99 KB of shared memory.
    device = resolve(int(match[1]), int(match[2]), 80, 99 * 1024)
    if isinstance(device, Decline):
        raise ValueError(device.reason)
    return PREBUILT.get(device.arch, device)


def _devices_at_hand() -> set[Device]:
    if supported := {device for device in every_device() if isinstance(device, Device)}:
        return supported
    raise ValueError("there is no supported GPU here; name one, as in --arch sm_90")
