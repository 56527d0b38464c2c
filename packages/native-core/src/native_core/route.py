"""A dispatcher slot that has overrides, and what we have put in it."""

from collections.abc import Callable
from ctypes import CDLL

import torch

from native_core import dispatcher
from native_core.backend import Obstacle
from native_core.gate import link
from native_core.ledger import Ledger
from native_core.override import Override, Target

#: An enabled override, with its backend's `obstacle` method if it has one.
Candidate = tuple[Override, Callable[[], Obstacle | None] | None]
ObstacleHandler = Callable[[str, Obstacle], None]


class Route:
    """The overrides of one slot.

    Once installed it stays, because removing a kernel breaks whoever has chained to it. Switches
    replace `state` instead, in one assignment, so that calls need no lock.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.overrides: list[Override] = []
        #: The candidates in order, and the reason to give if there is none.
        self.state: tuple[tuple[Candidate, ...], str] = ((), "")
        self.library: torch._C._DispatchModule | None = None
        self.gate: link.Gate | None = None

    @property
    def layers(self) -> int:
        """How many kernels we have in the slot."""
        return (self.library is not None) + (self.gate is not None)

    def install(self, ledger: Ledger, on_obstacle: ObstacleHandler) -> None:
        from native_core.router import make_router  # `import torch` seldom needs it

        self.kernel = make_router(self, ledger, on_obstacle)
        dispatcher.hide_from_dynamo(self.kernel)
        code = link.library() if any(override.replay for override in self.overrides) else None
        gate = link.Gate(code, self.target) if isinstance(code, CDLL) else None
        self.library = dispatcher.install(self.target, self.kernel)
        if gate:
            gate.install()
        self.gate = gate

    def uninstall(self) -> None:
        if self.gate:
            self.gate.remove()
        if self.library:
            self.library.reset()
        self.library = self.gate = None
