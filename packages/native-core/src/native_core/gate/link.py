"""Loading the gate's library, and making it forget."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int64, c_uint64, c_void_p
from functools import cache
from typing import Any

from native_core.base import disk, prebuilt
from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.gate.files import failure_log, library_path

_SIGNATURES: dict[str, list[Any]] = {
    "gate_create": [c_char_p, c_char_p, c_char_p, c_bool, c_bool, c_uint64, c_void_p],
    "gate_install": [c_void_p, c_char_p],
    "gate_cover": [c_void_p, c_bool],
    "gate_uncover": [c_void_p],
    "gate_remove": [c_void_p],
    "gate_dtype": [c_char_p],
    "gate_is_asking": [c_void_p],
    "gate_decline_below": [c_void_p, c_void_p, c_int64],
    "gate_screen": [c_void_p, c_void_p, c_int64, c_int64, c_uint64, c_bool, c_bool, c_bool],
    "gate_remember": [c_void_p, c_char_p, c_int64],
}

CURE = (
    "install the prebuilt wheels, of which native-core-gate is one (see docs/install.md), "
    "or have a C++20 compiler and run `native-ops warm`"
)

_loaded: list[ctypes.CDLL] = []


@cache
def library() -> ctypes.CDLL | str:
    """The gate's code, or why there is none. Asked once, as the first router is installed."""
    if not settings.gate:
        return "NATIVE_OPS_GATE is 0"
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        path = library_path()
        if not path.exists():
            log = failure_log(path)
            return f"it did not compile; see {log}" if log.exists() else "it is not built yet"
        if not prebuilt.holds(path):
            disk.claim_directory(path.parent)
        disk.verify(path)
        code = ctypes.PyDLL(str(path))  # which keeps the GIL, as `routing/lull.py` needs
    except Exception as error:  # the gate is optional, so nothing about it may stop a router
        reraise_interrupt(error)
        return f"it cannot be loaded: {error}"
    for name, arguments in _SIGNATURES.items():
        getattr(code, name).argtypes = arguments
    code.gate_create.restype = c_void_p
    _loaded.append(code)
    settings.observers.append(forget)
    return code


def look_again() -> ctypes.CDLL | str:
    """As `library`, after a build."""
    if isinstance(library(), str):
        library.cache_clear()
    return library()


def forget() -> None:
    """Drop every remembered answer. Call it after changing anything that an answer rests on."""
    for code in _loaded:
        code.gate_forget()
