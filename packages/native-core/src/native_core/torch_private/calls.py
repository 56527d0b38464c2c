"""Which aten calls a workload makes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class AtenCall(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(AtenCall(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def aten_calls(call: Callable[[torch.Tensor], Any], x: torch.Tensor) -> list[AtenCall]:
    """Run `call(x)`, where `x` may be a meta tensor. Trailing default arguments are dropped."""
    recorder = _Recorder()
    with recorder:
        call(x)
    return recorder.calls
