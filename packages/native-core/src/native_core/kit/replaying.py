"""For tests: run a call from Python and from the gate, and prove which of them made it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from native_core.gate import link
from native_core.observe import explain, stats
from native_core.routing.startup import active_registry
from native_core.torch_private.aliases import tree_leaves


def has_gate() -> bool:
    return not isinstance(link.library(), str)


def accepted() -> int:
    """The calls that our kernels have taken, from Python or from the gate."""
    return sum(sum(kernels.values()) for kernels in stats()["accepted"].values())


def replays() -> int:
    """The calls that the gate has launched our kernels for."""
    return sum(tally.by_gate() for tally in list(active_registry().ledger.accepted.values()))


def in_python(call: Callable[[], Any], op: str = "", kernel: str | None = None) -> Any:
    """`call()`, in which our `kernel` must take each call of an op whose name starts with `op`."""
    results = []
    records = [r for r in explain(lambda: results.append(call())) if r.op.startswith(op)]
    if not records:
        raise AssertionError("no call reached an override")
    for record in records:
        if record.kernel is None or kernel not in (None, record.kernel):
            raise AssertionError(
                f"{record.op}({record.arguments}): {record.kernel or record.reason}"
            )
    return results[0]


def in_gate(call: Callable[[], Any]) -> Any:
    """The result of the second of two runs of `call`, which the gate must have replayed."""
    call()
    before, result = replays(), call()
    if replays() == before:
        raise AssertionError("the gate did not replay the call")
    return result


def in_both(call: Callable[[], Any], op: str = "", kernel: str | None = None) -> Any:
    """As `in_python`, for a call that can be repeated: the gate must give the same bits."""
    result = in_python(call, op, kernel)
    assert_same_bits(in_gate(call), result)
    return result


def assert_same_bits(actual: Any, expected: Any, strides: bool = True) -> None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if ours is None or theirs is None:
            if ours is not theirs:
                raise AssertionError("one result is absent, and the other is not")
            continue
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise AssertionError(f"{ours.dtype}{ours.shape} is not {theirs.dtype}{theirs.shape}")
        if strides and ours.stride() != theirs.stride():
            raise AssertionError(f"strides {ours.stride()} are not {theirs.stride()}")
        if not torch.equal(_bytes(ours), _bytes(theirs)):
            raise AssertionError("the bits differ")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.detach().unsqueeze(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )
