"""`aten::topk` and `aten::topk.values`, for any backend: memoised planning and the outputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._prims_common.wrappers import _maybe_resize_out

from native_core.plugin import Decline, settings
from native_core.replay import Replay
from native_core.tensors import address, type_name
from native_ops_topk.problem import ITEMSIZES, Problem, describe_problem, output_shape
from native_ops_topk.reference import assert_exact
from native_ops_topk.registration import register_frontend

# A growing sequence makes a new plan for every length, so the memo is bounded.
_REMEMBERED_PLANS = 4096


class Target(Protocol):
    """A backend's half of top-k, usually a module. Optional: `replay` and `SMALLEST_WITH_OUT`."""

    def describe(self, device_index: int) -> Any:
        """A hashable description of the device, or a `Decline`."""

    def plan(self, problem: Problem, device: Any, force: bool) -> Any:
        """A record with a `kernel` name, or a `Decline`. Pure."""

    def prepare(
        self, plan: Any, problem: Problem, device_index: int
    ) -> Callable[[Tensor, Tensor, Tensor], None]:
        """`launch(x, values, indices)`, for contiguous outputs that overlap nothing."""


class Accepted(NamedTuple):
    kernel: str
    plan: Any
    problem: Problem
    device_index: int
    out_shape: tuple[int, ...]


class Frontend:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._decide = lru_cache(_REMEMBERED_PLANS)(self._decide_afresh)

    def register(self, backend: str, dispatch_key: str) -> None:
        register_frontend(lambda: self, backend, dispatch_key)

    def plan(
        self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Accepted | Decline:
        layout = x.shape, x.stride(), x.dtype, address(x) & 15, x.get_device()
        return self._decide(layout, k, dim, largest, sorted, settings.force)

    def run(self, call: Accepted, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        launch = self.target.prepare(call.plan, call.problem, call.device_index)
        values = x.new_empty(call.out_shape)
        indices = x.new_empty(call.out_shape, dtype=torch.int64)
        launch(x, values, indices)
        return values, indices

    def check(self, result: Any, reference: Any, /, *args: Any, **out: Tensor) -> None:
        """For NATIVE_OPS_CHECK=1. aten is no reference here, because it leaves ties open."""
        assert_exact(result, *args)

    def traceable(self, x: Tensor, *_: Any, **__: Any) -> bool:
        return x.dim() > 0 and type_name(x.dtype) in ITEMSIZES

    def replay(self, call: Accepted) -> Replay | None:
        """For a target that has `replay(plan, outputs)`, with each output's shape and dtype."""
        if not hasattr(self.target, "replay"):
            return None
        dtypes = getattr(torch, call.problem.dtype), torch.int64
        return self.target.replay(call.plan, [(call.out_shape, dtype) for dtype in dtypes])

    def plan_out(
        self, x: Tensor, *args: Any, values: Tensor, indices: Tensor
    ) -> Accepted | Decline:
        smallest = getattr(self.target, "SMALLEST_WITH_OUT", 0)
        if x.numel() < smallest and not settings.force:
            return Decline("too small to gain with out=", below=smallest)
        if values.dtype != x.dtype or indices.dtype != torch.int64:
            return Decline("an output has the wrong dtype")
        if not values.device == indices.device == x.device:
            return Decline("an output is on another device")
        if _is_expanded(values) or _is_expanded(indices):
            return Decline("an output's elements share memory")
        return self.plan(x, *args)

    def run_out(
        self, call: Accepted, x: Tensor, *_: Any, values: Tensor, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        launch = self.target.prepare(call.plan, call.problem, call.device_index)
        outputs = values, indices
        # Resizing an output that aliases the input could change or move the input, so the
        # kernel runs first and on temporaries.
        if _may_clash(x, values, call) or _may_clash(x, indices, call):
            results = self.run(call, x)
            _resize(outputs, call)
        else:
            _resize(outputs, call)
            results = _writable(values), _writable(indices)
            launch(x, *results)
        for output, result in zip(outputs, results, strict=True):
            if result is not output:
                output.copy_(result)
        return outputs

    def _decide_afresh(
        self, layout: tuple[Any, ...], k: int, dim: int, largest: bool, sorted: bool, force: bool
    ) -> Accepted | Decline:
        shape, strides, dtype, offset, device_index = layout
        align = offset & -offset or 16
        problem = describe_problem(shape, strides, type_name(dtype), k, dim, largest, sorted, align)
        if isinstance(problem, Decline):
            return problem
        device = self.target.describe(device_index)
        plan = device if isinstance(device, Decline) else self.target.plan(problem, device, force)
        if isinstance(plan, Decline):
            return plan
        return Accepted(plan.kernel, plan, problem, device_index, output_shape(shape, k, dim))


def _is_expanded(tensor: Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in dims)


def _may_clash(x: Tensor, output: Tensor, call: Accepted) -> bool:
    """Whether resizing or writing `output` could disturb `x`."""
    if output.shape != call.out_shape and x.untyped_storage() is output.untyped_storage():
        return True
    return address(output) < _end(x) and address(x) < _end(output)


def _end(tensor: Tensor) -> int:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return address(tensor) + (1 + sum((size - 1) * step for size, step in dims)) * tensor.itemsize


def _resize(outputs: tuple[Tensor, Tensor], call: Accepted) -> None:
    for output in outputs:
        _maybe_resize_out(output, call.out_shape)  # torch's rule, warning included


def _writable(output: Tensor) -> Tensor:
    return output if output.is_contiguous() else output.new_empty(output.shape)
