"""Which aten calls a workload makes."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from native_core.torch_private.modes import needs_gradient

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class AtenCall(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder(TorchDispatchMode):
    def __init__(self, whole: Collection[str]) -> None:
        super().__init__()
        self.whole = whole
        self.calls: list[AtenCall] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_kernel = op.has_kernel_for_dispatch_key
        is_decomposed = has_kernel(_COMPOSITE) and not has_kernel(torch.DispatchKey.CUDA)
        if is_decomposed and _name(op) not in self.whole:
            with self:
                return op._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if _name(op) in ("clone", "_to_copy"):  # which allocate, and leave the work to `copy_`
            self.calls.append(AtenCall(torch.ops.aten.copy_.default, (result, args[0]), {}))
        elif _name(op) == "convolution" and not args[6]:  # which chooses among ops that plan alike
            x, weight, _, stride, padding, dilation, _, _, groups = args
            given = x, weight, padding, stride, dilation, groups, False, False, True
            self.calls.append(AtenCall(torch.ops.aten.cudnn_convolution.default, given, {}))
        else:
            self.calls.append(AtenCall(op, args, kwargs or {}))
        return result


class _WithoutAutograd(TorchFunctionMode):
    """Autograd takes apart a composite, and on meta tensors an op with a kernel for GPUs alone."""

    def __init__(self, whole: Collection[str], on_meta: bool) -> None:
        super().__init__()
        self.whole, self.on_meta = whole, on_meta

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (self.on_meta or _name(op) in self.whole) or needs_gradient(args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **(kwargs or {}))


def _name(function: Any) -> str:
    """Without the overload."""
    return getattr(function, "__name__", "").partition(".")[0]


def record_calls(
    call: Callable[[torch.Tensor], Any], x: torch.Tensor, whole: Collection[str]
) -> list[AtenCall]:
    """A composite op gives the calls that it makes, unless it is named in `whole`."""
    recorder = _Recorder(whole)
    with recorder, _WithoutAutograd(whole, getattr(x, "is_meta", False)):
        call(x)
    return recorder.calls
