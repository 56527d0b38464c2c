"""What a backend gives the kit: its compiled kernels."""

from native_core.plan.types import Spec
from native_core.runtime.kernels import CompileError, Kernel, KernelMemo, brief

__all__ = ["CompileError", "Kernel", "KernelMemo", "Spec", "brief"]
