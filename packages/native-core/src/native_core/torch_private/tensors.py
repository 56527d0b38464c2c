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


def lacks_memory(tensor: torch.Tensor) -> bool:
    """Whether some of its elements lie outside its storage, as after `storage.resize_(0)`."""
    # A plug-in at another dispatch key may get sparse, nested or opaque tensors.
    if not torch._C._has_storage(tensor) or tensor.is_nested or not tensor.numel():
        return False
    if tensor.is_contiguous():
        last = tensor.numel() - 1
    else:
        last = sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
    end = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    is_null = not torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return is_null or end > tensor.untyped_storage().nbytes()


def is_zero_without_storage(tensor: torch.Tensor) -> bool:
    return torch.Tensor._is_zerotensor(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements are one run of memory, in any order."""
    return tensor.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))
