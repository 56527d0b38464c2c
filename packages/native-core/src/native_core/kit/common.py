"""Planning calls without running them, and so the kernels that most programs need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from native_core.base.errors import Decline
from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.controls import is_batch_invariant
from native_core.kit.workloads import Workload, installed_workloads
from native_core.plan.op import Op
from native_core.plan.types import Body, Context, Launch, Plan, Spec
from native_core.routing.startup import active_registry
from native_core.runtime.planner import Planner
from native_core.torch_private.calls import AtenCall, record_calls
from native_core.torch_private.schema import tensors_among

_DTYPES = "float32", "bfloat16", "float16"
_BATCH_SCALES = 1 / 64, 1 / 8, 1, 8


def aten_calls(call: Callable[[Tensor], Any], x: Tensor, ops: Iterable[Op] = ()) -> list[AtenCall]:
    """Run `call(x)`, where `x` may be a meta tensor. Trailing default arguments are dropped.

    A composite op gives the calls that it makes, unless it is registered or among `ops`.
    """
    return record_calls(call, x, {op.name for op in (*ops, *active_registry().ops) if op.composite})


def plans_of(
    call: Callable[[Tensor], Any], x: Tensor, backend: str, device: Any, force: bool = False
) -> list[Plan | Body | Decline]:
    """What the kit's ops would do on `device` in `call(x)`, where `x` may be a meta tensor."""
    registry, plans = active_registry(), []
    for overload, args, kwargs in aten_calls(call, x):
        if any(tensor.layout != torch.strided for tensor in tensors_among(args)):
            continue  # a sparse tensor has a dispatch key of its own, and never reaches us
        library, _, symbol = overload.name().partition("::")
        for op in registry.ops:
            # By name, since an overload such as `sum()` only reaches ours inside aten.
            if (op.library, op.name) == (library, symbol.partition(".")[0]) and backend in op.plan:
                planner = Planner(op, symbol, registry.backends[backend], is_batch_invariant)
                plans.append(planner.preview(device, args, kwargs, force))
    return plans


def specs_of(plan: Plan | Body | Decline) -> list[Spec]:
    launches = plan.launches if isinstance(plan, Plan) else ()
    return [launch.spec for launch in launches if isinstance(launch, Launch)]


def common_specs(backend: str, device: Any) -> set[Spec]:
    """Those of the ops' own lists in each float type, and of the workloads at more batch sizes."""
    own = [Workload("", tuple(s), "float32", c) for op in active_registry().ops for s, c in op.warm]
    specs: set[Spec] = set()
    # A call that waits for the GPU needs its data, which a meta tensor does not have.
    for workload in *own, *(each for _, each in installed_workloads() if not each.syncs):
        for variant in _resized(workload, scaled=workload not in own and not workload.setup):
            try:
                plans = plans_of(*variant.prepare("meta"), backend, device)
            except Exception as error:
                reraise_interrupt(error)
                plans = []
                if variant == workload:  # another may well be invalid, as with k above a size
                    warn_once(f"cannot plan {workload.call}: {error!r}")
            specs.update(*map(specs_of, plans))
    return specs


def all_specs(backend: str, device: Any) -> set[Spec]:
    """The common ones, and every other that an op lists."""
    return common_specs(backend, device) | listed_specs(active_registry().ops, backend, device)


def listed_specs(ops: Iterable[Op], backend: str, device: Any) -> set[Spec]:
    """All that the plans of `ops` can ask for, in the batch-invariant mode and out of it."""
    specs: set[Spec] = set()
    for op in ops:
        if op.variants and backend in op.variants:
            variants = resolve_name(op.variants[backend])
            for invariant in {False, op.invariant}:
                specs.update(variants(Context(op.name, device, force=True, invariant=invariant)))
    return specs


def _resized(workload: Workload, scaled: bool) -> Iterator[Workload]:
    for dtype in _DTYPES if workload.dtype in _DTYPES else [workload.dtype]:
        for scale in _BATCH_SCALES if scaled else [1]:
            batch = [max(round(size * scale), 1) for size in workload.shape[:1]]
            yield replace(workload, shape=(*batch, *workload.shape[1:]), dtype=dtype)
