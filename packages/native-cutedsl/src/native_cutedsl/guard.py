"""Keep CuTeDSL and tvm-ffi from changing the user's process, where they must run inside it."""

from __future__ import annotations

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Only those of a crash: another thread may rightly set the handler of any other in the meantime.
_SIGNALS = "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"
_SIGACTION_BYTES = 256  # more than any libc's `struct sigaction`


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Importing tvm-ffi installs a SIGSEGV handler, and CuTeDSL replaces `sys.excepthook`."""
    # The `signal` module neither sees a handler that C has set, nor works off the main thread.
    sigaction, hook = ctypes.CDLL(None).sigaction, sys.excepthook
    actions = {signal.Signals[name]: ctypes.c_buffer(_SIGACTION_BYTES) for name in _SIGNALS}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)
        if str(getattr(sys.excepthook, "__module__", "")).startswith("cutlass"):
            sys.excepthook = hook


@contextmanager
def arguments_hidden() -> Iterator[None]:
    """Each compile parses `sys.argv`, and exits on a `-d` or an `-h` that is the script's own."""
    arguments, sys.argv = sys.argv, sys.argv[:1] or [""]
    try:
        yield
    finally:
        sys.argv = arguments
