"""Living beside `torch._native`, the registry of Python overrides in torch 2.14 and later.

Torch removes and reinstalls its router whenever one of its switches moves, which invalidates any
kernel chained on top. So ours always lies beneath, and to get the calls that torch's overrides
would take we borrow those overrides out of its registry. Its switches stay the user's alone.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from native_core import dispatcher
from native_core.override import Target

#: Torch's overrides that only aim at speed and that ours replace. The rest keep their calls.
SUPERSEDED = frozenset({"topk", "topk.values"})

_REGISTRY = "torch._native.registry"

# The dispatcher frees a removed kernel even while another thread waits for the GIL inside it.
# A handle keeps it alive, here for far longer than any such wait.
_retired: deque[object] = deque(maxlen=4096)


def overrides_of(target: Target) -> list[Any]:
    """Torch's overrides of this slot. Empty until torch has loaded its registry."""
    graphs = getattr(sys.modules.get(_REGISTRY), "_graphs", {})
    # The keys end in (op, dispatch key); only some versions put the library first.
    return next((nodes for key, nodes in graphs.items() if key == target[-len(key) :]), [])


def count_routers(target: Target) -> int:
    return int(any(node.active for node in overrides_of(target)))


@contextmanager
def lifted(target: Target) -> Iterator[None]:
    """Take torch's router out of the slot, and let torch put back what its switches call for."""
    if count_routers(target):
        _retired.append(torch.library.get_kernel(target.qualified, target.key))
    with import_module("torch.backends.python_native").operations_disabled(target.op):
        yield


@contextmanager
def switched_off() -> Iterator[None]:
    """Switch off all of torch's own overrides, and its ahead-of-time kernels with them."""
    with ExitStack() as stack:
        if _REGISTRY in sys.modules:
            switches = import_module("torch.backends.python_native")
            for name in switches.all_dsls:
                stack.enter_context(getattr(switches, name).disabled())
        yield


class Loans:
    """The overrides that we have borrowed from torch, by slot."""

    def __init__(self) -> None:
        self._borrowed: dict[Target, list[Any]] = {}

    def settle(self, target: Target, wanted: bool) -> bool:
        """Borrow or return torch's overrides of a slot that holds our router. True if any moved."""
        if target.op not in SUPERSEDED or wanted == (target in self._borrowed):
            return False
        if find_spec("torch._native") is None:
            return False
        import_module("torch._native")  # at start-up, a moment before torch would
        theirs = overrides_of(target)
        if wanted and not theirs:
            return False
        if dispatcher.count_overrides(target) > 1 + count_routers(target):
            return False  # a stranger is on top: it gets the calls, and must not be disturbed
        with lifted(target):
            if wanted:
                self._borrowed[target] = theirs.copy()
                theirs.clear()
            else:
                theirs[:0] = self._borrowed.pop(target)
        return True
