"""The Python kernel of a dispatcher slot, which sends each call to an override or onwards."""

from collections.abc import Callable
from ctypes import c_uint64
from functools import cached_property, partial
from sys import is_finalizing
from typing import Any

import torch

from native_core.base.errors import (
    Decline,
    KernelMissing,
    KernelPending,
    KernelUnavailable,
    Trivial,
)
from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.base.warn import warn_once
from native_core.gate.slot import Gate
from native_core.plan.program import Program
from native_core.plan.question import Question
from native_core.plan.types import Body
from native_core.routing import arguments, checking
from native_core.routing.ledger import NOT_INVARIANT, CallRecord, Heard, Ledger, Tally, describe
from native_core.routing.override import Override
from native_core.routing.route import Route
from native_core.runtime.backend import Obstacle
from native_core.torch_private import composites, dispatcher, modes
from native_core.torch_private.schema import tensors_among
from native_core.torch_private.tensors import lacks_memory

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_EVERY_SIZE = 2**63 - 1
_NO_MEMORY = Decline("a tensor's storage is freed, or too small for it")
# A body saves other tensors than the composite. A checkpoint raises if its two passes differ in
# that, as they would if only one of them ran under a dispatch mode, such as a counter of FLOPs.
_HOOKED = Decline("saved-tensor hooks are active, as in a checkpoint")


