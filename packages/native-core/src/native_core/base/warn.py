"""Warnings that a hot loop cannot repeat."""

import warnings
from collections.abc import Hashable

from native_core.base.interrupts import suppress_faults

_issued: dict[Hashable, object] = {}


class NativeOpsWarning(UserWarning):
    """Something kept a call on PyTorch's own kernel, or a setting was not understood."""


def warn_once(message: str, *, key: Hashable = None) -> None:
    """Warn the first time this process meets `message`, or `key` if one is given."""
    mine = object()
    if _issued.setdefault(key or message, mine) is mine:  # atomic, so racing threads warn once
        warnings.warn(f"native-ops: {message}", NativeOpsWarning, stacklevel=2)


def warn_without_raising(message: str) -> None:
    """For start-up and other places where an error, as under `-W error`, would end the program."""
    with suppress_faults(Warning):
        warn_once(message)
