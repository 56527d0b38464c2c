"""One candidate implementation of one operator."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from native_core.base.errors import Decline
from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.plan.op import Op

if TYPE_CHECKING:
    from native_core.runtime.planner import Planner


class Override(NamedTuple):
    #: None for the stand-in that only tells the user that no backend is installed.
    backend: str | None
    plan: Callable[..., Any]
    run: Callable[..., Any]
    check: Callable[..., None] | None = None
    traceable: Callable[..., bool] | None = None
    #: For an op on the kit, whose answers the gate can repeat. Its modules load at the first use.
    planner: "Callable[[], Planner] | None" = None
    #: Its entry in a table. Without one, it has an entry's defaults.
    op: Op = Op("", {})


def stand_in(message: Callable[[], str], needs_gate: bool = False) -> Override:
    """It declines every call, and warns with `message()` at the first."""
    no_backend = Decline("no backend is installed")
    pending = [message]

    def plan(*args: Any, **kwargs: Any) -> Decline:
        if pending:
            pending.clear()
            warn_once(message())
        return no_backend

    return Override(None, plan, plan, op=Op("", {}, needs_gate=needs_gate))


class CondImpl:
    """Presents a `cond` and an `impl` as a plan function, its plan and its run function."""

    _NO_MATCH = Decline("its condition is false")
    _NO_RUNTIME = Decline("its runtime did not initialise")
    _NESTED = Decline("called from its own implementation")

    def __init__(
        self,
        cond: Callable[..., bool],
        impl: Callable[..., Any],
        initialize: Callable[[], bool] | None,
    ) -> None:
        self.kernel: str = getattr(impl, "__name__", type(impl).__name__)
        self._cond = cond
        self._impl = impl
        self._initialize = initialize
        self._ready: bool | None = None
        self._initializing = threading.Lock()
        self._inside: set[int] = set()  # threads now in cond, the initialiser or impl

    def plan(self, /, *args: Any, **kwargs: Any) -> "CondImpl | Decline":
        thread = threading.get_ident()
        if thread in self._inside:
            return self._NESTED
        try:
            self._inside.add(thread)
            if not self._cond(*args, **kwargs):
                return self._NO_MATCH
            return self if self._runtime_is_ready() else self._NO_RUNTIME
        finally:
            self._inside.discard(thread)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        try:
            self._inside.add(thread)
            return self._impl(*args, **kwargs)
        finally:
            self._inside.discard(thread)

    def _runtime_is_ready(self) -> bool:
        if self._ready is None:
            with self._initializing:
                if self._ready is None:
                    try:
                        self._ready = self._initialize is None or bool(self._initialize())
                    except Exception as error:
                        reraise_interrupt(error)
                        self._ready = False
                        warn_once(f"the initialiser of {self.kernel} raised {error!r}")
        return self._ready
