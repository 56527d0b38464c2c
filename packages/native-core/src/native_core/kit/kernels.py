"""What a backend gives the kit: its compiled kernels."""

from native_core.plan.program import Kernel
from native_core.plan.types import Spec
from native_core.runtime.kernels import CompileError, KernelMemo, brief

__all__ = ["CompileError", "Kernel", "KernelMemo", "Spec", "brief"]
