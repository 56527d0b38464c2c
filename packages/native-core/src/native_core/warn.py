"""Warnings that a hot loop cannot repeat."""

import warnings

_issued: dict[str, object] = {}


class NativeOpsWarning(UserWarning):
    """Something kept a call on PyTorch's own kernel, or a setting was not understood."""


def warn_once(message: str) -> None:
    """Warn the first time this process meets `message`."""
    mine = object()
    if _issued.setdefault(message, mine) is mine:  # atomic, so racing threads warn once
        warnings.warn(f"native-ops: {message}", NativeOpsWarning, stacklevel=2)
