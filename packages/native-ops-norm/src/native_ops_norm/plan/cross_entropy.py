"""Cross-entropy with a gradient of its own, which is made in one read and one write.

As stock PyTorch does, it never saves the logits, which a program is free to overwrite. It saves the
log-probabilities, or for a plain mean the gradient itself. Either is a second result of the
function, so that a gradient of the gradient can flow through it.

Our ops are composites, made of the aten ops at the end of this file. Those run whenever the
kernels cannot: in a double backward pass, under a tracer, or after a failed launch.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from native_core.base.dtypes import type_name
from native_core.torch_private.modes import may_overwrite_saved
from native_ops_norm.spec import EARLY_GRADIENT_DTYPES, MEAN, NO_REDUCTION

_BACKWARD = "_log_softmax_backward_data"  # which is in our table, and so is known to exist


def fused(
    may_autocast: bool,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    """Autocast leaves `log_softmax` in the dtype of the logits, and makes the loss float32."""
    is_cast = may_autocast and torch.is_autocast_enabled(logits.device.type)
    dtype = torch.float32 if is_cast else logits.dtype
    if weight is not None:
        if weight.requires_grad or not (is_cast or weight.dtype == dtype):
            torch.nn.functional.nll_loss(logits, target, weight)  # for aten's error
        weight = weight.to(dtype)
    loss: Tensor
    is_plain_mean = reduction == MEAN and weight is None and not smoothing and logits.dim() == 2
    with _without_autocast(logits):
        if is_plain_mean and type_name(logits.dtype) in EARLY_GRADIENT_DTYPES:
            loss, _ = MeanCrossEntropy.apply(logits, target, ignore_index, dtype)
        else:
            options = reduction, ignore_index, smoothing
            loss, _ = CrossEntropy.apply(logits, target, weight, options, dtype)
    return loss


def _without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: tuple[int, int, float],
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        log_p, sums = logits.log_softmax(1), None
        if options[-1]:
            terms = log_p if weight is None else log_p * _along_classes(weight, log_p)
            sums = terms.sum(1, dtype=torch.float32)
        find_losses = torch.ops.native_ops.class_losses.default
        loss, total_weight = find_losses(log_p, target, weight, sums, *options, dtype)
        ctx.save_for_backward(log_p, target, weight, total_weight)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return loss, log_p

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, log_p_grad: Tensor | None) -> Any:
        log_p, target, weight, total_weight = ctx.saved_tensors
        result = None
        if grad is not None:
            has_sum = weight is not None and ctx.options[-1]
            weight_sum = weight.sum(dtype=torch.float32) if has_sum else None
            with _without_autocast(log_p):
                result = torch.ops.native_ops.logit_gradient.default(
                    grad, log_p, target, weight, weight_sum, total_weight, *ctx.options
                )
        if log_p_grad is not None:
            more = _through_log_softmax(log_p_grad, log_p)
            result = more if result is None else result + more
        return result, None, None, None, None


class MeanCrossEntropy(torch.autograd.Function):
    """The forward pass writes the gradient where it would write the log-probabilities. So after
    `loss.backward()`, which passes 1, the backward pass has nothing to do."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        find_both = torch.ops.native_ops.loss_and_gradient.default
        loss, gradient, count = find_both(logits, target, ignore_index, dtype)
        ctx.save_for_backward(gradient, target, count)
        ctx.set_materialize_grads(False)
        ctx.ignore_index, ctx.is_in_another_graph = ignore_index, False
        return loss, gradient

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, gradient_grad: Tensor | None) -> Any:
        gradient, target, count = ctx.saved_tensors
        result = None
        ctx.is_in_another_graph |= torch.is_grad_enabled()
        with _without_autocast(gradient):
            if grad is not None:
                if not ctx.is_in_another_graph and may_overwrite_saved(grad):
                    scale = torch.ops.native_ops.scale_counted_rows_.default
                    result = scale(gradient.detach(), grad, target, ctx.ignore_index)
                else:
                    result = gradient * _row_factors(grad, target, ctx.ignore_index, gradient.dtype)
            if gradient_grad is not None:
                more = _through_gradient(gradient_grad, gradient, target, count, ctx.ignore_index)
                result = more if result is None else result + more
        return result, None, None, None


