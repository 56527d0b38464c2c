"""Living beside `torch._native`, the registry of Python overrides in torch 2.14 and later.

Torch removes and reinstalls its router whenever one of its switches moves, which invalidates any
kernel chained on top. So ours always lies beneath, and to get the calls that torch's overrides
would take we borrow those overrides out of its registry. Its switches stay the user's alone.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from native_core import dispatcher
from native_core.override import Target
from native_core.route import Route

#: Torch's overrides that only aim at speed and that ours replace. The rest keep their calls.
SUPERSEDED = frozenset({"topk", "topk.values"})

_PRESENT = find_spec("torch._native") is not None
_REGISTRY = "torch._native.registry"

# The dispatcher frees a removed kernel even while another thread waits for the GIL inside it.
# A handle keeps it alive, here for far longer than any such wait.
_retired: deque[object] = deque(maxlen=4096)


def overrides_of(target: Target) -> list[Any]:
    """Torch's overrides of this slot. Empty until torch has loaded its registry."""
    graphs = getattr(sys.modules.get(_REGISTRY), "_graphs", {})
    # The keys end in (op, dispatch key); only some versions put the library first.
    return next((nodes for key, nodes in graphs.items() if key == target[-len(key) :]), [])


def has_router(target: Target) -> bool:
    return any(node.active for node in overrides_of(target))


def has_stranger(route: Route) -> bool:
    """Whether someone other than torch and us has overridden this slot."""
    known = route.layers + has_router(route.target)
    return dispatcher.count_overrides(route.target) > known


@contextmanager
def lifted(route: Route) -> Iterator[None]:
    """Take torch's router out of the slot, and let torch put back what its switches call for."""
    target = route.target
    _retire_top(target)
    with import_module("torch.backends.python_native").operations_disabled(target.op):
        yield
    if route.library is not None:
        # Under a dispatch mode or subclass that runs the real kernel, torch looks a slot's Python
        # function up by name and finds the one registered last, even if it has since been removed.
        # Were that torch's router, falling back to ours would call it again, for ever.
        reminder = dispatcher.install(target, route.kernel)
        _retire_top(target)
        reminder.reset()


def _retire_top(target: Target) -> None:
    _retired.append(dispatcher.current_kernel(target))


@contextmanager
def switched_off() -> Iterator[None]:
    """Switch off all of torch's own overrides, and its ahead-of-time kernels with them."""
    with ExitStack() as stack:
        if _REGISTRY in sys.modules:
            switches = import_module("torch.backends.python_native")
            for name in switches.all_dsls:
                stack.enter_context(getattr(switches, name).disabled())
        yield


def beneath(route: Route) -> AbstractContextManager[None]:
    """A block in which our router can enter or leave the slot."""
    return lifted(route) if has_router(route.target) else nullcontext()


class Loans:
    """The overrides that we have borrowed from torch, by slot."""

    def __init__(self) -> None:
        self._borrowed: dict[Target, list[Any]] = {}

    def settle(self, route: Route, wanted: bool) -> None:
        """Borrow or return torch's overrides of a slot that holds our router."""
        target = route.target
        if target.op not in SUPERSEDED or not _PRESENT:
            return
        import_module("torch._native")  # at start-up, a moment before torch would
        theirs = overrides_of(target)
        first_time = target not in self._borrowed
        borrowed = self._borrowed.setdefault(target, [])
        source, sink = (theirs, borrowed) if wanted else (borrowed, theirs)
        if not (source or (first_time and theirs)) or has_stranger(route):
            return  # a stranger on top gets the calls anyway, and must not be disturbed
        with lifted(route):
            sink += source
            source.clear()
