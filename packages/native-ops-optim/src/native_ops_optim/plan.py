"""From a call to its launches. What aten would refuse is declined, and so gets aten's error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from native_core.kit.integers import round_up
from native_core.kit.lists import Addresses, TensorList
from native_core.kit.plan import Context, Decline, Launch, Plan, Scratch, View
from native_core.kit.steps import Steps
from native_ops_optim.spec import (
    RESULT_BYTES,
    UPLOAD_WORDS,
    AdamOptions,
    AdamSpec,
    NormsSpec,
    ScaleSpec,
    UploadSpec,
    first_block,
)
from native_ops_optim.worth import no_gain_from_adam, no_gain_from_scaling

_MOST_TENSORS, _MOST_ELEMENTS = 1 << 24, 1 << 43  # so that blocks can be counted in 31 bits

_UNEVEN = Decline("the tensors have gaps, or differ in dtype, device or layout")


def adam(
    at: Context,
    weights: TensorList,
    grads: TensorList,
    means: TensorList,
    squares: TensorList,
    largest_squares: TensorList,
    counts: TensorList,
    *,
    lr: float | View,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: View | None,
    found_inf: View | None,
) -> Plan | Decline:
    """`counts` has each tensor's number of steps so far."""
    updated = [weights, grads, means, squares, *[largest_squares] * amsgrad]
    if reason := _unsuited(updated):
        return reason
    has_counts = counts and counts.is_uniform and counts.length == weights.length and counts.fewest
    if not has_counts or (largest_squares and not amsgrad):
        return _UNEVEN
    rate, rate_tensor = (0.0, lr) if isinstance(lr, View) else (lr * 1.0, None)
    numbers = filter(None, (counts.first, rate_tensor, grad_scale, found_inf))
    if any(view.dtype != "float32" or view.numel == 0 for view in numbers):
        return Decline("a step count, learning rate or scale is not a float32 number")
    if not at.force and (reason := no_gain_from_adam(weights)):
        return reason

    steps, spec = Steps(at.device), AdamSpec(weights.first.dtype, amsgrad)
    grid = _upload(steps, weights, len(updated) + 1, spec.chunk_bits)
    tensors = rate_tensor, grad_scale, found_inf
    settings = rate, *(number * 1.0 for number in (beta1, beta2, weight_decay, eps))
    options = AdamOptions(int(at.op == "_fused_adamw_"), int(maximize))
    steps.launches.append(Launch(spec, [*grid, *tensors, *settings, list(options)]))
    return steps.plan()


def norms(at: Context, tensors: TensorList, order: Any, dtype: str | None) -> Plan | Decline:
    if reason := _unsuited([tensors]):
        return reason
    first = tensors.first
    if isinstance(order, bool | complex) or order != 2 or dtype not in (None, first.dtype):
        return Decline("only the 2-norm in the tensors' own dtype is supported")
    steps, spec = Steps(at.device), NormsSpec(first.dtype, at.device.can_overlap)
    table, length, blocks = _upload(steps, tensors, 1, spec.chunk_bits)
    results = steps.output([length, RESULT_BYTES // first.itemsize], first.dtype)
    steps.launches.append(Launch(spec, [table, length, blocks, steps.scratch([blocks]), results]))
    return steps.plan()


def scale(at: Context, tensors: TensorList, factor: View) -> Plan | Decline:
    if reason := _unsuited([tensors]):
        return reason
    if factor.shape or factor.dtype != tensors.first.dtype:
        return Decline("the factor has dims, or another dtype")
    if not at.force and (reason := no_gain_from_scaling(tensors)):
        return reason
    steps, spec = Steps(at.device), ScaleSpec(factor.dtype)
    grid = _upload(steps, tensors, 1, spec.chunk_bits)
    steps.launches.append(Launch(spec, [*grid, factor]))
    return steps.plan()


def _unsuited(lists: Sequence[TensorList]) -> Decline | None:
    if not all(lists):
        return Decline("a list is empty")
    first = lists[0]
    for own in lists:
        if not (own.is_uniform and own.is_like_first_list and own.first.dtype == first.first.dtype):
            return _UNEVEN
    if first.length > _MOST_TENSORS or first.elements > _MOST_ELEMENTS:
        return Decline("there are too many tensors or elements")
    return None


def _upload(
    steps: Steps, first: TensorList, lists: int, chunk_bits: int
) -> tuple[Scratch, int, int]:
    """Add the table's launch. Returns the table, the tensors in a list, and their blocks."""
    words = 1 + first.length * (1 + lists)
    table = steps.scratch([round_up(words, UPLOAD_WORDS)], "int64")
    arguments: list[Any] = [table, Addresses(), words]
    steps.launches.append(Launch(UploadSpec(steps.device.can_overlap), arguments))
    steps.names.append("chunks")
    return table, first.length, first_block(first.elements, first.length, chunk_bits)
