"""The calls that `native-ops bench` times for top-k."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from native_core.plugin import Workload, load_workloads
from native_ops_topk.reference import assert_exact


def workloads() -> list[Workload]:
    text = files("native_ops_topk").joinpath("workloads.toml").read_text()
    return load_workloads(text, "topk", _check)


def topk_arguments(call: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, ...]:
    """The `k, dim, largest, sorted` that a workload's call passes, less trailing defaults."""
    with _Arguments() as seen:
        call(x)
    return seen.arguments[1:]


class _Arguments(TorchDispatchMode):
    arguments: tuple[Any, ...]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        self.arguments = args
        return op(*args)


def _check(call: Callable[[Tensor], Any], x: Tensor, result: Any) -> None:
    assert_exact(result, x, *topk_arguments(call, x))
