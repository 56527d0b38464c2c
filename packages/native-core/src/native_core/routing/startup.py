"""Create the registry, and load the plug-ins into it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.metadata import Distribution, EntryPoint, EntryPoints
from typing import TYPE_CHECKING

from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.base.settings import settings
from native_core.base.warn import warn_without_raising
from native_core.routing.names import Kind, Name, canonical
from native_core.routing.switches import BATCH_INVARIANT, EVERY_BACKEND
from native_core.runtime.backend import Backend

if TYPE_CHECKING:
    from native_core.routing.registry import Registry

BACKENDS, OPS, WORKLOADS = "native_ops.backends", "native_ops.ops", "native_ops.workloads"
# NATIVE_OPS_DISABLE does not say which of these each of its words is.
_DISABLED_KINDS: tuple[Kind, ...] = "backend", "op", "key"

#: What the layers beneath this one do with a new registry.
before_plugins: list[Callable[[Registry], None]] = []

_lock = threading.RLock()
_registry: Registry | None = None


def activate() -> None:
    """Start routing, if `import torch` has not (TORCH_DEVICE_BACKEND_AUTOLOAD=0). Idempotent."""
    registry = active_registry()
    with _lock:
        postponed, registry.postponed_plugins = registry.postponed_plugins, []
        for entry in postponed:
            _load(registry, entry)
    if postponed:
        _warn_about_settings(registry)
    registry.refresh()


def active_registry() -> Registry:
    global _registry
    import torch  # noqa: F401  (first, and outside the lock: it may call `autoload`)

    with _lock:
        if _registry is None:
            from native_core.routing.registry import Registry

            _registry = Registry()
            for prepare in before_plugins:
                prepare(_registry)
            if not (obstacle := _registry.obstacle):
                _load_plugins(_registry)
            elif not settings.disable_all:
                warn_without_raising(f"off, because {obstacle.why}. To fix it: {obstacle.fix}")
        return _registry


def _load_plugins(registry: Registry) -> None:
    installed = _our_entry_points()
    registry.switches.set(_disabled_names(), on=False)
    if settings.starts_invariant:
        registry.switches.set([BATCH_INVARIANT], on=True)
    registry.gateless.takes_every_op = settings.report_dir is not None
    with _until_cuda_starts(registry):
        for group in (BACKENDS, OPS):
            for entry in sorted(installed.select(group=group), key=lambda entry: entry.name):
                _load(registry, entry)
    _warn_about_settings(registry)


@contextlib.contextmanager
def _until_cuda_starts(registry: Registry) -> Iterator[None]:
    """Install the block's CUDA routers when CUDA starts, which precedes any call that they get.

    Fifty routers, the gate, and getting beneath torch's own overrides would double the cost of
    `import torch`, also for a program that never uses the GPU.
    """
    import torch

    from native_core.torch_private import cuda
    from native_core.torch_private.dispatcher import hide_from_dynamo

    def install() -> None:
        try:
            registry.cuda_started()
        except Exception as error:  # which would otherwise keep CUDA from starting
            reraise_interrupt(error)
            warn_without_raising(f"could not start, so some ops stay unchanged: {error!r}")

    if not (has_started := torch.cuda.is_initialized()):
        hide_from_dynamo(install)  # CUDA may start inside a compiled function
        registry.postponing = True
        cuda.when_started(install)
    try:
        yield
    finally:
        registry.postponing = False
    if has_started:
        install()


def _our_entry_points() -> EntryPoints:
    """`entry_points()` opens and parses every package, which alone takes our 20 ms in a large
    environment. This finds the few that name our groups, and leaves it only those."""
    found: list[EntryPoint] = []
    for folder in filter(os.path.isdir, (path or "." for path in sys.path)):
        with suppress_faults(OSError):
            for package in (f"{folder}/{n}" for n in os.listdir(folder) if n.endswith("-info")):
                if _names_our_groups(f"{package}/entry_points.txt"):
                    for entry in Distribution.at(package).entry_points:
                        if not any(_is_same_plugin(entry, earlier) for earlier in found):
                            found.append(entry)
    return EntryPoints(found)


def _is_same_plugin(one: EntryPoint, other: EntryPoint) -> bool:
    """A distribution can be on the path twice, and two can choose one name for their entries."""
    if (one.group, one.name) != (other.group, other.name):
        return False
    return one.value == other.value or _owner(one) == _owner(other)


def _owner(entry: EntryPoint) -> str:
    """The normalised name of its distribution. Reading it is slow, and seldom needed."""
    return re.sub(r"[-_.]+", "-", str(entry.dist and entry.dist.name)).lower()


def _names_our_groups(path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb", buffering=0) as file:
        return b"[native_ops." in file.read()


def _load(registry: Registry, entry: EntryPoint) -> None:
    registry.loading = entry
    try:
        plugin = entry.load()
        if entry.group == OPS:
            plugin()
        elif not isinstance(plugin, Backend):
            raise TypeError(f"expected a Backend instance, not {plugin!r}")
        elif registry.backends.setdefault(plugin.name, plugin) is not plugin:
            raise ValueError(f"there is already a backend named {plugin.name}")
    except Exception as error:
        reraise_interrupt(error)
        name = f"{entry.name} ({entry.value})"
        if package := _half_imported(entry.module):
            registry.postponed_plugins.append(entry)
            warn_without_raising(
                f"{name} is off, because importing it is what started torch. To fix it: "
                f"import torch before {package}, or call native_core.activate() afterwards"
            )
        else:
            registry.broken_plugins[name] = repr(error)
            warn_without_raising(f"could not load {name}: {error!r}")
    finally:
        registry.loading = None


def _half_imported(module: str) -> str | None:
    """The package of `module`, if one of its modules is waiting for `import torch` to finish."""
    package = module.partition(".")[0]
    ours = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
    return package if any(getattr(m.__spec__, "_initializing", False) for m in ours) else None


def _disabled_names() -> list[Name]:
    names = [canonical(kind, word) for word in settings.disable for kind in _DISABLED_KINDS]
    return [*names, EVERY_BACKEND] if settings.disable_all else names


def complaints_about_settings(registry: Registry) -> list[str]:
    """What was not understood in the variables. Names are judged once every plug-in has loaded."""
    if not settings.disable or registry.postponed_plugins:
        return settings.complaints
    from native_core.routing.unknown_names import complaints

    unknown = complaints(registry, settings.disable, _DISABLED_KINDS)
    return settings.complaints + [f"in NATIVE_OPS_DISABLE, {text}" for text in unknown]


def _warn_about_settings(registry: Registry) -> None:
    for message in complaints_about_settings(registry):
        warn_without_raising(message)
