"""An op's entry in its package's table. `import torch` loads this, so the rest loads later."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from native_core.base.target import Target
from native_core.plan.op import Op
from native_core.routing.override import Override, stand_in
from native_core.routing.startup import active_registry
from native_core.runtime.backend import OWN_BACKENDS, torch_platform

if TYPE_CHECKING:
    from native_core.runtime.backend import Backend
    from native_core.runtime.planner import Planner

__all__ = ["Op", "register"]


def register(ops: Iterable[Op], dispatch_key: str = "CUDA") -> None:
    """Offer each op to its installed backends. ROCm builds of torch use the CUDA key too."""
    registry = active_registry()
    native = next((name for name, its in OWN_BACKENDS.items() if its == torch_platform()), "")
    for op in ops:
        registry.ops.append(op)
        for symbol in op.symbols:
            with registry.lock:
                registry.op_names.add(op.library, symbol, op.aliases)
            if not (native or registry.obstacle) and _needs_gpu_build(op, symbol, dispatch_key):
                continue
            for name in filter(registry.backends.__contains__, op.plan):
                override = _override(op, symbol, registry.backends[name])
                registry.add(op.library, symbol, dispatch_key, override)
            # A hint is not worth a router that every device, or nearly every call, would pay for.
            is_costly = op.composite or op.is_only_for_gate
            if native in op.plan and native not in registry.backends and not is_costly:
                hint = stand_in(partial(_install_hint, op.name, native), op.needs_gate)
                registry.add(op.library, symbol, dispatch_key, hint)


def _needs_gpu_build(op: Op, symbol: str, key: str) -> bool:
    """An op whose only kernel is for GPUs is a composite in a CPU build, with no slot to take."""
    from native_core.torch_private import dispatcher  # a table may be imported before torch

    dispatcher.require_op(op.library, symbol)
    return key == "CUDA" and dispatcher.is_decomposed(Target(op.library, symbol, key))


def _override(op: Op, symbol: str, backend: Backend) -> Override:
    registry = active_registry()

    @cache
    def planner() -> Planner:
        from native_core.runtime.planner import Planner  # which is slow to import

        return Planner(op, symbol, backend, lambda: registry.is_invariant)

    def later(method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(planner(), method)(*args, **kwargs)

    check = later("check") if op.check else None
    return Override(
        backend.name, later("plan"), later("run"), check, later("traceable"), planner, op
    )


def _install_hint(op: str, backend: str) -> str:
    from native_core.base.origin import install_command

    return (
        f"torch.{op} is not accelerated, because native-ops has no backend for this GPU. "
        f"To fix it: {install_command(f'native-{backend}')}"
    )
