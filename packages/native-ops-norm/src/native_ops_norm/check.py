"""The promise on results, as a test. NATIVE_OPS_CHECK=1 and `native-ops bench` apply it.

Each op's function takes our result, aten's kernel, and the call's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import assert_same_kind, assert_same_layout, ulp
from native_ops_norm.plan.layer import FLOAT32_EPS

Aten = Callable[..., Any]
Results = Sequence[Tensor | None]


def softmax(result: Tensor, aten: Aten, x: Tensor, dim: int, widen: bool, **out: Tensor) -> None:
    theirs = aten(x, dim, widen, **out)
    _by_element(result, theirs, x.double().softmax(dim), torch.finfo(theirs.dtype).tiny)


def log_softmax(
    result: Tensor, aten: Aten, x: Tensor, dim: int, widen: bool, **out: Tensor
) -> None:
    _by_element(result, aten(x, dim, widen, **out), x.double().log_softmax(dim), 1.0)


def safe_softmax(result: Tensor, aten: Aten, x: Tensor, dim: int, *dtype: Any) -> None:
    _by_element(result, aten(x, dim, *dtype), aten(x.double(), dim), torch.finfo(x.dtype).tiny)


def softmax_backward_data(
    result: Tensor, aten: Aten, grad: Tensor, y: Tensor, dim: int, dtype: Any, **out: Tensor
) -> None:
    products = grad.double() * y
    truth = products - y * products.sum(dim, keepdim=True)
    terms = _largest(y, dim) * products.abs().sum(dim, keepdim=True)
    _by_row(result, aten(grad, y, dim, dtype, **out), truth, terms, lambda t: t, dim)


def log_softmax_backward_data(
    result: Tensor, aten: Aten, grad: Tensor, y: Tensor, dim: int, dtype: Any, **out: Tensor
) -> None:
    exact, probabilities = grad.double(), y.double().exp()
    truth = exact - probabilities * exact.sum(dim, keepdim=True)
    terms = _largest(probabilities, dim) * exact.abs().sum(dim, keepdim=True)
    _by_row(result, aten(grad, y, dim, dtype, **out), truth, terms, lambda t: t, dim)


def cross_entropy_loss(result: Tensor, aten: Aten, logits: Tensor, *rest: Any) -> None:
    """Its ops are checked one by one, so this only holds them together to stock's loss. The logits
    are doubled first, because stock's own sum over pixels is not repeatable, and may overflow."""
    with torch.no_grad():
        truth = aten(*map(_doubled, (logits, *rest)))
    _whole_loss(result.detach(), truth.to(result.dtype), logits)


def _whole_loss(ours: Tensor, truth: Tensor, logits: Tensor) -> None:
    """It is made from log-probabilities that were rounded to the dtype of the logits."""
    tolerance = 4 * torch.finfo(logits.dtype).eps
    torch.testing.assert_close(ours, truth, rtol=tolerance, atol=tolerance, equal_nan=True)


def nll_loss2d_forward(results: Results, aten: Aten, log_p: Tensor, *rest: Any) -> None:
    """aten adds half-precision losses with atomics, so only its float64 result is a reference."""
    _losses(results, aten(*map(_doubled, (log_p, *rest))), log_p)


def class_losses(results: Results, aten: Aten, log_p: Tensor, *rest: Any) -> None:
    _losses(results, aten(*map(_doubled, (log_p, *rest[:-1])), torch.float64), log_p)


def _losses(results: Any, truths: Sequence[Tensor], log_p: Tensor) -> None:
    """A log-probability is never positive, but `nll_loss` may be given terms that cancel."""
    cancelling = log_p.nan_to_num(0, 0).max().clamp(min=0).double() * truths[1].abs().sqrt()
    for ours, truth in zip(results, truths, strict=True):
        error, _ = _errors(ours, truth.to(ours.dtype), truth)
        size = truth.abs().nan_to_num(0, 0)
        _require_within(error, 4 * (ulp(size, ours.dtype) + ulp(cancelling, torch.float32)))


def logit_gradient(result: Tensor, aten: Aten, grad: Tensor, log_p: Tensor, *rest: Any) -> None:
    theirs, truth = aten(grad, log_p, *rest), aten(*map(_doubled, (grad, log_p, *rest)))
    terms = _largest(aten(grad, torch.full_like(log_p, -torch.inf), *rest), 1)
    _by_row(result, theirs, truth, terms, lambda t: t, 1)


def loss_and_gradient(
    results: Any, aten: Aten, logits: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype
) -> None:
    theirs = aten(logits, target, ignore_index, dtype)
    truths = aten(logits.double(), target, ignore_index, torch.float64)
    _whole_loss(results[0], truths[0].to(dtype), logits)
    torch.testing.assert_close(results[2], truths[2].float(), rtol=0, atol=0)
    _by_row(results[1], theirs[1], truths[1], 1 / truths[2].clamp(min=1), lambda t: t, 1)