class Router:
    """It falls back to the kernel that the slot of `route` has when it is created."""

    def __init__(
        self, route: Route, ledger: Ledger, on_obstacle: Callable[[str, Obstacle], None]
    ) -> None:
        self._route, self._ledger, self._on_obstacle = route, ledger, on_obstacle
        self._op = route.target.label
        self._previous = dispatcher.current_kernel(route.target).call_boxed
        self._accepted = ledger.accepted.setdefault(self._op, Tally())
        self._declined = ledger.declined.setdefault(self._op, Tally())

    def kernel(self, keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        """Keeps `__torch_function__` out of plans and kernels, and odd arguments away from them."""
        route = self._route
        if route.composite and not composites.is_plain(keyset, route.target.key):
            return self._previous(keyset, *args, **kwargs)  # uncounted, as it is for any other op
        if is_finalizing():  # a `__del__` at exit, when planning could import nothing
            return self._choose(keyset, args, kwargs, "Python is shutting down")
        with modes.no_torch_function():
            unfit = self._why_unfit(args, kwargs)
            if unfit is not arguments.WRAPPED_NUMBER:
                return self._choose(keyset, args, kwargs, unfit)
            if all(o.op.takes_numbers for o in route.overrides) and type(args[1]) in (int, float):
                unfit = self._why_unfit((args[0], None, *args[2:]), kwargs)
            choose = partial(self._choose, keyset, args, kwargs, unfit)
            return arguments.call_wrapping_numbers(choose)

    @cached_property
    def _why_unfit(self) -> Callable[[Args, Kwargs], str | None]:
        return arguments.make_check(self._route.target)  # late, since it reads the schema

    def _choose(self, keyset: Any, args: Args, kwargs: Kwargs, unfit: str | None) -> Any:
        route, checked, listeners = self._route, settings.check, self._ledger.listeners
        if checked and checking.in_progress():
            return self._previous(keyset, *args, **kwargs)

        candidates, reason = ((), unfit) if unfit else route.state
        # The gate is told an answer unless it may not last. `question` then records its grounds,
        # and `below` is the size under which the answer is sure to be a decline.
        gate = None if unfit or checked or listeners else route.gate
        question, below = gate.question(args, kwargs) if gate else None, _EVERY_SIZE
        for override, backend in candidates:
            plan: Any
            obstacle = None
            try:
                if obstacle := backend and backend.obstacle():
                    plan = Decline(obstacle.why, _EVERY_SIZE)
                elif question and override.planner:
                    plan = override.planner().trace(question)
                else:
                    plan = override.plan(*args, **kwargs)
                if route.composite and type(plan) is Body and modes.has_saved_tensor_hooks():
                    plan, question = _HOOKED, None  # the gate cannot see hooks, so it is not told
                # Last, so that a call which is declined anyway does not pay for the test.
                if type(plan) is not Decline and _any_lacks_memory(args, kwargs):
                    plan = _NO_MEMORY
            except Exception as error:
                reraise_interrupt(error)
                plan = self._decline_faulty(override, error)
            is_repeatable = override.planner or obstacle
            if gate and question and not is_repeatable:
                gate.remember_to_ask(question)
                question = None
            if type(plan) is Decline:
                reason, below = plan.reason, min(below, plan.below) if is_repeatable else 0
                if obstacle:
                    self._on_obstacle(str(override.backend), obstacle)
                continue

            try:
                if checked:
                    reference = partial(self._previous, keyset)
                    result = checking.run(self._op, override, plan, reference, args, kwargs)
                else:
                    result = override.run(plan, *args, **kwargs)
            except KernelUnavailable as error:
                if error.__context__:  # a plug-in may have wrapped the program's exception
                    reraise_interrupt(error)
                reason, below = str(error), 0
                question = question if isinstance(error, KernelMissing) else None
                if not isinstance(error, KernelPending):
                    warn_once(f"{reason} (PyTorch's kernel runs instead)")
                continue

            self._accepted.add(plan.kernel)
            self._announce(override.backend, plan.kernel, None, args, kwargs)
            if gate and question:
                self._record(gate, question, override, plan, self._accepted.counter(plan.kernel))
            return result

        breaks_promise = route.is_invariant and type(reason) is not Trivial
        if breaks_promise:
            reason += NOT_INVARIANT
        self._declined.add(reason)
        self._announce(None, None, reason, args, kwargs)
        if gate and below:
            gate.decline_below(below, self._declined.counter(reason))
        if gate and question and not _is_below(args, below):
            gate.remember_decline(question, self._declined.counter(reason))
        result = self._previous(keyset, *args, **kwargs)
        if breaks_promise:  # only now, so that an invalid call gets aten's error alone
            warn_once(f"a call of {self._op} ran on PyTorch's kernel: {reason}")
        return result

    def _announce(
        self, backend: str | None, kernel: str | None, why: str | None, args: Args, kwargs: Kwargs
    ) -> None:
        if listeners := tuple(self._ledger.listeners):
            record = CallRecord(self._op, backend, kernel, why, describe(args, kwargs))
            for listener in listeners:
                listener(Heard(record, self._route.target.qualified, args, kwargs))

    def _record(
        self, gate: Gate, question: Question, override: Override, plan: Any, counter: c_uint64
    ) -> None:
        """The call has its result already, which no fault in its record may cost it."""
        try:
            if override.planner and type(plan) is Program:
                index = question.tensors[0].get_device()
                if (kernels := override.planner().kernels_for_gate(plan, index)) is not None:
                    return gate.remember_program(question, plan, kernels, counter)
        except Exception as error:
            reraise_interrupt(error)
            message = f"the gate cannot replay {self._op}, which stays in Python: {error}"
            warn_once(message, key=(self._op, "gate"))
        gate.remember_to_ask(question)

    def _decline_faulty(self, override: Override, error: Exception) -> Decline:
        if isinstance(error, Warning):  # the user has asked for warnings to be errors
            raise error
        op, reason = self._op, f"{override.backend} raised {type(error).__name__}"
        # The text may quote sizes, so it is no part of what makes this warning a repeat.
        warn_once(f"{op} stays on PyTorch's kernel: {reason}: {error}", key=(op, reason))
        return Decline(reason)


def _any_lacks_memory(args: Args, kwargs: Kwargs) -> bool:
    return any(map(lacks_memory, tensors_among((*args, *kwargs.values()))))


def _is_below(args: Args, elements: int) -> bool:
    return bool(args) and isinstance(args[0], torch.Tensor) and args[0].numel() < elements
