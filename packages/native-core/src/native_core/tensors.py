"""Tensors as kernels take them: a raw pointer, and the name of a type."""

import torch

_storage_address = torch._C._data_address  # type: ignore[attr-defined]


def address(tensor: torch.Tensor) -> int:
    """The address of the first element, for reading.

    `data_ptr()` would give a copy-on-write tensor a private copy. Use that one for outputs.
    """
    return _storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