def scale_counted_rows_(result: Tensor, aten: Aten, *arguments: Any) -> None:
    torch.testing.assert_close(result, aten(*arguments), rtol=0, atol=0, equal_nan=True)


def native_layer_norm(results: Results, aten: Aten, x: Tensor, shape: Any, *rest: Any) -> None:
    truths = aten(*map(_doubled, (x, shape, *rest)))
    _forward(results, aten(x, shape, *rest), truths, x, rest[:2])


def fused_rms_norm(
    results: Results, aten: Aten, x: Tensor, shape: Any, weight: Tensor | None, eps: float | None
) -> None:
    """Beside an infinity, aten gives zeros on aligned rows and NaNs on others. Zeros are right."""
    squares = x.double().square().mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (FLOAT32_EPS if eps is None else eps)).rsqrt()
    truths = x * rstd * (1 if weight is None else weight), rstd
    _forward(results, aten(x, shape, weight, eps), truths, x, ())


def native_group_norm(results: Results, aten: Aten, x: Tensor, *rest: Any) -> None:
    _forward(results, aten(x, *rest), aten(*map(_doubled, (x, *rest))), x, rest[:2])


def native_layer_norm_backward(results: Results, aten: Aten, *arguments: Any) -> None:
    _backward(results, aten, arguments, *arguments[4:6])


def fused_rms_norm_backward(results: Results, aten: Aten, *arguments: Any) -> None:
    _backward(results, aten, arguments, *arguments[3:5])


native_group_norm_backward = fused_rms_norm_backward  # whose rstd and weight have the same places


def native_batch_norm(results: Results, aten: Aten, x: Tensor, *rest: Any) -> None:
    _batch_forward(results, aten, x, rest, rest[:2])


cudnn_batch_norm = native_batch_norm


def batch_norm_elemt(result: Tensor, aten: Aten, x: Tensor, *rest: Any) -> None:
    _batch_forward([result], lambda *arguments: [aten(*arguments)], x, rest, rest[:2])


def batch_norm_stats(results: Results, aten: Aten, x: Tensor, eps: float) -> None:
    _batch_forward([None, *results], lambda *arguments: [None, *aten(*arguments)], x, [eps], ())


def native_batch_norm_backward(results: Results, aten: Aten, *arguments: Any) -> None:
    grad, _, weight, _, variance, _, rstd, training, eps, mask = arguments
    if not training and variance is not None:
        rstd = (variance.double() + eps).rsqrt()
    _batch_backward(results, mask, aten, arguments, grad, rstd, weight)


def cudnn_batch_norm_backward(results: Results, aten: Aten, *arguments: Any) -> None:
    _, grad, weight, _, _, _, rstd, _, _ = arguments
    _batch_backward(results, [True] * 3, aten, arguments, grad, rstd, weight)


def batch_norm_backward_reduce(results: Results, aten: Aten, *arguments: Any) -> None:
    grad, _, _, rstd, weight, *mask = arguments
    mask.insert(0, mask[0])  # the input's gradient needs two sums
    _batch_backward(results, mask, aten, arguments, grad, rstd, weight)


def batch_norm_backward_elemt(result: Tensor, aten: Aten, *arguments: Any) -> None:
    grad, _, _, rstd, weight, *_ = arguments
    _batch_backward([result], [True], lambda *a: [aten(*a)], arguments, grad, rstd, weight)


