"""What surrounds a call: `__torch_function__`, autograd, and torch's own start-up."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def no_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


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
