"""The Python end of `gate.cpp`."""

from __future__ import annotations

import ctypes
import hashlib
import os
import struct
from array import array
from ctypes import c_char_p, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from native_core import disk
from native_core.environment import settings
from native_core.override import Target

if TYPE_CHECKING:
    from native_core.replay import Replay

SOURCE = Path(__file__).with_name("gate.cpp")

_INTEGER, _REAL, _TABLE = range(3)
_ADDRESSES = {"stream": 3, "input": 4, "buffer": 5}

_SIGNATURES: dict[str, list[Any]] = {
    "gate_create": [c_char_p, c_char_p, c_char_p],
    "gate_install": [c_void_p],
    "gate_remove": [c_void_p],
    "gate_dtype": [c_char_p],
    "gate_remember_decline": [c_void_p, c_void_p, c_int64],
    "gate_remember_launch": [c_void_p, c_char_p],
}

_loaded: list[ctypes.CDLL] = []


def library_path() -> Path:
    import torch

    identity = f"{torch.__version__} {torch.version.git_version} {os.uname().machine}".encode()
    name = hashlib.sha256(identity + SOURCE.read_bytes()).hexdigest()[:32]
    return settings.cache_dir / "gate" / f"{name}.so"


def failure_log(path: Path) -> Path:
    """Where a failed build says why. It also keeps later processes from trying again."""
    return path.with_suffix(".log")


@cache
def library() -> ctypes.CDLL | str:
    """The gate's code, or why there is none. Asked once, as the first router is installed."""
    if not settings.gate:
        return "NATIVE_OPS_GATE is 0"
    try:
        path = library_path()
        if not path.exists():
            log = failure_log(path)
            return f"it did not compile; see {log}" if log.exists() else "it is not built yet"
        disk.claim_directory(path.parent)
        disk.verify(path)
        code = ctypes.CDLL(str(path))
    except OSError as error:
        return f"it cannot be loaded: {error}"
    for name, arguments in _SIGNATURES.items():
        getattr(code, name).argtypes = arguments
    code.gate_create.restype = c_void_p
    _loaded.append(code)
    settings.observers.append(forget)
    return code


@cache
def build_for_later_processes() -> None:
    if settings.gate and settings.compile != "never" and isinstance(library(), str):
        from native_core.gate import build

        build.start_in_background()


def forget() -> None:
    """Drop every remembered answer. Call it after changing anything that an answer rests on."""
    for code in _loaded:
        code.gate_forget()


class Gate:
    """The gate of one slot. Create it before the router enters the slot, and install it after."""

    def __init__(self, code: ctypes.CDLL, target: Target) -> None:
        self._code = code
        name, _, overload = target.qualified.partition(".")
        self._handle = code.gate_create(name.encode(), overload.encode(), target.key.encode())

    def install(self) -> None:
        self._code.gate_install(self._handle)

    def remove(self) -> None:
        self._code.gate_remove(self._handle)

    def remember_decline(self, counter: c_uint64, below: int) -> None:
        """Decline calls like the one being routed, or with `below`, all with fewer elements."""
        self._code.gate_remember_decline(self._handle, ctypes.addressof(counter), below)

    def remember_launch(self, counter: c_uint64, replay: Replay) -> None:
        from native_core.tensors import type_name  # which imports torch

        counters = [counter] if replay.counter is None else [counter, replay.counter]
        words = [replay.launch, replay.stream, len(counters), *map(ctypes.addressof, counters)]
        words.append(len(replay.buffers))
        for shape, dtype in replay.buffers:
            number = self._code.gate_dtype(type_name(dtype).encode())
            if number < 0:
                return
            words += [number, len(shape), *shape]
        table: list[int] = []
        words.append(len(replay.arguments))
        for argument in replay.arguments:
            if isinstance(argument, tuple):
                words += [_ADDRESSES[argument.of], argument.number]
            elif isinstance(argument, list):
                words += [_TABLE, len(table)]
                table += argument
            elif isinstance(argument, float):
                words += [_REAL, *struct.unpack("q", struct.pack("d", argument))]
            else:
                words += [_INTEGER, argument]
        packed = array("q", [*words, len(table), *table])
        self._code.gate_remember_launch(self._handle, packed.tobytes())
