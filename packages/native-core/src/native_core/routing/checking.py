"""NATIVE_OPS_CHECK=1: verify every accepted call."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.routing.ledger import describe
from native_core.routing.override import Override
from native_core.torch_private.aliases import tree_map_only

_checking_threads: set[int] = set()


def in_progress() -> bool:
    """Whether this thread is inside a check, whose own calls must run on PyTorch's kernels."""
    return threading.get_ident() in _checking_threads


def run(
    op: str,
    override: Override,
    plan: Any,
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the override, and raise AssertionError if its result is wrong."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        warn_once("NATIVE_OPS_CHECK cannot check calls that are captured in a CUDA graph")
        return override.run(plan, *args, **kwargs)

    # The call may write to its arguments, and so may the reference.
    saved_args, saved_kwargs = _unrouted(tree_map_only, torch.Tensor, torch.clone, (args, kwargs))
    result = override.run(plan, *args, **kwargs)
    try:
        outcome = args if result is None and override.op.long_lists else result
        _unrouted(override.check or _is_close, outcome, reference, *saved_args, **saved_kwargs)
    except AssertionError as error:
        reraise_interrupt(error)
        raise AssertionError(
            f"NATIVE_OPS_CHECK: {override.backend} kernel {plan.kernel} gave a wrong result for "
            f"{op}({describe(saved_args, saved_kwargs)}): {error}"
        ) from error
    return result


def _unrouted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()
    try:
        _checking_threads.add(thread)
        return function(*args, **kwargs)
    finally:
        _checking_threads.discard(thread)


def _is_close(result: Any, reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    torch.testing.assert_close(result, reference(*args, **kwargs), equal_nan=True)