def _batch_forward(
    results: Any, aten: Aten, x: Tensor, rest: Sequence[Any], parameters: Sequence[Tensor | None]
) -> None:
    """The float64 call comes first, since the other may update the running statistics."""
    truths, atens = aten(*map(_doubled, (x, *rest))), aten(x, *rest)
    zero = x.new_zeros(1, dtype=torch.float64)
    terms = sum((_largest(p[:, None]) for p in parameters if p is not None), zero)
    if len(results) > 1 and results[2].numel():
        # Where the squares overflow float32, aten gives a channel its bias or NaN, by their order.
        squares = truths[2] ** -2 * (x.numel() // x.shape[1])
        overflows = squares > torch.finfo(torch.float32).max
        results = [_replaced(*pair, overflows) for pair in zip(results, atens, strict=True)]
    if results[0] is not None:
        _by_row(results[0], atens[0], truths[0], terms, _channels)
    for ours, theirs in zip(results[1:], atens[1:], strict=True):
        assert_same_layout(ours, theirs)
    if len(results) > 1 and results[1].numel():
        mean = results[1].where(results[1].isfinite() | atens[1].isfinite(), atens[1])
        _by_row(mean, atens[1], truths[1], _largest(_channels(x)), lambda t: t[:, None])
        _by_row(results[2], atens[2], truths[2], zero, lambda t: t[:, None])


def _batch_backward(
    results: Any,
    mask: Sequence[bool],
    aten: Aten,
    arguments: Sequence[Any],
    grad: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
) -> None:
    """Either side may also give a gradient that the mask does not ask for."""
    atens, truths = aten(*arguments), aten(*map(_doubled, arguments))
    for position, (ours, theirs, truth) in enumerate(zip(results, atens, truths, strict=True)):
        if ours is None or theirs is None or ours.numel() == 0:
            if mask[position]:
                raise AssertionError(f"result {position} was asked for, and is absent or empty")
            continue
        if ours.dim() == 1:  # sums whose partial sums are about this large
            _by_row(ours, theirs, truth, grad.double().norm() / len(ours) ** 0.5, torch.flatten)
        else:
            scale = rstd * (1 if weight is None else weight)
            _by_row(
                ours, theirs, truth, _largest(_channels(grad)) * scale.abs()[:, None], _channels
            )


def _replaced(ours: Any, theirs: Tensor, channels: Tensor) -> Any:
    """With aten's values in these channels."""
    if ours is None or ours.numel() == 0 or not channels.any():
        return ours
    chosen = channels.view(-1, *[1] * (ours.dim() - 2))
    return torch.empty_like(ours).copy_(theirs.where(chosen, ours))


def _channels(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).reshape(tensor.shape[1], -1)


def _forward(
    results: Any, atens: Any, truths: Any, x: Tensor, parameters: Sequence[Tensor | None]
) -> None:
    """Each of `results`, `atens` and `truths` holds the result, the mean if there is one, and
    rstd."""

    def as_rows(tensor: Tensor) -> Tensor:
        return tensor.reshape(truths[-1].numel(), -1)

    zero = truths[0].new_zeros(1)
    sizes = [_largest(p.flatten()) for p in parameters if p is not None]
    _by_row(results[0], atens[0], truths[0], sum(sizes, zero), as_rows)
    _by_row(results[-1], atens[-1], truths[-1], zero, as_rows)
    if len(results) == 3:
        # Whether the mean of a row with an infinity is NaN depends on the order, in aten too.
        mean = results[1].where(results[1].isfinite() | atens[1].isfinite(), atens[1])
        _by_row(mean, atens[1], truths[1], _largest(as_rows(x)), as_rows)


def _backward(
    results: Results, aten: Aten, arguments: Sequence[Any], rstd: Tensor, weight: Tensor | None
) -> None:
    triples = zip(results, aten(*arguments), aten(*map(_doubled, arguments)), strict=True)
    grad = arguments[0].double()
    for position, (ours, theirs, truth) in enumerate(triples):
        if ours is None or theirs is None:
            if ours is not theirs:
                raise AssertionError(f"result {position} is absent from one side only")
        elif position == 0:
            terms = _largest(grad.reshape(rstd.numel(), -1)) * rstd.reshape(-1, 1)
            terms *= 1 if weight is None else _largest(weight.flatten())
            _by_row(ours, theirs, truth, terms, lambda t: t.reshape(rstd.numel(), -1))
        else:  # one row, of sums whose partial sums are about this large
            _by_row(ours, theirs, truth, grad.norm() / ours.numel() ** 0.5, torch.flatten)


def _by_element(ours: Tensor, theirs: Tensor, truth: Tensor, least: float) -> None:
    error, atens = _errors(ours, theirs, truth)
    size = truth.abs().nan_to_num(0, 0).clamp(min=least)
    _require_within(error, 2 * (atens / size).max() * size + 4 * ulp(size, ours.dtype))


def _by_row(
    ours: Any,
    theirs: Tensor,
    truth: Tensor,
    terms: Tensor,
    as_rows: Callable[[Tensor], Tensor],
    dim: int = -1,
) -> None:
    """`terms` is the size of what is added up in each row, which may cancel in its results."""
    error, atens, size = (_largest(as_rows(t), dim) for t in (*_errors(ours, theirs, truth), truth))
    slack = ulp(size, ours.dtype).maximum(ulp(terms.nan_to_num(0, 0), torch.float32))
    _require_within(error, 2 * atens + 4 * slack)


def _errors(ours: Tensor, theirs: Tensor, truth: Tensor) -> list[Tensor]:
    assert_same_layout(ours, theirs)
    assert_same_kind(ours, theirs, truth)
    return [(result - truth).abs().nan_to_num_(0, 0) for result in (ours, theirs)]


def _require_within(error: Tensor, bound: Tensor) -> None:
    if (error > bound).any():
        worst = (error / bound).flatten().argmax()
        found, allowed = (t.expand_as(error).flatten()[worst].item() for t in (error, bound))
        raise AssertionError(f"an error is {found:.3g}, where {allowed:.3g} is allowed")


def _largest(tensor: Tensor, dim: int = -1) -> Tensor:
    return tensor.abs().nan_to_num_(0, 0).amax(dim, keepdim=True).double()


def _doubled(argument: Any) -> Any:
    is_float = isinstance(argument, Tensor) and argument.is_floating_point()
    return argument.double() if is_float else argument
