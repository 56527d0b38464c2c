"""A launch described so completely that the gate can repeat it without Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ctypes import c_uint64

    import torch

__all__ = ["INPUT", "STREAM", "Address", "Replay", "buffer"]


class Address(NamedTuple):
    """An argument that changes from call to call."""

    of: str
    number: int = 0


INPUT, STREAM = Address("input"), Address("stream")


def buffer(number: int) -> Address:
    """The address of one of `Replay.buffers`."""
    return Address("buffer", number)


class Replay(NamedTuple):
    launch: int
    """The address of a C function with tvm-ffi's calling convention, which is never unloaded."""
    arguments: Sequence[int | float | Address | list[int]]
    """A list is passed as the address of its 64-bit items."""
    buffers: Sequence[tuple[Sequence[int], torch.dtype]]
    """The shape and dtype of the contiguous tensors to allocate: the outputs, then any scratch."""
    stream: int = 0
    """The address of `int32_t f(int32_t device, void** stream)`, which gives the current one."""
    counter: c_uint64 | None = None
    """Counts the replays. It must live as long as the process."""
