"""Changing the dispatcher in a running program, at a moment when no thread is calling an op.

Torch reads a slot without a lock, and writes it in several steps. A call that reads it meanwhile
may pair one kernel's function with another's state, and crash. So a change that the program did
not ask for is made by the main thread, between two of its bytecodes, while the others are waiting.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

from native_core.torch_private import native
from native_core.torch_private.dispatcher import hide_from_dynamo

#: Starts the name of a thread of ours that never calls an op.
OWN_THREAD = "native-ops "

_RETRY_SECONDS = 0.1
# The standard library's functions in which a thread blocks on a lock, queue, pipe or child.
_WAITS = {"wait", "_wait_for_tstate_lock", "_try_wait", "join", "get", "_worker"}
_WAITS |= {"select", "accept", "readinto", "_recv"}
# Beneath one of these, autograd's threads are at work, or a slot is half changed.
_BUSY_MODULES = (
    "torch.autograd.graph",
    *native.MODULES,
    *(f"native_core.routing.{name}" for name in ("registry", "switches")),
)


def is_now() -> bool:
    """Ask on the main thread, and then make one quick change without releasing the GIL."""
    time.sleep(0)  # a thread that wakes after this waits a whole switch interval for the GIL
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    for thread in threading.enumerate():
        if thread.name.startswith(OWN_THREAD):
            frames.pop(thread.ident or 0, None)
    return all(_is_waiting(frame) and not _is_busy(frame) for frame in frames.values())


def _is_waiting(frame: FrameType) -> bool:
    package = _module_of(frame).partition(".")[0]
    return frame.f_code.co_name in _WAITS and package in sys.stdlib_module_names


def _is_busy(top: FrameType | None) -> bool:
    frames = walk_stack(top) if top else ()
    return any(_module_of(frame).startswith(_BUSY_MODULES) for frame, _ in frames)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def wait_to_run(change: Callable[[], bool]) -> None:
    """From another thread: have the main one call `change` in each lull, until it returns True."""
    attempt = _Attempt(change)
    hide_from_dynamo(_Attempt.__bool__)  # the main thread may be inside a compiled function
    api, argument = ctypes.pythonapi, ctypes.py_object(attempt)
    api.Py_IncRef(argument)  # the interpreter's queue holds no reference, and survives a fork
    while not attempt.is_done and threading.main_thread().is_alive():
        if not attempt.is_queued:
            attempt.is_queued = True
            if api.Py_AddPendingCall(api.PyObject_IsTrue, argument) != 0:  # the queue is full
                attempt.is_queued = False
        time.sleep(_RETRY_SECONDS)


class _Attempt:
    """`PyObject_IsTrue` calls it. A ctypes callback would swallow a signal handler's exception."""

    def __init__(self, change: Callable[[], bool]) -> None:
        self._change, self._process = change, os.getpid()
        self.is_queued = self.is_done = False

    def __bool__(self) -> bool:
        try:
            is_running = os.getpid() == self._process and threading.main_thread().is_alive()
            if is_running and not _is_busy(sys._getframe().f_back) and is_now():
                self.is_done = self._change()
        finally:
            self.is_queued = False
        return False  # which the interpreter takes for success