def _through_gradient(
    grad: Tensor, gradient: Tensor, target: Tensor, count: Tensor, ignore_index: int
) -> Tensor:
    """A softmax's backward op. With the shares put back, the gradient is a softmax over `count`."""
    counts, classes = _classes(target, ignore_index)
    shares = (counts / count.clamp(min=1)).unsqueeze(1)
    scaled = gradient.to(count.dtype).scatter_add(1, classes, shares)
    result = scaled * (grad - count * (scaled * grad).sum(1, keepdim=True))
    return result.to(gradient.dtype)


def loss_and_gradient(
    logits: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean loss of a matrix's rows, its gradient, and the number of rows that count."""
    log_p, options = logits.log_softmax(1), (MEAN, ignore_index, 0.0)
    loss, count = class_losses(
        log_p, target, None, None, *options, torch.promote_types(dtype, torch.float32)
    )
    gradient = logit_gradient(torch.ones_like(count), log_p, target, None, None, count, *options)
    return loss.to(dtype), gradient, count


def scale_counted_rows_(
    gradient: Tensor, factor: Tensor, target: Tensor, ignore_index: int
) -> Tensor:
    """For a `gradient` from `loss_and_gradient`, whose ignored rows hold only zeros or NaNs."""
    return gradient.mul_(_row_factors(factor, target, ignore_index, gradient.dtype))


def _row_factors(factor: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """An ignored row stays zero, as in aten, even if the factor is infinite or NaN."""
    return factor.to(dtype).where(target != ignore_index, 1).unsqueeze(1)


def class_losses(
    log_p: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sums: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The loss, and what its mean divides by. With smoothing, `sums` has each item's weighted sum
    of log-probabilities."""
    counts, classes = _classes(target, ignore_index)
    weights = counts.to(torch.promote_types(dtype, torch.float32))
    if weight is not None:
        weights = weights * _weights_of(classes, weight)
    losses = -weights * log_p.gather(1, classes).squeeze(1)
    if sums is not None:
        losses = (1 - smoothing) * losses - smoothing / log_p.shape[1] * sums
    losses, total_weight = losses.where(counts, 0), weights.sum()
    if reduction == NO_REDUCTION:
        return losses.to(dtype), total_weight.new_zeros((), dtype=dtype)
    loss = losses.sum() / total_weight if reduction == MEAN else losses.sum()
    return loss.to(dtype), total_weight.to(dtype)


def logit_gradient(
    grad: Tensor,
    log_p: Tensor,
    target: Tensor,
    weight: Tensor | None,
    weight_sum: Tensor | None,
    total_weight: Tensor,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    counts, classes = _classes(target, ignore_index)
    scales = torch.where(counts, -(grad / total_weight if reduction == MEAN else grad), 0)
    at_target = scales if weight is None else scales * _weights_of(classes, weight)
    dense = torch.zeros_like(log_p, dtype=grad.dtype)
    dense = dense.scatter(1, classes, (1 - smoothing) * at_target.unsqueeze(1))
    if smoothing:
        spread = scales.unsqueeze(1) * (smoothing / log_p.shape[1])
        dense = dense + (spread if weight is None else spread * _along_classes(weight, log_p))
    return _through_log_softmax(dense.to(log_p.dtype), log_p)


def _through_log_softmax(grad: Tensor, log_p: Tensor) -> Tensor:
    result: Tensor = getattr(torch.ops.aten, _BACKWARD)(grad, log_p, 1, log_p.dtype)
    return result


def _classes(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which items count, and an index of their classes, with 0 for the others."""
    counts = target != ignore_index
    return counts, target.where(counts, 0).unsqueeze(1)


def _weights_of(classes: Tensor, weight: Tensor) -> Tensor:
    return weight[classes.squeeze(1)]


def _along_classes(weight: Tensor, log_p: Tensor) -> Tensor:
    return weight.view(-1, *[1] * (log_p.dim() - 2))
