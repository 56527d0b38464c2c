"""Load a kernel's shared library, prebuilt or compiled here, with nothing but `ctypes`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import CDLL, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import partial
from itertools import count
from struct import Struct
from typing import NamedTuple

from native_cutedsl.build import SYMBOL
from native_cutedsl.guard import handlers_kept

# One argument in the calling convention of tvm-ffi: the number of its type, and its value.
_pack_integer = partial(Struct("qq").pack, 1)
_pack_real = partial(Struct("qd").pack, 3)
_Result = c_int64 * 2

_loads = count()


class Compiled(NamedTuple):
    function: Callable[..., None]
    c_address: int = 0
    """Only one that was loaded from a shared library has it."""


class _Error(ctypes.Structure):
    """How an error of tvm-ffi starts, and one of the shim."""

    _fields_ = (
        ("header", c_char * 24),
        ("kind", c_void_p),
        ("kind_length", c_size_t),
        ("message", c_void_p),
        ("message_length", c_size_t),
    )


def load_file(path: str) -> Compiled:
    """Raises OSError if it cannot be loaded. `ctypes` never unloads it."""
    with handlers_kept():  # one that is not linked with the shim brings tvm-ffi with it
        library = CDLL(path)
    entry = library[f"__tvm_ffi_{SYMBOL}"]
    entry.argtypes = c_void_p, c_char_p, c_int32, c_void_p

    def call(*numbers: float) -> None:
        packed = [_pack_real(n) if isinstance(n, float) else _pack_integer(n) for n in numbers]
        if entry(None, b"".join(packed), len(packed), _Result()):
            raise RuntimeError(_take_error(library))

    return Compiled(call, ctypes.cast(entry, c_void_p).value or 0)


def load_content(content: bytes) -> Compiled:
    """From a file in memory, so that no folder has to be writable."""
    with open(os.memfd_create("native-ops kernel"), "wb") as file:
        file.write(content)
        file.flush()
        # For a path that it has loaded before, the system gives that earlier library, and a
        # descriptor's number soon comes round again. So each load spells the path in its own way.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return load_file(f"/proc/self/fd/{detour}{file.fileno()}")


def _take_error(library: CDLL) -> str:
    error = ctypes.POINTER(_Error)()
    library.TVMFFIErrorMoveFromRaised(ctypes.byref(error))
    if not error:
        return "the kernel gave no reason"
    message = ctypes.string_at(error.contents.message, error.contents.message_length)
    library.TVMFFIObjectDecRef(error)
    return message.decode(errors="replace")
