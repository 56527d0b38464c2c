"""The entries of `native_decomp_table`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import default_decompositions
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from native_core.base.interrupts import reraise_interrupt
from native_core.export.opaque_ops import opaque_twin
from native_core.routing.arguments import WRAPPED_NUMBER, make_check
from native_core.routing.override import Override
from native_core.routing.registry import Registry
from native_core.routing.route import Route
from native_core.torch_private import dispatcher
from native_core.torch_private.aliases import (
    OperatorBase,
    OpOverload,
    detect_fake_mode,
    tree_leaves,
)
from native_core.torch_private.schema import schema_of

Decomposition = Callable[..., Any]


def build_table(registry: Registry, overrides_only: bool) -> dict[OperatorBase, Decomposition]:
    defaults = default_decompositions().materialize()
    routes: dict[OpOverload, list[Route]] = {}
    for target, route in list(registry.routes.items()):
        if _overrides(registry, route) and not (route.composite or route.is_only_for_gate):
            routes.setdefault(dispatcher.find_op(target.lib, target.op), []).append(route)

    table = {} if overrides_only else dict(defaults)
    for op, its_routes in routes.items():
        table[op] = _entry(registry, op, its_routes, defaults.get(op))
    return table


def _overrides(registry: Registry, route: Route) -> list[Override]:
    return [override for override in registry.enabled_overrides(route) if override.backend]


def _entry(
    registry: Registry, op: OpOverload, routes: list[Route], default: Decomposition | None
) -> Decomposition:
    why_unfit = make_check(routes[0].target)
    # Functionalisation cannot see through a custom op that writes to or aliases its arguments.
    is_functional = schema_of(op.name()).is_functional

    def decompose(*args: Any, **kwargs: Any) -> Any:
        if is_functional and why_unfit(args, kwargs) is not WRAPPED_NUMBER:
            key = _dispatch_key(args, kwargs)
            # The switches are read now, so a table that was made earlier still follows them.
            overrides = [o for r in routes if r.target.key == key for o in _overrides(registry, r)]
            if any(_matches(override, args, kwargs) for override in overrides):
                return opaque_twin(op)(*args, **kwargs)
        return NotImplemented if default is None else default(*args, **kwargs)

    return decompose


def _dispatch_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The backend key that the real call will have. A CPU scalar may join a call on any device."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = [t.device for t in tensors] or [torch.device(kwargs.get("device") or "cpu")]
    kind = next((device.type for device in devices if device.type != "cpu"), "cpu")
    return dispatcher.key_of_device(kind)


def _matches(override: Override, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Ask an override without leaving a trace: no node in the graph, no guard on a size.

    A symbolic size answers with the example's value. That is only a hint, since the call is
    planned again when it runs.
    """
    if override.traceable is None:
        return True
    fake_mode = detect_fake_mode()
    with ExitStack() as stack:
        if fake_mode is not None and fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.suppress_guards())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())  # .item()
        stack.enter_context(disable_proxy_modes_tracing())
        try:
            return bool(override.traceable(*args, **kwargs))
        except Exception as error:
            reraise_interrupt(error)
            return False
