"""From the arguments that the dispatcher passes to a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from native_core.plugin import Decline, settings
from native_core.tensors import address
from native_cutedsl.device import describe
from native_ops_reductions.plan import Plan, plan_op

_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
_UNFIT_OUT = Decline("out= needs a cast or a strided write, or shares storage")


def planner_of(op: str) -> Callable[..., Plan | Decline]:
    """One signature serves every overload of `op`, since each takes a subset of it."""

    def plan(
        x: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        correction: Any = None,
        **outs: Tensor,
    ) -> Plan | Decline:
        device = describe(x.get_device())
        if isinstance(device, Decline):
            return device
        if op == "logsumexp" and not x.is_floating_point():
            dtype = torch.get_default_dtype()
        dims = tuple(dim) if isinstance(dim, list) else dim
        view = x.shape, x.stride(), x.dtype, address(x) % 16
        found = plan_op(op, *view, dims, keepdim, dtype, correction, device, settings.force)
        if outs and isinstance(found, Plan) and not _can_write(found, x, outs.values()):
            return _UNFIT_OUT
        return found

    def plan_norm(x: Tensor, order: Any = 2, *args: Any, **kwargs: Any) -> Plan | Decline:
        return plan(x, *args, correction=order, **kwargs)

    return plan_norm if op == "linalg_vector_norm" else plan


def _can_write(plan: Plan, x: Tensor, outs: Iterable[Tensor]) -> bool:
    """Whether aten would simply fill `outs`, with no cast, warning or error."""
    taken = [x]
    for out, dtype in zip(outs, plan.dtypes, strict=True):
        fits = out.numel() == 0 or (out.shape == plan.shape and out.is_contiguous())
        if not fits or out.dtype != dtype or out.device != x.device:
            return False
        if any(_share_storage(out, other) for other in taken):
            return False
        taken.append(out)
    return True
