"""Start-up: create the registry and load the plug-ins. Torch calls `autoload` as it is imported."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from native_core.backend import Backend
from native_core.environment import settings
from native_core.switches import EVERY_BACKEND, Name, names_of
from native_core.warn import warn_once

if TYPE_CHECKING:
    from native_core.registry import Registry

_lock = threading.RLock()
_registry: Registry | None = None


def autoload() -> None:
    """The `torch.backends` entry point. An exception here would make `import torch` fail."""
    try:
        active_registry()
    except Exception as error:
        _warn_without_raising(f"could not start, so PyTorch runs unchanged: {error!r}")


def activate() -> None:
    """Start routing, if `import torch` has not (TORCH_DEVICE_BACKEND_AUTOLOAD=0). Idempotent."""
    active_registry().refresh()


def active_registry() -> Registry:
    global _registry
    import torch  # noqa: F401  (first, and outside the lock: it may call `autoload`)

    with _lock:
        if _registry is None:
            from native_core import opaque_ops
            from native_core.registry import Registry

            _registry = Registry()
            opaque_ops.install_namespace()
            _load_plugins(_registry)
        return _registry


def _load_plugins(registry: Registry) -> None:
    installed = entry_points()  # one scan of the environment: it is most of our import time

    def load(entry: EntryPoint, use: Callable[[Any], None]) -> None:
        try:
            use(entry.load())
        except Exception as error:
            registry.broken_plugins[f"{entry.name} ({entry.value})"] = repr(error)
            _warn_without_raising(f"could not load {entry.name} ({entry.value}): {error!r}")

    def add_backend(backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"expected a Backend instance, not {backend!r}")
        registry.backends[backend.name] = backend

    for entry in installed.select(group="native_ops.backends"):
        load(entry, add_backend)
    registry.switches.set(_disabled_names(), on=False)
    for entry in sorted(installed.select(group="native_ops.ops"), key=lambda e: e.name):
        load(entry, lambda register: register())

    for complaint in settings.complaints + _unknown_disabled_names(registry):
        _warn_without_raising(complaint)


def _disabled_names() -> list[Name]:
    # The variable does not say which words are backends and which are ops.
    names: list[Name] = []
    for word in settings.disable:
        names += [EVERY_BACKEND] if word.lower() == "all" else [("backend", word), ("op", word)]
    return names


def _unknown_disabled_names(registry: Registry) -> list[str]:
    if not settings.disable:
        return []
    known = set(registry.backend_names())
    known.update(name for target in registry.routes for _, name in names_of(target))
    return [
        f"NATIVE_OPS_DISABLE names {word!r}, which is not an installed backend or overridden op"
        for word in settings.disable
        if word not in known and word.lower() != "all"
    ]


def _warn_without_raising(message: str) -> None:
    with contextlib.suppress(Warning):  # under `-W error`
        warn_once(message)
