"""What only the conformance suite uses. The probe does not ask for these."""

from typing import Any

import torch


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def stall_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def opinfos() -> Any:
    """PyTorch's descriptions of its ops, with sample inputs. It needs `expecttest`."""
    # Importing it freezes torch.backends' flags for the rest of the process, unless bracketed.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db
