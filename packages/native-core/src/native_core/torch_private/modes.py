"""What surrounds a call: `__torch_function__`, autograd, and torch's own start-up."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def no_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_overwrite_saved(grad: torch.Tensor) -> bool:
    """In a backward function that was given `grad`: whether autograd frees the saved tensors next,
    and `grad` is an ordinary tensor. One that `vmap` has batched has no storage."""
    is_plain = type(grad) is torch.Tensor and torch._C._has_storage(grad)
    is_kept = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
    return is_plain and not is_kept


def needs_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def unseen_by_autograd() -> AbstractContextManager[None]:
    """Nor do writes bump a tensor's version."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def call_below_autograd(op: Any, keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **kwargs)


def autoload_is_enabled() -> bool:
    return torch._is_device_backend_autoload_enabled()
