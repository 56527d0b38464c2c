"""Tensors as kernels take them: a raw pointer into a storage."""

import torch


def address(tensor: torch.Tensor) -> int:
    """The address of the first element. `data_ptr()` would copy a copy-on-write tensor."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.element_size()


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for the views of one storage, even if it holds no memory yet."""
    identity: int = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    return identity


def is_zero_without_storage(tensor: torch.Tensor) -> bool:
    return torch.Tensor._is_zerotensor(tensor)
