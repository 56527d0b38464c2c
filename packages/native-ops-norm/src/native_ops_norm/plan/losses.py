"""Cross-entropy with classes as targets, and two ops of our own that its gradient is made with.

An *item* is a token, a sample or a pixel: whatever has one target. Log-probabilities have the
classes in dim 1, and so lie as [sample][class][pixel].
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from native_core.kit.axes import is_run, loops
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, greatest
from native_core.kit.plan import ALIGNMENT, Body, Context, Decline, Launch, Plan, Reference, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_norm.plan import cross_entropy
from native_ops_norm.plan.operands import dense
from native_ops_norm.spec import (
    LOSS_CLASSES,
    LOSS_ITEMS,
    LOSS_VECTORS,
    MAX_LENGTH,
    NO_REDUCTION,
    REDUCTIONS,
    LogitGradientSpec,
    LossesSpec,
    LossSettings,
)
from native_ops_norm.tiling import COLUMN_WIDTH, WARP
from native_ops_norm.worth import no_gain_on_cross_entropy

INVALID = Decline("the targets are not classes, or the arguments are empty or invalid")


def fused(
    at: Context,
    logits: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Body | Decline:
    """`cross_entropy_loss`."""
    if not at.needs_gradient:
        return Decline("it gains only where a gradient is needed")
    # Autocast casts the weights, and otherwise they must have the dtype of the logits.
    dtypes = ("float32", "bfloat16", "float16") if at.autocast else (logits.dtype,)
    if reason := fault(logits, target, weight, reduction, dtypes, smoothing):
        return reason
    if not at.force and (reason := no_gain_on_cross_entropy(logits, smoothing > 0)):
        return reason
    return Body("fused", partial(cross_entropy.fused, at.autocast))


def pixel_losses(
    at: Context, log_p: View, target: View, weight: View | None, reduction: int, ignore_index: int
) -> Plan | Decline:
    """`nll_loss2d_forward`, which aten adds up with atomics."""
    if len(log_p.shape) != 4:
        return INVALID
    if reduction == NO_REDUCTION:
        return Decline("aten is as quick with nothing to add up")
    return losses(at, log_p, target, weight, None, reduction, ignore_index, 0.0, log_p.dtype)


def losses(
    at: Context,
    log_p: View,
    target: View,
    weight: View | None,
    sums: View | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    dtype: str,
) -> Plan | Decline:
    if reason := fault(log_p, target, weight, reduction, (dtype,), smoothing):
        return reason
    if dtype not in (log_p.dtype, "float32"):
        return INVALID
    if sums and (sums.shape, sums.dtype) != (target.shape, "float32"):
        return INVALID
    steps, pixel_dims = Steps(at.device), log_p.shape[2:]
    source = steps.source(log_p, len(loops(pixel_dims, log_p.strides[2:])) <= 1)
    inputs = [dense(steps, view) for view in (target, weight, sums)]
    loss = steps.output(() if reduction != NO_REDUCTION else target.shape, dtype)
    settings = LossSettings(target.numel, log_p.shape[1], reduction, ignore_index)
    results = loss, steps.output((), dtype)
    add_losses(steps, source, log_p, inputs, settings, results, dtype, smoothing)
    steps.names.append("losses")
    return steps.plan()


def add_losses(
    steps: Steps,
    log_p: Source,
    like: View,
    inputs: Sequence[Source | None],
    settings: LossSettings,
    results: Sequence[Reference],
    dtype: str,
    smoothing: float = 0.0,
) -> None:
    """`log_p` has the shape and dtype of `like`. The `inputs` are the targets, the weights and the
    sums, and the `results` the loss and what its mean divides by."""
    pixel_dims = like.shape[2:]
    step = next((axis.stride for axis in loops(pixel_dims, log_p.strides[2:])), 0)
    sample, of_class, pixel = (n * like.itemsize for n in (*log_p.strides[:2], step))
    partials = steps.scratch([ceil_div(settings.items, LOSS_ITEMS), 2], "float64")
    tensors = [each and each.reference for each in (log_p, *inputs)]
    sizes = table(settings, Level.of(prod(pixel_dims), sample, pixel))
    arguments = [*tensors, *results, partials, of_class, smoothing * 1.0, sizes]
    steps.launches.append(Launch(LossesSpec(like.dtype, dtype), arguments))


def logit_gradient(
    at: Context,
    grad: View,
    log_p: View,
    target: View,
    weight: View | None,
    weight_sum: View | None,
    total_weight: View,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Plan | Decline:
    if reason := fault(log_p, target, weight, reduction, (grad.dtype,), smoothing):
        return reason
    if grad.shape != (target.shape if reduction == NO_REDUCTION else ()):
        return INVALID
    if total_weight.dtype != grad.dtype or grad.dtype not in (log_p.dtype, "float32"):
        return INVALID
    if total_weight.shape or (weight_sum and (weight_sum.shape or weight_sum.dtype != "float32")):
        return INVALID
    steps, classes, pixels = Steps(at.device), log_p.shape[1], prod(log_p.shape[2:])
    is_ready = is_run(log_p.shape, log_p.strides) and log_p.align == ALIGNMENT
    sources = steps.source(log_p, is_ready), *(dense(steps, v) for v in (target, weight, grad))

    if pixels == 1:  # a team is a warp, which takes a part of a row
        width, groups = 0, target.numel
        parts = greatest(ceil_div(classes * log_p.itemsize // VECTOR_BYTES, LOSS_VECTORS * WARP), 1)
    else:  # a team is a thread, which takes some classes of a few pixels
        width = COLUMN_WIDTH if pixels % COLUMN_WIDTH == 0 else 1
        groups, parts = target.numel // width, ceil_div(classes, LOSS_CLASSES)
    if groups * parts > MAX_LENGTH or pixels * ITEMSIZE[log_p.dtype] > MAX_LENGTH:
        return Decline("there are too many elements")
    settings = LossSettings(target.numel, classes, reduction, ignore_index)
    sizes = table(settings, Level.of(pixels), Level.of(parts if pixels == 1 else groups))
    tensors = [*(each and each.reference for each in sources), weight_sum, total_weight]
    arguments = [*tensors, steps.output(log_p.shape, log_p.dtype), groups * parts, smoothing * 1.0]
    steps.launches.append(
        Launch(LogitGradientSpec(log_p.dtype, grad.dtype, width), [*arguments, sizes])
    )
    steps.names.append("logits")
    return steps.plan()


def fault(
    logits: View,
    target: View,
    weight: View | None,
    reduction: int,
    weight_dtypes: tuple[str, ...],
    smoothing: float,
) -> Decline | None:
    shape = logits.shape
    if len(shape) < 2 or logits.numel == 0 or reduction not in REDUCTIONS:
        return INVALID
    if target.dtype != "int64" or target.shape != (shape[0], *shape[2:]):
        return INVALID
    if weight and (weight.shape != shape[1:2] or weight.dtype not in weight_dtypes):
        return INVALID
    if not 0 <= smoothing <= 1:
        return INVALID
    return (
        Decline("there are too many items or classes")
        if greatest(target.numel, shape[1]) > MAX_LENGTH
        else None
    )
