"""What runs at `import torch`: offer top-k to each installed backend."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from native_core.plugin import (
    installed_backends,
    register_planned_override,
    torch_platform,
    warn_if_no_backend,
)

_TARGETS = {"cutedsl": "native_ops_topk.cuda.target", "flydsl": "native_ops_topk.rocm.target"}
_BACKEND_FOR_PLATFORM = {"cuda": "cutedsl", "rocm": "flydsl"}


def installed_targets() -> dict[str, str]:
    """The module of kernels for each installed backend."""
    installed = installed_backends()
    return {backend: module for backend, module in _TARGETS.items() if backend in installed}


def register_frontend(frontend: Callable[[], Any], backend: str, dispatch_key: str) -> None:
    """Route both overloads to the methods of `frontend()`, which no import has to wait for."""

    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(frontend(), name)(*args, **kwargs)

    hooks = {name: method(name) for name in ("check", "traceable", "replay")}
    for op, suffix in (("topk", ""), ("topk.values", "_out")):
        plan, run = method("plan" + suffix), method("run" + suffix)
        register_planned_override(backend, "aten", op, dispatch_key, plan, run, **hooks)


def _load_frontend(target: str) -> Any:
    from native_ops_topk.frontend import Frontend

    return Frontend(import_module(target))


def register() -> None:
    targets, platform = installed_targets(), torch_platform()
    for backend, target in targets.items():
        # ROCm builds use the CUDA key too.
        register_frontend(cache(partial(_load_frontend, target)), backend, "CUDA")
    if platform in _BACKEND_FOR_PLATFORM and _BACKEND_FOR_PLATFORM[platform] not in targets:
        for op in ("topk", "topk.values"):
            warn_if_no_backend("aten", op, "CUDA", _install_hint)


def _install_hint() -> str:
    from native_core.origin import install_command

    backend = _BACKEND_FOR_PLATFORM[str(torch_platform())]
    return (
        "torch.topk is not accelerated, because native-ops has no backend for this GPU. "
        f"To fix it: {install_command(f'native-{backend}')}"
    )
