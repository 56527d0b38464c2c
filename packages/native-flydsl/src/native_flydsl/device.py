"""What a plan may know about an AMD GPU."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any, NamedTuple

from native_core.base.interrupts import reraise_interrupt
from native_core.plugin import Decline


class Device(NamedTuple):
    arch: str
    """The compiler's target, such as `gfx950`."""
    compute_units: int


MI300X = Device("gfx942", 304)
MI355X = Device("gfx950", 256)


@cache
def describe(device_index: int) -> Device | Decline:
    arch = resolve_rocm_arch(device_index)
    compute_units = _property(device_index, "multi_processor_count")
    if arch is None or compute_units is None:
        return Decline("the device is not a known AMD GPU")
    return Device(arch, compute_units)


@cache
def resolve_rocm_arch(device_index: int) -> str | None:
    """The architecture to compile for: the first usable override, else the device's own."""
    return (
        _parse_arch(os.environ.get("FLYDSL_GPU_ARCH"))
        or _parse_arch(os.environ.get("HSA_OVERRIDE_GFX_VERSION"))
        or _parse_arch(_property(device_index, "gcnArchName"))
    )


@cache
def is_supported_arch(device_index: int, arches: tuple[str, ...]) -> bool:
    arch = resolve_rocm_arch(device_index)
    return arch is not None and arch in arches


def fits_int32_buffer_span(rows: int, n: int, itemsize: int) -> bool:
    """Whether 32 bits address a rows x n array: signed for its sizes, unsigned for its bytes."""
    return 0 < rows < 2**31 and 0 < n < 2**31 and rows * n * itemsize < 2**32


def _parse_arch(text: str | None) -> str | None:
    """Read `gfx950:sramecc+` or `9.0.10`, whose stepping is hexadecimal in a name."""
    name = (text or "").partition(":")[0].strip().lower()
    if dotted := re.fullmatch(r"([0-9]{1,2})\.([0-9])\.([0-9]|1[0-5])", name):
        name = "gfx{}{}{:x}".format(*map(int, dotted.groups()))
    return name if re.fullmatch(r"gfx[1-9][0-9]{1,2}[0-9a-f]", name) else None


def _property(device_index: int, name: str) -> Any:
    import torch

    try:
        return getattr(torch.cuda.get_device_properties(device_index), name)
    except Exception as error:  # a missing GPU is an AssertionError, RuntimeError or ValueError
        reraise_interrupt(error)
        return None
