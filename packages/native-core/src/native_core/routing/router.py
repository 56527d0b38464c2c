"""The kernel that sits in a dispatcher slot and sends each call to an override or onwards."""

from collections.abc import Callable
from ctypes import c_uint64
from functools import partial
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
from native_core.base.target import Target
from native_core.base.warn import warn_once
from native_core.gate.slot import Gate
from native_core.plan.question import Question
from native_core.routing import arguments, checking
from native_core.routing.ledger import (
    NOT_INVARIANT,
    CallRecord,
    Heard,
    Ledger,
    Tally,
    describe_arguments,
)
from native_core.routing.override import Override
from native_core.routing.route import ObstacleHandler, Route
from native_core.torch_private import composites, dispatcher, modes
from native_core.torch_private.schema import tensors_among
from native_core.torch_private.tensors import lacks_memory

_EVERY_SIZE = 2**63 - 1
_NO_MEMORY = Decline("a tensor's storage is freed, or too small for it")


def make_router(route: Route, ledger: Ledger, on_obstacle: ObstacleHandler) -> Callable[..., Any]:
    """A kernel for the slot of `route`, which falls back to the one that is there now."""
    router = _guarded(route, _chooser(route, ledger, on_obstacle))
    return _for_plain_calls(route.target, router) if route.composite else router


def _for_plain_calls(target: Target, router: Callable[..., Any]) -> Callable[..., Any]:
    """The other calls of a composite go on uncounted: those of any other op would not arrive."""
    composite = dispatcher.current_kernel(target).call_boxed
    is_plain = composites.make_plain_test(target.key)

    def route(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        return (router if is_plain(keyset) else composite)(keyset, *args, **kwargs)

    return route


# Every call of the op pays for the two closures below, so they look nothing up twice.


def _guarded(slot: Route, choose: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `__torch_function__` out of plans and kernels, and odd arguments away from them."""
    target = slot.target
    screen: arguments.Screen
    is_ordinary: Callable[[tuple[Any, ...]], bool]

    def first_call(args: tuple[Any, ...]) -> bool:
        nonlocal is_ordinary, screen  # reading schemas would slow `import torch` down
        screen = arguments.make_screen(target)
        is_ordinary = arguments.make_shortcut(target)
        return False

    is_ordinary = first_call

    def route(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if is_finalizing():  # a `__del__` at exit, when planning could import nothing
            return choose(keyset, args, kwargs, "Python is shutting down")
        if is_ordinary(args):
            return choose(keyset, args, kwargs, None)
        with modes.no_torch_function():
            unfit = screen(args, kwargs)
            if unfit is arguments.WRAPPED_NUMBER:
                if slot.screening.numbers and type(args[1]) in (int, float):
                    unfit = screen((args[0], None, *args[2:]), kwargs)
                return arguments.call_wrapping_numbers(partial(choose, keyset, args, kwargs, unfit))
            return choose(keyset, args, kwargs, unfit)

    return route


def _chooser(route: Route, ledger: Ledger, on_obstacle: ObstacleHandler) -> Callable[..., Any]:
    op = route.target.label
    previous = dispatcher.current_kernel(route.target).call_boxed
    accepted = ledger.accepted.setdefault(op, Tally())
    declined = ledger.declined.setdefault(op, Tally())
    listeners = ledger.listeners

    def choose(
        keyset: torch.DispatchKeySet, args: tuple[Any, ...], kwargs: dict[str, Any], unfit: str
    ) -> Any:
        checked = settings.check
        if checked and checking.in_progress():
            return previous(keyset, *args, **kwargs)

        candidates, reason = ((), unfit) if unfit else route.state
        # The gate is told an answer unless it may not last. `question` then records its grounds,
        # and `below` is the size under which the answer is sure to be a decline.
        gate = None if unfit or checked or listeners else route.gate
        question, below = gate and gate.question(args, kwargs), _EVERY_SIZE
        for override, find_obstacle in candidates:
            plan: Any
            obstacle = planner = None
            try:
                if obstacle := find_obstacle and find_obstacle():
                    plan = Decline(obstacle.why, _EVERY_SIZE)
                elif question and override.planner:
                    planner = override.planner()
                    plan = planner.trace(question)
                else:
                    plan = override.plan(*args, **kwargs)
                # Last, so that a call which is declined anyway does not pay for the test.
                if type(plan) is not Decline and _any_lacks_memory(args, kwargs):
                    plan = _NO_MEMORY
            except Exception as error:
                reraise_interrupt(error)
                plan = _decline_faulty(op, override, error)
            if gate and question and not (planner or obstacle):
                gate.remember_to_ask(question)
                question = None
            if type(plan) is Decline:
                promised = override.planner or obstacle
                reason, below = plan.reason, min(below, plan.below) if promised else 0
                if obstacle:
                    on_obstacle(str(override.backend), obstacle)
                continue

            try:
                if checked:
                    reference = partial(previous, keyset)
                    result = checking.run(op, override, plan, reference, args, kwargs)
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

            try:
                accepted[plan.kernel] += 1
            except KeyError:
                accepted.add_new(plan.kernel)
            if listeners:
                call = describe_arguments(args, kwargs)
                ran = CallRecord(op, override.backend, plan.kernel, None, call)
                ledger.announce(Heard(ran, route.target.qualified, args, kwargs))
            if gate and question and planner:
                record = partial(planner.record, plan)
                _tell_gate(op, gate, question, record, accepted.counter(plan.kernel))
            return result

        breaks_promise = route.is_invariant and type(reason) is not Trivial
        if breaks_promise:
            reason += NOT_INVARIANT
        try:
            declined[reason] += 1
        except KeyError:
            declined.add_new(reason)
        if listeners:
            left = CallRecord(op, None, None, reason, describe_arguments(args, kwargs))
            ledger.announce(Heard(left, route.target.qualified, args, kwargs))
        if gate and below:
            gate.decline_below(below, declined.counter(reason))
        if gate and question and not _is_below(args, below):
            gate.remember_decline(question, declined.counter(reason))
        result = previous(keyset, *args, **kwargs)
        if breaks_promise:  # only now, so that an invalid call gets aten's error alone
            warn_once(f"a call of {op} ran on PyTorch's kernel: {reason}")
        return result

    return choose


def _any_lacks_memory(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(lacks_memory, tensors_among((*args, *kwargs.values()))))


def _is_below(args: tuple[Any, ...], elements: int) -> bool:
    return bool(args) and isinstance(args[0], torch.Tensor) and args[0].numel() < elements


def _tell_gate(
    op: str, gate: Gate, question: Question, record: Callable[[], Any], counter: c_uint64
) -> None:
    """The call has its result already, which no fault in its record may cost it."""
    try:
        if recorded := record():
            program, kernels = recorded
            return gate.remember_program(question, program, kernels, counter)
    except Exception as error:
        reraise_interrupt(error)
        warn_once(f"the gate cannot replay {op}, which stays in Python: {error}", key=(op, "gate"))
    gate.remember_to_ask(question)


def _decline_faulty(op: str, override: Override, error: Exception) -> Decline:
    if isinstance(error, Warning):  # the user has asked for warnings to be errors
        raise error
    reason = f"{override.backend} raised {type(error).__name__}"
    # The text may quote sizes, so it is no part of what makes this warning a repeat.
    warn_once(f"{op} stays on PyTorch's kernel: {reason}: {error}", key=(op, reason))
    return Decline(reason)
