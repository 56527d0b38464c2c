"""Tensors as the raw pointers that kernels take."""

from native_core.tensors import address

__all__ = ["address"]
