"""What a process takes if it starts without the gate, so that it is not slower than stock."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from ctypes import CDLL
from functools import cached_property
from typing import TYPE_CHECKING

from native_core.base.errors import Decline
from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.base.settings import settings
from native_core.base.warn import warn_once
from native_core.gate import link
from native_core.plan.op import Op
from native_core.routing.override import Override
from native_core.runtime.backend import Backend

if TYPE_CHECKING:
    from native_core.routing.late_gate import Adopt

LEFT_OUT = "this process started without the C++ gate"


class Gateless:
    def __init__(self, ops: list[Op]) -> None:
        self._ops = ops
        #: For a program that is deterministic when CUDA starts, or that a command watches.
        self.takes_every_op = False
        #: A command deals with the gate itself, so nothing is said or built when CUDA starts.
        self.is_managed = False
        #: CUDA has started, and `respond` has not been called yet.
        self.is_due = False

    @cached_property
    def applies(self) -> bool:
        """A gate that comes later does not change it: calls would change hands, and so bits."""
        return not isinstance(link.library(), CDLL)

    def leaves_out(self, override: Override, is_invariant: bool) -> bool:
        if not (override.op.needs_gate and self.applies):
            return False
        is_asked_for = settings.force or settings.check or (is_invariant and override.op.invariant)
        return not (self.takes_every_op or is_asked_for)

    def respond(self, lacking: Collection[Override], is_invariant: bool, adopt: Adopt) -> None:
        """Start a build, and tell the user if one of these overrides needs it."""
        self.is_due, why = False, link.library()
        if self.is_managed or not isinstance(why, str):
            return
        from native_core.gate import build  # a process that has the gate needs neither
        from native_core.routing import late_gate

        is_building = False
        with suppress_faults(Exception):  # such as a limit on threads
            is_building = settings.compile != "never" and late_gate.start(self._ops, adopt)
            if not build.has_compiler():
                why += f", and there is no compiler `{build.compiler()[0]}`"
        if any(override.op.needs_gate or override.op.is_only_for_gate for override in lacking):
            is_slow = any(o.op.needs_gate and not self.leaves_out(o, is_invariant) for o in lacking)
            _say(_notice(why, is_slow, is_building))


def suits_a_gpu(backend: Backend | None) -> bool:
    """False if the backend turns down every GPU here."""
    import torch

    with suppress_faults(Exception):
        if backend and (count := torch.cuda.device_count()):
            return not all(isinstance(backend.describe(i), Decline) for i in range(count))
    return True


def _notice(why: str, is_slow: bool, is_building: bool) -> str:
    if is_slow:
        effect = "our ops pass through Python in this run, which can be slower than stock"
    else:
        effect = "this run accelerates only the ops that gain most"
    build = " It is being built in the background, for later runs." if is_building else ""
    return f"there is no C++ gate, because {why}. So {effect}.{build} To fix it: {link.CURE}"


def _say(message: str) -> None:
    try:
        warn_once(message)
    except Warning as error:  # under `-W error`, which must not keep CUDA from starting
        reraise_interrupt(error)
        warnings.showwarning(error, type(error), __file__, 0)
