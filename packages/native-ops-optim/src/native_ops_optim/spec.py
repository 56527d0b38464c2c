"""What the plans and the kernels agree on: what is compiled in, and how tensors map to blocks."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

THREADS = 256

UPLOAD_WORDS = 240
"""64-bit words of the table that one launch carries. Twice as many would fit a kernel's arguments,
but take seconds to compile."""

RESULT_BYTES = 16
"""From one tensor's norm to the next. Inductor assumes that any op's result is so aligned."""


def _kernel(name: str, spec: object) -> Any:
    return resolve_name(f"native_ops_optim.kernels.{name}")(spec)


def first_block(elements_before: Any, tensors_before: Any, chunk_bits: int) -> Any:
    """Of a tensor. This leaves each tensor at least the blocks that it needs, and at most one more,
    so the grid's size follows from the totals alone."""
    return (elements_before >> chunk_bits) + tensors_before


@dataclass(frozen=True)
class UploadSpec:
    overlap: bool
    """Whether a launch may start before the one before it has ended."""

    def build(self) -> Any:
        return _kernel("upload:Upload", self)


@dataclass(frozen=True)
class AdamSpec:
    chunk_bits: ClassVar[int] = 13
    """Log2 of the elements in a chunk: enough to pay for finding it, and for two powers."""
    dtype: str
    amsgrad: bool

    def build(self) -> Any:
        return _kernel("adam:Adam", self)


class AdamOptions(NamedTuple):
    decouples_decay: Any
    """As AdamW does."""
    maximizes: Any


@dataclass(frozen=True)
class NormsSpec:
    chunk_bits: ClassVar[int] = 14
    dtype: str
    overlap: bool

    def build(self) -> Any:
        return _kernel("norms:Norms", self)


@dataclass(frozen=True)
class ScaleSpec:
    chunk_bits: ClassVar[int] = 13
    dtype: str

    def build(self) -> Any:
        return _kernel("scale:Scale", self)
