"""All the state of native-ops in one object: backends, overrides, switches and counters."""

import threading
from importlib.metadata import EntryPoint

from native_core import dispatcher, torch_native
from native_core.backend import OWN_BACKENDS, Backend, Obstacle, torch_platform
from native_core.environment import settings
from native_core.gate import link
from native_core.ledger import Ledger
from native_core.override import Override, Target
from native_core.route import Candidate, Route
from native_core.switches import EVERY_BACKEND, Switches
from native_core.warn import warn_once


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.backends: dict[str, Backend] = {}
        self.routes: dict[Target, Route] = {}
        self.switches = Switches(self.lock, self.refresh)
        self.ledger = Ledger()
        #: Why each entry point that failed to load did so.
        self.broken_plugins: dict[str, str] = {}
        #: Entry points that could not load yet, for `activate` to try again.
        self.postponed_plugins: list[EntryPoint] = []
        #: While true, routers at the CUDA key wait for a later refresh.
        self.postponing = False
        self._order: tuple[str, ...] = ()
        self._blocked: set[str] = set()
        self._loans = torch_native.Loans()

    def add(self, lib: str, op: str, key: str, override: Override) -> None:
        target = dispatcher.checked_target(lib, op, key)
        with self.lock:
            route = self.routes.setdefault(target, Route(target))
            route.overrides.append(override)
            self._refresh(route)

    def set_order(self, backends: tuple[str, ...]) -> None:
        with self.lock:
            self._order = backends
            self.refresh()

    def refresh(self) -> None:
        with self.lock:
            for route in self.routes.values():
                self._refresh(route)

    def uninstall(self) -> None:
        """Leave the dispatcher until the next refresh, for a benchmark's baseline or a test's end.

        Unlike the switches, this is not safe while other threads make calls.
        """
        with self.lock:
            for route in self.routes.values():
                if route.library is not None and not torch_native.has_stranger(route):
                    self._loans.settle(route, wanted=False)
                    with torch_native.beneath(route):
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
        except Exception:  # the router warns about it, and doctor shows it
            return False

    def enabled_overrides(self, route: Route) -> list[Override]:
        """In the order in which they are tried."""
        rank = {name: position for position, name in enumerate(self._order)}
        enabled = [
            override
            for override in route.overrides
            if self.fits(override.backend)
            and not self.switches.why_off(override.backend, route.target)
        ]
        return sorted(enabled, key=lambda override: rank.get(override.backend or "", len(rank)))

    def _refresh(self, route: Route) -> None:
        target = route.target
        if self.postponing and target.key == "CUDA":
            return
        fitting = [override for override in route.overrides if self.fits(override.backend)]
        if not fitting:
            return
        enabled = self.enabled_overrides(route)
        why_off = self.switches.why_off(fitting[0].backend, target)
        route.state = tuple(map(self._candidate, enabled)), why_off or ""
        link.forget()

        # With everything off from the start, the dispatcher stays as torch made it.
        if route.library is None and (enabled or self.switches.is_on(EVERY_BACKEND)):
            if dispatcher.is_callable(target) and not torch_native.has_stranger(route):
                with torch_native.beneath(route):
                    route.install(self.ledger, self._report_obstacle)
        if route.library is not None:
            usable = any(o.backend and o.backend not in self._blocked for o in enabled)
            # Our ROCm kernels are not known to beat torch's, so there they have to be forced.
            self._loans.settle(route, usable and (settings.force or torch_platform() != "rocm"))

    def _candidate(self, override: Override) -> Candidate:
        backend = self.backends.get(override.backend or "")
        return override, None if backend is None else backend.obstacle

    def _report_obstacle(self, backend: str, obstacle: Obstacle) -> None:
        if backend not in self._blocked:
            self._blocked.add(backend)
            self.refresh()
            warn_once(f"{backend} is off: {obstacle.why}. To fix it: {obstacle.fix}")
