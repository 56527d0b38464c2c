"""The kernel that sits in a dispatcher slot and sends each call to an override or onwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from native_core import checking, dispatcher
from native_core.arguments import WRAPPED_NUMBER, call_wrapping_numbers, make_screen
from native_core.backend import Obstacle
from native_core.environment import settings
from native_core.ledger import CallRecord, Ledger, Tally, describe_arguments
from native_core.override import Decline, KernelUnavailable, Override, Target
from native_core.warn import warn_once

#: An enabled override, with its backend's `obstacle` method if it has one.
Candidate = tuple[Override, Callable[[], Obstacle | None] | None]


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
        self.library: torch.library.Library | None = None

    def install(self, ledger: Ledger, blocked: Callable[[str, Obstacle], None]) -> None:
        self.kernel = self._make_kernel(ledger, blocked)
        dispatcher.hide_from_dynamo(self.kernel)
        self.library = dispatcher.install(self.target, self.kernel)

    def _make_kernel(
        self, ledger: Ledger, blocked: Callable[[str, Obstacle], None]
    ) -> Callable[..., Any]:
        # Every call of the op pays for `route`, so all that it needs is looked up here, once.
        label = self.target.label
        previous = torch.library.get_kernel(self.target.qualified, self.target.key).call_boxed
        screen = make_screen(self.target)
        accepted = ledger.accepted.setdefault(label, Tally())
        declined = ledger.declined.setdefault(label, Tally())
        listeners = ledger.listeners
        no_torch_function = torch._C.DisableTorchFunction

        def route(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            with no_torch_function():
                candidates, reason = self.state
                if unfit := screen(args, kwargs):
                    candidates, reason = (), unfit
                    if unfit is WRAPPED_NUMBER:
                        onwards = partial(previous, keyset, *args, **kwargs)
                if settings.check and checking.in_progress():
                    if unfit is WRAPPED_NUMBER:
                        return call_wrapping_numbers(onwards)
                    return previous(keyset, *args, **kwargs)

                for override, find_obstacle in candidates:
                    try:
                        if find_obstacle and (obstacle := find_obstacle()):
                            plan = Decline(obstacle.why)
                            blocked(str(override.backend), obstacle)
                        else:
                            plan = override.plan(*args, **kwargs)
                    except Warning:  # the user has asked for warnings to be errors
                        raise
                    except Exception as error:
                        plan = Decline(f"{override.backend} raised {type(error).__name__}")
                        warn_once(f"{label} stays on PyTorch's kernel: {plan.reason}: {error}")
                    if type(plan) is Decline:
                        reason = plan.reason
                        continue

                    try:
                        if settings.check:
                            reference = partial(previous, keyset)
                            result = checking.run(label, override, plan, reference, args, kwargs)
                        else:
                            result = override.run(plan, *args, **kwargs)
                    except KernelUnavailable as error:
                        reason = str(error)
                        warn_once(f"{reason} (PyTorch's kernel runs instead)")
                        continue

                    kernel: str = plan.kernel  # type: ignore[attr-defined]
                    try:
                        accepted[kernel] += 1
                    except KeyError:
                        accepted.add_new(kernel)
                    if listeners:
                        call = describe_arguments(args, kwargs)
                        ledger.announce(CallRecord(label, override.backend, kernel, None, call))
                    return result

                try:
                    declined[reason] += 1
                except KeyError:
                    declined.add_new(reason)
                if listeners:
                    call = describe_arguments(args, kwargs)
                    ledger.announce(CallRecord(label, None, None, reason, call))
                if unfit is WRAPPED_NUMBER:
                    return call_wrapping_numbers(onwards)
                return previous(keyset, *args, **kwargs)

        return route
