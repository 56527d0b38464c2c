"""What the AMD plan and kernels agree on.

A spec names its kernel in a string, because the kernels import the DSL.
"""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar

GROUPS_PER_THREAD = 8  # keeps a full block's LDS under the 64 KB of gfx942


@dataclass(frozen=True)
class RegisterSpec:
    family: ClassVar[str] = "register"
    dtype: str
    largest: bool
    n: int
    k: int

    def build(self) -> Any:
        return resolve_name("native_ops_topk.rocm.kernels.register:build")(self)


@dataclass(frozen=True)
class RadixSpec:
    """n and k are run-time values, so three block sizes cover them all."""

    family: ClassVar[str] = "radix"
    dtype: str
    largest: bool
    threads: int

    def build(self) -> Any:
        return resolve_name("native_ops_topk.rocm.kernels.radix:build")(self)
