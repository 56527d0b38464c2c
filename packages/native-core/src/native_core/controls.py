"""The switches, under the names that `torch.backends.python_native` gives its own."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from native_core.base.spelling import flag, words
from native_core.base.warn import warn_once
from native_core.routing.names import Kind, Name, canonical
from native_core.routing.startup import active_registry
from native_core.routing.switches import BATCH_INVARIANT, EVERY_BACKEND

if TYPE_CHECKING:
    from packaging.version import Version

Names = str | Iterable[str] | None


def _named(kind: Kind, names: Names) -> list[Name]:
    """In their canonical forms. One that matches nothing gets a warning, and is kept, since a
    plug-in may register it later."""
    listed = [names] if isinstance(names, str) else list(names or ())
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"expected {kind} names as strings, not {listed!r}")
    typed = words(",".join(listed)) if kind == "op" else [name.strip() for name in listed]
    registry = active_registry()
    if typed and not (registry.obstacle or registry.loading or registry.postponed_plugins):
        from native_core.routing.unknown_names import complaints  # not for `import torch`

        for message in complaints(registry, typed, [kind]):
            warn_once(message)
    return [canonical(kind, word) for word in typed]


def _switch(backends: Names, ops: Names, keys: Names, on: bool) -> None:
    names = _named("backend", backends) + _named("op", ops) + _named("key", keys)
    active_registry().switches.set(names, on)


def deregister_op_overrides(
    *,
    disable_dsl_names: Names = None,
    disable_op_symbols: Names = None,
    disable_dispatch_keys: Names = None,
) -> None:
    """Switch off every override that has one of these backends, ops or dispatch keys."""
    _switch(disable_dsl_names, disable_op_symbols, disable_dispatch_keys, on=False)


def reenable_op_overrides(
    *,
    enable_dsl_names: Names = None,
    enable_op_symbols: Names = None,
    enable_dispatch_keys: Names = None,
) -> None:
    """Switch names back on. An override runs if its backend, its op and its key are all on."""
    _switch(enable_dsl_names, enable_op_symbols, enable_dispatch_keys, on=True)


def disable_operations(*op_symbols: str) -> None:
    """Switch ops off in every backend, by the name of an op, a public function or a family.

    "topk" covers all its overloads, "topk.values" one, and "layer_norm" its backward op too.
    """
    deregister_op_overrides(disable_op_symbols=op_symbols)


def enable_operations(*op_symbols: str) -> None:
    reenable_op_overrides(enable_op_symbols=op_symbols)


def operations_disabled(*op_symbols: str) -> AbstractContextManager[None]:
    """Switch ops off, in every thread, for a `with` block."""
    return active_registry().switches.during(_named("op", op_symbols), on=False)


def disable_dispatch_keys(*dispatch_keys: str) -> None:
    deregister_op_overrides(disable_dispatch_keys=dispatch_keys)


def enable_dispatch_keys(*dispatch_keys: str) -> None:
    reenable_op_overrides(enable_dispatch_keys=dispatch_keys)


def disabled() -> AbstractContextManager[None]:
    """Switch every backend off, in every thread, for a `with` block."""
    return active_registry().switches.during([EVERY_BACKEND], on=False)


def set_batch_invariant(on: bool = True) -> None:
    """Make each row's result the same bits whatever else is in its batch, or stop doing so."""
    active_registry().switches.set([BATCH_INVARIANT], on=flag(on))


def batch_invariant() -> AbstractContextManager[None]:
    """Switch the batch-invariant mode on, in every thread, for a `with` block."""
    return active_registry().switches.during([BATCH_INVARIANT], on=True)


def is_batch_invariant() -> bool:
    return active_registry().is_invariant


def set_dsl_order(*dsl_names: str) -> None:
    """Try these backends first, in this order. The rest follow in order of registration."""
    active_registry().set_order(tuple(name for _, name in _named("backend", dsl_names)))


def get_dsl_operations(dsl_name: str, lib_symbol: str = "aten") -> list[str]:
    """The ops of one library that a backend overrides, whether or not they are switched on."""
    wanted = _named("backend", dsl_name)
    return sorted(
        {
            route.target.op
            for route in list(active_registry().routes.values())
            if route.target.lib.lower() == lib_symbol.lower()
            and any(canonical("backend", o.backend or "") in wanted for o in route.overrides)
        }
    )


class BackendControl:
    """The state and switch of one backend, such as `native_core.cutedsl`."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def available(self) -> bool:
        """Whether it is installed and could run here, whatever its switch says."""
        return active_registry().can_run(self._registered_name())

    @property
    def version(self) -> Version | None:
        backend = active_registry().backends.get(self._registered_name())
        return None if backend is None else backend.version()

    @property
    def enabled(self) -> bool:
        return active_registry().switches.backend_is_on(self.name)

    @enabled.setter
    def enabled(self, on: bool) -> None:
        _switch(self.name, None, None, flag(on))

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def disabled(self) -> AbstractContextManager[None]:
        """Switch it off, in every thread, for a `with` block. Blocks nest."""
        return active_registry().switches.during(_named("backend", self.name), on=False)

    def _registered_name(self) -> str:
        names = {canonical("backend", name): name for name in active_registry().backend_names()}
        return names.get(canonical("backend", self.name), self.name)

    def __repr__(self) -> str:
        return f"<backend {self.name}: available={self.available}, enabled={self.enabled}>"
