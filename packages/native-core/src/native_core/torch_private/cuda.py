"""Devices and streams, without the cost of `torch.cuda`'s Python objects. ROCm uses these too."""

from collections.abc import Callable

import torch

#: For an emulator, which stands in for each of these.
ENTER, LEAVE = "torch.cuda._exchange_device", "torch.cuda._maybe_exchange_device"
STREAM = "torch._C._cuda_getCurrentRawStream"


def when_started(function: Callable[[], None]) -> None:
    torch.cuda._queued_calls.append((function, []))  # `_lazy_call` formats a traceback, slowly


def enter_device(index: int) -> int:
    """Make a device current, and return the one that was."""
    return torch.cuda._exchange_device(index)


def leave_device(previous: int) -> None:
    """Go back to a device, without creating a context on it."""
    torch.cuda._maybe_exchange_device(previous)


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
