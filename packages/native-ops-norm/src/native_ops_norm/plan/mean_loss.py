"""The launches that make a mean cross-entropy and its gradient together, in one read and one write.

The gradient is the softmax of the logits, times each item's share of the mean, less that share at
the item's target. The backward pass then only has to multiply it by the loss's own gradient.
"""

from __future__ import annotations

from native_core.kit.axes import is_run
from native_core.kit.integers import ceil_div, least
from native_core.kit.plan import Context, Decline, Launch, Plan, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_norm.plan import rows
from native_ops_norm.plan.losses import INVALID, add_losses, fault
from native_ops_norm.plan.operands import Norm, dense, width_for
from native_ops_norm.spec import (
    EARLY_GRADIENT_DTYPES,
    MAX_LENGTH,
    MEAN,
    RESCALE_TILE,
    LossSettings,
    PerItem,
    Recipe,
    RescaleSpec,
    SharesSpec,
)

_RESCALE_BLOCKS_PER_SM = 32  # about four waves


def loss_and_gradient(
    at: Context, logits: View, target: View, ignore_index: int, dtype: str
) -> Plan | Decline:
    if reason := fault(logits, target, None, MEAN, (), 0.0):
        return reason
    if len(logits.shape) != 2 or dtype not in (logits.dtype, "float32"):
        return INVALID
    if logits.dtype not in EARLY_GRADIENT_DTYPES:
        return Decline("a float16 gradient would underflow before it is scaled")
    steps, (items, classes), source = Steps(at.device), logits.shape, logits.dtype
    loss, gradient = steps.output((), dtype), steps.output(logits.shape, source)
    count, unused = steps.output((), "float32"), steps.scratch([1])
    small = PerItem(*(steps.scratch([items], own) for own in (*["float32"] * 3, source)))
    targets, settings = dense(steps, target), LossSettings(items, classes, MEAN, ignore_index)
    assert targets

    def add_shares(is_before: bool) -> None:
        sizes = table(settings, Level.of(1, *(n * logits.itemsize for n in logits.strides)))
        arguments = [logits, targets.reference, count, gradient, *small, sizes]
        steps.launches.append(Launch(SharesSpec(source, is_before), arguments))

    # Only the count is wanted of this loss, which takes an item's first logit for any class.
    firsts, inputs = Source(logits, (logits.strides[0], 0)), (targets, None, None)
    add_losses(steps, firsts, logits, inputs, settings, (unused, count), "float32")
    add_shares(is_before=True)
    recipe = Recipe("scaled_softmax", False, source, source)
    norm = Norm(Source(small.shares, (1,)), mean=small.peaks, rstd=small.logarithms)
    rows.add_rows_of(steps, recipe, [logits], 1, width_for(recipe, classes), gradient, norm)
    add_shares(is_before=False)
    add_losses(steps, Source(small.log_p, (1, 0)), logits, inputs, settings, (loss, unused), dtype)
    return steps.plan()


def scale_counted_rows(
    at: Context, gradient: View, factor: View, target: View, ignore_index: int
) -> Plan | Decline:
    if reason := fault(gradient, target, None, MEAN, (), 0.0):
        return reason
    if len(gradient.shape) != 2 or factor.shape or factor.dtype not in (gradient.dtype, "float32"):
        return INVALID
    if gradient.dtype not in EARLY_GRADIENT_DTYPES or not is_run(gradient.shape, gradient.strides):
        return Decline("`loss_and_gradient` does not make such a gradient")
    steps, (items, classes) = Steps(at.device), gradient.shape
    vectors = ceil_div(gradient.numel * gradient.itemsize, VECTOR_BYTES)
    if vectors > MAX_LENGTH:
        return Decline("there are too many elements")
    blocks = least(ceil_div(vectors, RESCALE_TILE), _RESCALE_BLOCKS_PER_SM * at.device.sms)
    targets = dense(steps, target)
    assert targets
    sizes = table(LossSettings(items, classes, MEAN, ignore_index))
    arguments = [gradient, factor, targets.reference, blocks, sizes]
    steps.launches.append(Launch(RescaleSpec(gradient.dtype, factor.dtype), arguments))
    steps.names.append("rescale")
    return steps.plan()._replace(outputs=[gradient])
