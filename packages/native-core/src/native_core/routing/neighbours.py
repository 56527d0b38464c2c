"""Living beside other overrides of an op: a stranger's, and from 2.13 torch's own.

Torch removes and reinstalls its router whenever one of its switches moves, which invalidates any
kernel chained on top. So ours always lies beneath, and to get the calls that torch's overrides
would take we borrow those overrides out of its registry. Its switches stay the user's alone.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from native_core.base.target import Target
from native_core.routing.route import Route
from native_core.torch_private import dispatcher, native

# The dispatcher frees a removed kernel even while another thread waits for the GIL inside it.
# A handle keeps it alive, here for far longer than any such wait.
_retired: deque[object] = deque(maxlen=4096)


def has_stranger(route: Route) -> bool:
    """Whether someone other than torch and us has overridden this slot."""
    target = route.target
    # A kernel at either key takes the calls away from a composite.
    keys = (target.key, f"Autograd{target.key}") if route.composite else ()
    diverted = any(_is_taken(target._replace(key=key), 0) for key in keys)
    return diverted or _is_taken(route.slot, route.layers)


def _is_taken(target: Target, our_layers: int) -> bool:
    return dispatcher.count_overrides(target) > our_layers + native.has_router(target)


@contextmanager
def lifted(route: Route) -> Iterator[None]:
    """Take torch's router out of the slot, and let torch put back what its switches call for."""
    target = route.target
    _retire_top(target)
    switches = import_module("torch.backends.python_native")
    with dispatcher.overriding_quietly(), switches.operations_disabled(target.op):
        yield
    if route.library is not None and not route.gate:
        # Under a dispatch mode or subclass that runs the real kernel, torch looks a slot's Python
        # function up by name and finds the one registered last, even if it has since been removed.
        # Were that torch's router, falling back to ours would call it again, for ever.
        reminder = dispatcher.install(target, route.kernel)
        _retire_top(target)
        reminder.reset()


def _retire_top(target: Target) -> None:
    _retired.append(dispatcher.current_kernel(target))


def beneath(route: Route) -> AbstractContextManager[None]:
    """A block in which our router can enter or leave the slot."""
    return lifted(route) if native.has_router(route.target) else nullcontext()


class Loans:
    """The overrides that we have borrowed from torch, by slot."""

    def __init__(self) -> None:
        self._borrowed: dict[Target, list[Any]] = {}

    def settle(self, route: Route, wanted: bool) -> None:
        """Borrow or return torch's overrides of a slot that holds our router."""
        target = route.target
        if not ((route.supersedes or wanted or target in self._borrowed) and native.load()):
            return
        theirs = native.overrides_of(target)
        first_time = target not in self._borrowed
        borrowed = self._borrowed.setdefault(target, [])
        source, sink = (theirs, borrowed) if wanted else (borrowed, theirs)
        if not (source or (first_time and theirs)) or has_stranger(route):
            return  # a stranger on top gets the calls anyway, and must not be disturbed
        with lifted(route):
            sink += source
            source.clear()
