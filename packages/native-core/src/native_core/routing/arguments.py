"""Arguments that do not survive the trip from the dispatcher into Python as plain tensors."""

from collections.abc import Callable
from typing import Any

import torch

from native_core.base.target import Target
from native_core.torch_private import dispatcher
from native_core.torch_private.schema import schema_of
from native_core.torch_private.tensors import is_zero_without_storage

WRAPPED_NUMBER = "a Python number stands for a tensor"
NUMBER_SCOPE = "prims::_native_ops_number_scope"

# Properties that a kernel reading raw memory would miss. Each has a dispatch key that deals with
# it before the backend's kernel, unless the op opts out with a kernel of its own at that key.
_MARKS: tuple[tuple[Any, ...], ...] = (
    ("Negative", torch.Tensor.is_neg, "a tensor is lazily negated"),
    ("Conjugate", torch.Tensor.is_conj, "a tensor is lazily conjugated"),
    ("ZeroTensor", is_zero_without_storage, "a tensor is a zero without storage"),
    ("Named", getattr(torch.Tensor, "has_names", None), "a tensor has named dimensions"),
)


def make_check(target: Target) -> Callable[[tuple[Any, ...], dict[str, Any]], str | None]:
    """A function that says why no override may see a call, testing only what can arrive.

    Sparse, nested and other non-strided tensors have dispatch keys of their own, and so never
    arrive at CPU or CUDA.
    """
    marks = [mark for key, *mark in _MARKS if mark[0] and dispatcher.has_own_kernel(target, key)]
    parameters = schema_of(target.qualified).parameters
    tensors = [(index, p.name) for index, p in enumerate(parameters) if p.is_tensor]

    def why_unfit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        found = None
        for index, name in tensors:
            value = args[index] if index < len(args) else kwargs.get(name)
            for item in value if type(value) is list else (value,):
                if isinstance(item, torch.Tensor):
                    for is_marked, reason in marks:
                        if is_marked(item):
                            found = reason
                elif item is not None:
                    return WRAPPED_NUMBER
        return found

    return why_unfit


def call_wrapping_numbers(call: Callable[[], Any]) -> Any:
    """Run `call` while torch turns Python numbers back into wrapped-number tensors.

    The 1.5 of `x + 1.5` reaches a Python kernel as a float, which `call_boxed` rejects, and no
    tensor that Python can make promotes types the way it does. Torch does accept numbers for the
    duration of a call to any `prims` operator, so `call` runs inside one.
    """
    outcome: list[Any] = []
    ticket = id(outcome)
    _jobs[ticket] = lambda: outcome.append(call())
    try:
        torch.ops.prims._native_ops_number_scope.default(ticket)
    finally:
        del _jobs[ticket]
    return outcome[0]


_jobs: dict[int, Callable[[], None]] = {}
_prims = torch.library.Library("prims", "FRAGMENT")
# Without its namespace, or torch 2.13 looks for "prims::prims::..." at exit and prints a traceback.
_prims.define(f"{NUMBER_SCOPE.removeprefix('prims::')}(int ticket) -> ()")
_prims.impl(NUMBER_SCOPE, lambda ticket: _jobs[ticket](), "CompositeExplicitAutograd")
