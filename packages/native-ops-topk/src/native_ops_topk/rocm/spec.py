"""What the AMD plan and kernels agree on. A kernel's module imports the DSL, so it is named."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar

GROUPS_PER_THREAD = 8  # keeps a full block's LDS under the 64 KB of gfx942


@dataclass(frozen=True)
class Register:
    family: ClassVar[str] = "register"
    dtype: str
    largest: bool
    n: int
    k: int

    def build(self) -> Any:
        return resolve_name("native_ops_topk.rocm.kernels.register:build")(self)


@dataclass(frozen=True)
class Radix:
    """n and k are run-time values, so three block sizes cover them all."""

    family: ClassVar[str] = "radix"
    dtype: str
    largest: bool
    threads: int

    def build(self) -> Any:
        return resolve_name("native_ops_topk.rocm.kernels.radix:build")(self)
