"""Which calls stay whole in a compiled graph. Each op says so, by the `keeps` of its table."""

from functools import lru_cache
from hashlib import sha256
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from native_core.base.dtypes import type_name
from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.plan.types import Allocate, Plan, contiguous_strides
from native_core.routing.registry import Registry
from native_core.routing.startup import active_registry
from native_core.runtime import sources
from native_core.runtime.planner import Planner
from native_core.torch_private import dispatcher
from native_core.torch_private.aliases import OpOverload, tree_leaves, tree_map_only
from native_core.torch_private.inductor import example_of, outside_the_trace
from native_core.torch_private.schema import tensors_among


class Candidate(NamedTuple):
    """An override that is in force, and has a rule for keeping calls."""

    dispatch_key: str
    planner: Planner


def candidates() -> dict[OpOverload, list[Candidate]]:
    registry, found = active_registry(), dict[OpOverload, list[Candidate]]()
    with registry.lock:
        for target, route in registry.routes.items():
            for override, backend in route.state[0] if route.library else ():
                if not (backend and override.planner and backend.name in override.op.keeps):
                    continue
                if override.planner().is_functional and registry.can_run(backend.name):
                    op = dispatcher.find_op(target.lib, target.op)
                    found.setdefault(op, []).append(Candidate(target.key, override.planner()))
    return found


def fingerprint() -> str:
    """Of all that decides what is kept. A compiled function asks on every call."""
    registry = active_registry()
    return _fingerprint(registry, registry.changes)


@lru_cache(1)
def _fingerprint(registry: Registry, changes: int) -> str:
    parts = []
    for op, its_candidates in candidates().items():
        for key, planner in its_candidates:
            name, entry = planner.backend.name, planner.op
            functions = entry.keeps[name], entry.plan[name]
            modules = (function.partition(":")[0] for function in functions)
            code = sources.digest(*modules, type(planner.backend).__module__)
            parts.append((op.name(), key, *functions, code, registry.is_invariant))
    return sha256(repr((version("native-core"), sorted(parts))).encode()).hexdigest()


def is_kept(
    op: OpOverload, candidates: list[Candidate], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """For a traced call, at its example's sizes. They are only a hint, and gain no guard: at other
    sizes the call is still right, since it is planned again when it runs."""
    tensors = tensors_among([*args, *kwargs.values()])
    numbers = tree_leaves([args, kwargs, [(*x.shape, *x.stride()) for x in tensors]])
    if any(example_of(number) is None for number in numbers if number is not None):
        return False
    (device, *others) = {x.device for x in tensors}
    key = None if others else dispatcher.key_of_device(device.type)
    planners = [candidate.planner for candidate in candidates if candidate.dispatch_key == key]
    try:
        with outside_the_trace():
            example = tree_map_only(object, _example, (args, kwargs))
            index = -1 if device.index is None else device.index
            plans = [planner.plan_to_keep(index, *example) for planner in planners]
    except Exception as error:
        reraise_interrupt(error)
        warn_once(f"{op.name()} is left to Inductor, since its plan or rule raised {error!r}")
        return False
    return any(plan and _traces_as_it_runs(plan, op, args, kwargs) for plan in plans)


def _example(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return example_of(value)
    shape, strides = ([*map(example_of, numbers)] for numbers in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def _traces_as_it_runs(
    plan: Plan, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Torch traces some ops with a decomposition, whose results have other strides than the real
    kernel's. Compiled code that called the op would then fail on them."""
    with disable_proxy_modes_tracing():
        results = op(*args, **kwargs)
    return all(_is_alike(*pair) for pair in zip(tree_leaves(results), plan.outputs, strict=True))


def _is_alike(traced: torch.Tensor | None, real: object) -> bool:
    if traced is None or not isinstance(real, Allocate):
        return traced is real  # a gradient that is not wanted is None on both sides
    strides = real.strides or contiguous_strides(real.shape)
    dims = zip(real.shape, strides, map(example_of, traced.stride()), strict=True)
    return type_name(traced.dtype) == real.dtype and all(n <= 1 or a == b for n, a, b in dims)
