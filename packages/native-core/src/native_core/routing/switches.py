"""The filter state: which backends, ops and dispatch keys are switched off."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from native_core.base.target import Target
from native_core.routing.names import Name, OpNames, canonical

EVERY_BACKEND: Name = ("backend", "*")
BATCH_INVARIANT: Name = ("flag", "batch_invariant")


class _Layer:
    def __init__(self, names: Iterable[Name] = (), on: bool = False) -> None:
        self.thread = threading.get_ident()
        self.rules = dict.fromkeys(names, on)  # oldest first


class Switches:
    """Process-wide rules, in layers: the lasting ones, then one layer per open `with` block.

    The newest rule that names something decides it. Leaving a block drops its layer and nothing
    else, so blocks restore exactly, even when those of different threads end out of order.
    Every `Name` here is in its canonical form.
    """

    def __init__(self, lock: "threading.RLock", changed: Callable[[], None], ops: OpNames) -> None:
        self._lock = lock
        self._ops = ops
        self._changed = changed
        self._layers = [_Layer()]

    def set(self, names: Iterable[Name], on: bool) -> None:
        """Set names for good, or until the end of this thread's block that covers that name."""
        thread = threading.get_ident()
        with self._lock:
            for name in names:
                mine = [x for x in self._layers[1:] if x.thread == thread and self._covers(x, name)]
                rules = (mine or self._layers[:1])[-1].rules
                rules.pop(name, None)
                rules[name] = on
            self._changed()

    def _covers(self, layer: _Layer, name: Name) -> bool:
        """Whether a block has this name, or has all of its ops under other names."""
        if name in layer.rules:
            return True
        overloads = self._ops.overloads(name)
        return bool(overloads) and overloads <= self._ops.overloads(*layer.rules)

    @contextmanager
    def during(self, names: Iterable[Name], on: bool) -> Iterator[None]:
        layer = _Layer(names, on)
        try:
            with self._lock:
                self._layers.append(layer)
                self._changed()
            yield
        finally:
            with self._lock:
                self._layers.remove(layer)
                self._changed()

    def is_on(self, *names: Name, default: bool = True) -> bool:
        """The verdict on the one thing that all of `names` refer to."""
        with self._lock:
            for layer in reversed(self._layers):
                for name, on in reversed(layer.rules.items()):
                    if name in names:
                        return on
        return default

    def backend_is_on(self, backend: str) -> bool:
        return self.is_on(canonical("backend", backend), EVERY_BACKEND)

    def why_off(self, backend: str | None, target: Target) -> str | None:
        if len(self._layers) == 1 and not self._layers[0].rules:
            return None  # the usual case, and asked for every op during `import torch`
        if not self.backend_is_on(backend or "*"):
            return f"{backend or 'every backend'} is disabled"
        if not self.is_on(*self._ops.of(target)):
            return f"{target.label} is disabled"
        if not self.is_on(canonical("key", target.key)):
            return f"the {target.key} dispatch key is disabled"
        return None
