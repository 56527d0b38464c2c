"""All the state of native-ops in one object: backends, overrides, switches and counters."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from ctypes import CDLL
from importlib import import_module
from importlib.metadata import EntryPoint
from typing import TYPE_CHECKING

from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.base.target import Target
from native_core.base.warn import warn_once
from native_core.gate import link
from native_core.routing import neighbours
from native_core.routing.gateless import LEFT_OUT, Gateless, suits_a_gpu
from native_core.routing.ledger import Ledger
from native_core.routing.names import OpNames, canonical
from native_core.routing.override import Override
from native_core.routing.route import Route
from native_core.routing.switches import BATCH_INVARIANT, EVERY_BACKEND, Switches
from native_core.runtime.backend import OWN_BACKENDS, Backend, Obstacle, torch_platform
from native_core.torch_private import dispatcher, probe

if TYPE_CHECKING:
    from native_core.plan.op import Op

_SCREENED = "small, contiguous, or not between floating-point tensors on one device"
_BLOCKED = "its backend is off"


def _platform_obstacle() -> Obstacle | None:
    if sys.platform == "linux":
        return None
    fix = "use Linux, or uninstall native-ops; NATIVE_OPS_DISABLE=all ends the warning"
    return Obstacle(f"native-ops needs Linux, and this is {sys.platform}", fix)


def _torch_obstacle() -> Obstacle | None:
    if name := probe.missing_name():
        return Obstacle(f"this torch has no {name}", "upgrade native-ops, or use an earlier torch")
    return None


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: Why we cannot use this torch's internals.
        self.torch_obstacle = _torch_obstacle()
        #: Why nothing at all can be overridden.
        self.obstacle = _platform_obstacle() or self.torch_obstacle
        self.backends: dict[str, Backend] = {}
        self.routes: dict[Target, Route] = {}
        #: The tables of the op packages that use the kit.
        self.ops: list[Op] = []
        self.op_names = OpNames()
        self.switches = Switches(self.lock, self.refresh, self.op_names)
        self.ledger = Ledger()
        #: Why each entry point that failed to load did so.
        self.broken_plugins: dict[str, str] = {}
        #: Entry points that could not load yet, for `activate` to try again.
        self.postponed_plugins: list[EntryPoint] = []
        #: The entry point whose overrides are being added, if any.
        self.loading: EntryPoint | None = None
        #: While true, routers at the CUDA key wait for a later refresh.
        self.postponing = False
        #: The batch-invariant mode, as of the last refresh.
        self.is_invariant = False
        #: It rises whenever a route may have changed, for whoever remembers something about them.
        self.changes = 0
        self.gateless = Gateless(self.ops)
        self._order: tuple[str, ...] = ()
        self._blocked: set[str] = set()
        self._loans = neighbours.Loans()

    def add(self, lib: str, op: str, key: str, override: Override) -> None:
        if self.obstacle:
            return
        target = dispatcher.checked_target(lib, op, key, override.op.composite)
        composite = override.op.composite and dispatcher.came_decomposed(target)
        with self.lock:
            route = self.routes.setdefault(target, Route(target, composite))
            self.op_names.add(lib, target.op)
            route.overrides.append(override)
            route.plugins.append(self.loading)
            self._refresh(route)
            self._miss_gate([route])

    def set_order(self, backends: tuple[str, ...]) -> None:
        with self.lock:
            self._order = backends
            self.refresh()

    def refresh(self) -> None:
        with self.lock:
            self.is_invariant = self.switches.is_on(BATCH_INVARIANT, default=False)
            for route in self.routes.values():
                self._refresh(route)
            self._miss_gate(self.routes.values())

    def cuda_started(self) -> None:
        import torch

        self.gateless.takes_every_op |= torch.are_deterministic_algorithms_enabled()
        self.gateless.is_due = True
        self.refresh()

    @property
    def lacks_gate(self) -> bool:
        return any(route.lacks_gate for route in list(self.routes.values()))

    def take_every_op(self) -> None:
        """From now on, also those that a process without the gate leaves out."""
        self.gateless.takes_every_op = True
        self.refresh()

    def adopt_gate(self, is_safe: Callable[[], bool] = lambda: True) -> bool:
        """Put a gate that has just been built in the slots that lack it, one by one.

        No other thread may be calling an op. It stops and returns False once `is_safe` doubts that.
        """
        import_module("native_core.routing.router")  # now, since an import lets other threads run
        with self.lock:
            lacking = [route for route in self.routes.values() if route.lacks_gate]
            if lacking:
                self.gateless.applies = True
            if not lacking or isinstance(code := link.look_again(), str):
                return True
            for route in lacking:
                if not is_safe():
                    return False
                route.lacks_gate = False
                if route.library is not None and not neighbours.has_stranger(route):
                    with neighbours.beneath(route):
                        route.add_gate(route.make_gate(code, route.replaced))
                self._refresh(route)
            return True

    def uninstall(self) -> None:
        """Leave the dispatcher until the next refresh, for a benchmark's baseline or a test's end.

        Unlike the switches, this is not safe while other threads make calls.
        """
        with self.lock:
            self.changes += 1
            if self._follow_settings in settings.observers:
                settings.observers.remove(self._follow_settings)
            for route in self.routes.values():
                if route.library is not None and not neighbours.has_stranger(route):
                    self._loans.settle(route, wanted=False)
                    with neighbours.beneath(route):
                        route.uninstall()

    def backend_names(self) -> list[str]:
        with self.lock:
            named = {o.backend for route in self.routes.values() for o in route.overrides}
            return sorted({*OWN_BACKENDS, *self.backends, *filter(None, named)})

    def fits(self, name: str | None) -> bool:
        """Whether a backend is installed and meant for this build of torch.

        A name that no `Backend` stands behind has no requirements, unless it is one of ours.
        """
        if name in self.backends:
            return self.backends[name].platform in (None, torch_platform())
        return name not in OWN_BACKENDS

    def can_run(self, name: str) -> bool:
        """Whether a backend fits and has no obstacle, whatever its switch says."""
        backend = self.backends.get(name)
        try:
            return self.fits(name) and (backend is None or backend.obstacle() is None)
        except Exception as error:  # the router warns about it, and doctor shows it
            reraise_interrupt(error)
            return False

    def enabled_overrides(self, route: Route) -> list[Override]:
        """In the order in which they are tried."""
        rank = {canonical("backend", name): place for place, name in enumerate(self._order)}
        enabled = [
            override
            for override in route.overrides
            if self.fits(override.backend)
            and not self.switches.why_off(override.backend, route.target)
        ]
        return sorted(
            enabled, key=lambda o: rank.get(canonical("backend", o.backend or ""), len(rank))
        )

    def leaves_out(self, override: Override) -> bool:
        return self.gateless.leaves_out(override, self.is_invariant)

    def _refresh(self, route: Route) -> None:
        target = route.target
        if self.postponing and target.key == "CUDA":
            return
        fitting = [override for override in route.overrides if self.fits(override.backend)]
        if not fitting:
            return
        switched_on = self.enabled_overrides(route)
        enabled = [override for override in switched_on if not self.leaves_out(override)]
        why_off = self.switches.why_off(fitting[0].backend, target)
        route.state = (
            [(o, self.backends.get(o.backend or "")) for o in enabled],
            why_off or LEFT_OUT,
        )
        route.is_invariant = self.is_invariant and any(o.op.invariant for o in fitting)
        self.changes += 1
        link.forget()

        # With everything off from the start, the dispatcher stays as torch made it.
        if route.library is None and (switched_on or self.switches.is_on(EVERY_BACKEND)):
            if dispatcher.is_callable(target):
                self._install(route, fitting)
        if any(override.op.needs_gate for override in switched_on) and self.gateless.applies:
            if self._follow_settings not in settings.observers:
                settings.observers.append(self._follow_settings)
        if route.library is not None:
            usable = any(o.backend and o.backend not in self._blocked for o in enabled)
            # Our ROCm kernels are not known to beat torch's, so there they have to be forced.
            is_faster = route.supersedes and (settings.force or torch_platform() != "rocm")
            self._loans.settle(route, usable and (is_faster or route.is_invariant))
            if route.gate and any(override.op.screens_below for override in route.overrides):
                tally = self.ledger.declined[target.label]
                counter = tally.standing_counter(_SCREENED if usable else why_off or _BLOCKED)
                route.gate.screen([o.op for o in route.overrides], usable, counter)

    def _install(self, route: Route, overrides: list[Override]) -> None:
        from native_core.routing.router import Router  # `import torch` seldom needs it

        # Even with nothing to replay, a gate keeps named tensors and `no_dispatch()` working. It is
        # loaded when CUDA starts in any case, but at another key it would slow `import torch` down.
        wants_gate = route.target.key == "CUDA" or any(o.planner for o in route.overrides)
        code = link.library() if wants_gate and not route.lacks_gate else None
        route.lacks_gate = wants_gate and not isinstance(code, CDLL)
        if route.lacks_gate and route.is_only_for_gate:
            return
        if all(map(self.leaves_out, overrides)) or neighbours.has_stranger(route):
            return
        with neighbours.beneath(route):
            gate = route.make_gate(code) if isinstance(code, CDLL) else None
            route.install(Router(route, self.ledger, self._report_obstacle).kernel, gate)

    def _follow_settings(self) -> None:
        """Assigning to `force` or `check` changes what a process without the gate leaves out."""
        with self.lock:
            for route in self.routes.values():
                if any(override.op.needs_gate for override in route.overrides):
                    self._refresh(route)

    def _miss_gate(self, routes: Iterable[Route]) -> None:
        """Once CUDA has started, and an op that could run on it lacks the gate."""
        if not (self.gateless.is_due and settings.gate):
            return
        lacking = (route for route in routes if route.lacks_gate and route.target.key == "CUDA")
        overrides = [o for route in lacking for o in self.enabled_overrides(route) if o.backend]
        names = {str(override.backend) for override in overrides}
        if able := {n for n in names if self.can_run(n) and suits_a_gpu(self.backends.get(n))}:
            runnable = [override for override in overrides if override.backend in able]
            self.gateless.respond(runnable, self.is_invariant, self.adopt_gate)

    def _report_obstacle(self, backend: str, obstacle: Obstacle) -> None:
        if backend not in self._blocked:
            self._blocked.add(backend)
            self.refresh()
            warn_once(f"{backend} is off: {obstacle.why}. To fix it: {obstacle.fix}")
