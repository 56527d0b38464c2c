"""Two ways to time aten in a process that has native-ops. Neither is safe beside other threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from native_core.controls import disabled
from native_core.routing.startup import active_registry
from native_core.torch_private import native


@contextmanager
def stock_torch() -> Iterator[None]:
    """Take out our routers, whose cost would count against aten, and torch's own overrides."""
    with disabled():
        active_registry().uninstall()  # they return when the switch does
        with native.switched_off():
            yield


@contextmanager
def bypassed(sham: bool = False) -> Iterator[None]:
    """Point the dispatcher past us, for a comparison that must hold to a fraction of a percent.

    After `stock_torch`, a program that is bound by the host runs up to 2% faster or slower, whether
    or not it calls our ops. This frees nothing and forgets nothing, but needs the gate.
    With `sham` it goes through the same motions and leaves us on, for the other side's turns.
    """
    routes = [route for route in active_registry().routes.values() if route.library]
    gates = [route.gate for route in routes if route.gate]
    with ExitStack() as stack:
        if len(gates) == len(routes):
            for gate in gates:
                stack.enter_context(gate.bypassed(sham))
        elif not sham:
            stack.enter_context(stock_torch())
        yield
