"""The kernel that sits in a dispatcher slot and sends each call to an override or onwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from native_core import arguments, checking, dispatcher
from native_core.environment import settings
from native_core.gate import link
from native_core.ledger import CallRecord, Ledger, Tally, describe_arguments
from native_core.override import Decline, KernelUnavailable, Override, Target
from native_core.route import ObstacleHandler, Route
from native_core.warn import warn_once

_EVERY_SIZE = 2**63 - 1


def make_router(route: Route, ledger: Ledger, on_obstacle: ObstacleHandler) -> Callable[..., Any]:
    """A kernel for the slot of `route`, which falls back to the one that is there now."""
    return _guarded(route.target, _chooser(route, ledger, on_obstacle))


# Every call of the op pays for the two closures below, so they look nothing up twice.


def _guarded(target: Target, choose: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `__torch_function__` out of plans and kernels, and odd arguments away from them."""
    screen: arguments.Screen
    is_ordinary: Callable[[tuple[Any, ...]], bool]

    def first_call(args: tuple[Any, ...]) -> bool:
        nonlocal is_ordinary, screen  # reading schemas would slow `import torch` down
        if target.key == "CUDA":
            link.build_for_later_processes()
        screen = arguments.make_screen(target)
        is_ordinary = arguments.make_shortcut(target)
        return False

    is_ordinary = first_call

    def route(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if is_ordinary(args):
            return choose(keyset, args, kwargs, None)
        with torch._C.DisableTorchFunction():
            unfit = screen(args, kwargs)
            if unfit is arguments.WRAPPED_NUMBER:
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
        # Whether the gate may repeat this answer, and if it is a decline, for which other sizes.
        gate = None if unfit or checked or listeners else route.gate
        below = _EVERY_SIZE
        for override, find_obstacle in candidates:
            plan: Any
            try:
                obstacle = find_obstacle and find_obstacle()
                if obstacle:
                    plan = Decline(obstacle.why, _EVERY_SIZE)
                else:
                    plan = override.plan(*args, **kwargs)
            except Exception as error:
                obstacle, plan = None, _decline_faulty(op, override, error)
            if not (override.replay or obstacle):
                gate = None
            if type(plan) is Decline:
                reason, below = plan.reason, min(below, plan.below)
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
                reason, below = str(error), 0
                warn_once(f"{reason} (PyTorch's kernel runs instead)")
                continue

            try:
                accepted[plan.kernel] += 1
            except KeyError:
                accepted.add_new(plan.kernel)
            if listeners:
                call = describe_arguments(args, kwargs)
                ledger.announce(CallRecord(op, override.backend, plan.kernel, None, call))
            if gate and override.replay and (replay := override.replay(plan)):
                gate.remember_launch(accepted.counter(plan.kernel), replay)
            return result

        try:
            declined[reason] += 1
        except KeyError:
            declined.add_new(reason)
        if listeners:
            ledger.announce(CallRecord(op, None, None, reason, describe_arguments(args, kwargs)))
        if gate:
            gate.remember_decline(declined.counter(reason), below)
        return previous(keyset, *args, **kwargs)

    return choose


def _decline_faulty(op: str, override: Override, error: Exception) -> Decline:
    if isinstance(error, Warning):  # the user has asked for warnings to be errors
        raise error
    reason = f"{override.backend} raised {type(error).__name__}"
    # The text may quote sizes, so it is no part of what makes this warning a repeat.
    warn_once(f"{op} stays on PyTorch's kernel: {reason}: {error}", key=(op, reason))
    return Decline(reason)
