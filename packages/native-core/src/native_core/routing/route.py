"""A dispatcher slot that has overrides, and what we have put in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from native_core.base.target import Target
from native_core.routing.override import Override
from native_core.runtime.backend import Backend
from native_core.torch_private import dispatcher

if TYPE_CHECKING:
    from ctypes import CDLL
    from importlib.metadata import EntryPoint

    from native_core.gate.slot import Gate


class Route:
    """The overrides of one slot.

    Once installed it stays, because removing a kernel breaks whoever has chained to it. Switches
    replace `state` instead, in one assignment, so that calls need no lock.
    """

    def __init__(self, target: Target, composite: bool = False) -> None:
        self.target = target
        #: The op is made of other ops, and we lie in its composite's slot, for the target's calls.
        self.composite = composite
        self.slot = target._replace(key=dispatcher.COMPOSITE) if composite else target
        self.overrides: list[Override] = []
        #: The entry point that each came from, if any.
        self.plugins: list[EntryPoint | None] = []
        #: The enabled overrides in order, with their backends, and what to say if there is none.
        self.state: tuple[Sequence[tuple[Override, Backend | None]], str] = ((), "")
        #: The batch-invariant mode is on, and covers this op.
        self.is_invariant = False
        self.library: dispatcher.Registration | None = None
        self.gate: Gate | None = None
        #: It wanted the gate when there was none. Only `Registry.adopt_gate` changes that.
        self.lacks_gate = False
        #: The kernel that a router without a gate lies on.
        self.replaced: object = None
        #: That router, once a gate lies on it.
        self._covered: dispatcher.Registration | None = None

    @property
    def layers(self) -> int:
        """How many kernels we have in the slot."""
        if self.gate:
            return self.gate.layers + (self._covered is not None)
        return int(self.library is not None)

    @property
    def supersedes(self) -> bool:
        """Whether we replace torch's own override of this slot, rather than leave it its calls."""
        return any(override.op.supersedes for override in self.overrides)

    @property
    def is_only_for_gate(self) -> bool:
        return all(override.op.is_only_for_gate for override in self.overrides)

    def make_gate(self, code: CDLL, previous: object = None) -> Gate:
        from native_core.gate.slot import Gate  # `import torch` seldom needs it

        long_lists = any(override.op.long_lists for override in self.overrides)
        return Gate(code, self.target, self.composite, long_lists, previous)

    def install(self, kernel: Callable[..., Any], gate: Gate | None) -> None:
        """Put the gate in the slot with the router behind it, or else the router itself."""
        self.kernel = kernel
        try:
            dispatcher.hide_from_dynamo(kernel)
            if gate:
                self.add_gate(gate)
            else:
                self.replaced = dispatcher.current_kernel(self.target)
                self.library = dispatcher.install(self.slot, kernel)
        except BaseException:  # such as a signal handler's, after which a refresh starts again
            self.uninstall()
            raise

    def add_gate(self, gate: Gate) -> None:
        """A router that is in the slot stays beneath it, for whoever holds that kernel."""
        self._covered, self.library, self.gate = self.library, None, gate
        try:
            self.library, router = dispatcher.install_apart(self.target, self.kernel)
            with dispatcher.overriding_quietly():
                gate.install(router)
        except BaseException:
            self._remove_gate()
            raise

    def uninstall(self) -> None:
        self._remove_gate()
        if self.library:
            self.library.reset()
        self.library = None

    def _remove_gate(self) -> None:
        if self.gate:
            self.gate.remove()
            if self.library:
                self.library.reset()
            self._covered, self.library, self.gate = None, self._covered, None
