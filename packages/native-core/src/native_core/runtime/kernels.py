"""The compiled kernels of one backend that this process has asked for."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from ctypes import c_uint64
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from native_core.base.errors import KernelMissing, KernelUnavailable
from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import NativeOpsWarning
from native_core.gate.link import forget
from native_core.plan.types import Spec
from native_core.runtime.counts import CacheInfo

_Key = tuple[Spec, Hashable]


@dataclass
class Kernel:
    launch: Callable[..., None]
    """`launch(device_index, *arguments)` uses that device's current stream. If it fails, it raises
    `KernelUnavailable`."""
    pointer: Callable[[Any], Any]
    """What `launch` takes for a tensor."""
    address: int = 0
    """Of a C function with tvm-ffi's calling convention, which is never unloaded. Without one, the
    gate cannot launch it."""
    stream: int = 0
    """The address of `int32_t f(int32_t device, void** stream)`, which gives the current one."""
    hits: c_uint64 = field(default_factory=c_uint64)
    failures: int = 0
    """Of launches, in a row."""


# Freeing a kernel would unload code that a captured graph may replay, and the gate's counter.
_loaded: list[Kernel] = []


class CompileError(Exception):
    """What went wrong in a compiler's own process, already in brief."""


def brief(error: BaseException) -> str:
    if isinstance(error, CompileError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class KernelMemo:
    """A failure to compile is remembered, not retried.

    `place_of(device_index)` tells which devices can share a kernel, and `load(spec, place)` makes
    one. `compiler` is the name to blame.
    """

    def __init__(
        self, compiler: str, place_of: Callable[[int], Any], load: Callable[[Spec, Any], Kernel]
    ) -> None:
        self._compiler, self.place_of, self._load = compiler, place_of, load
        self._kernels: dict[_Key, Kernel] = {}
        self._failures: dict[_Key, str] = {}
        self._misses: Counter[_Key] = Counter()
        self._lock = threading.RLock()  # a finaliser or a signal handler may call an op in mid-load
        _memos.add(self)

    def find(self, spec: Spec, place: Hashable) -> Kernel:
        """Raises `KernelUnavailable` if it cannot be had."""
        kernel = self._kernels.get((spec, place))
        if kernel is None:
            return self._miss((spec, place))
        kernel.hits.value += 1
        return kernel

    def peek(self, spec: Spec, place: Hashable) -> Kernel | None:
        return self._kernels.get((spec, place))

    def info(self, chosen: Callable[[Spec], bool] = lambda spec: True) -> CacheInfo:
        """The gate's replays count as hits."""
        kernels = [kernel for (spec, _), kernel in list(self._kernels.items()) if chosen(spec)]
        misses = sum(count for (spec, _), count in list(self._misses.items()) if chosen(spec))
        return CacheInfo(sum(kernel.hits.value for kernel in kernels), misses, len(kernels))

    def clear(self, chosen: Callable[[Spec], bool] = lambda spec: True) -> None:
        with self._lock:
            for key in [key for key in self._misses if chosen(key[0])]:
                del self._misses[key]
                self._kernels.pop(key, None)
                self._failures.pop(key, None)
            forget()

    def _miss(self, key: _Key) -> Kernel:
        with self._lock:
            if key in self._failures:
                raise KernelMissing(self._failures[key])
            if key not in self._kernels:
                self._misses[key] += 1
                try:
                    self._kernels[key] = self._load(*key)
                except (KernelUnavailable, NativeOpsWarning):  # the latter under `-W error`
                    raise
                except Exception as error:
                    reraise_interrupt(error)
                    why = f"{self._compiler} could not compile a kernel: {brief(error)}"
                    self._failures[key] = why
                    raise KernelMissing(why) from error
                _loaded.append(self._kernels[key])
            return self._kernels[key]


_memos: WeakSet[KernelMemo] = WeakSet()


def _unlock_memos() -> None:
    """A thread that was waiting for a compiler does not exist in a forked child."""
    for memo in _memos:
        memo._lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the commands run on Windows too
    os.register_at_fork(after_in_child=_unlock_memos)
