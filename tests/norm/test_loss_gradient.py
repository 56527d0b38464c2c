"""Cross-entropy's autograd function. On the CPU its ops are made of aten's."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from native_core.kit.common import plans_of
from native_core.kit.plan import Body, Context, Decline, View
from native_cutedsl.device import H100
from native_ops_norm.plan import losses
from native_ops_norm.plan.cross_entropy import MeanCrossEntropy, fused

REDUCTIONS = "none", "mean", "sum"


def arguments(shape, has_weight):
    torch.manual_seed(0)
    logits = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    target = torch.randint(-1, shape[1], (shape[0], *shape[2:]))
    return logits, target, torch.rand(shape[1], dtype=torch.float64) if has_weight else None


@pytest.mark.parametrize("shape", [(9, 5), (2, 4, 3, 2)], ids=str)
def test_it_is_stocks_loss_and_gradient(shape):
    for has_weight, reduction, smoothing in product((False, True), range(3), (0.0, 0.2)):
        logits, target, weight = arguments(shape, has_weight)
        ours = fused(False, logits, target, weight, reduction, -1, smoothing)
        options = {
            "ignore_index": -1,
            "reduction": REDUCTIONS[reduction],
            "label_smoothing": smoothing,
        }
        stock = F.cross_entropy(logits, target, weight, **options)
        grad = torch.randn_like(stock)
        found, expected = ((x, *torch.autograd.grad(x, logits, grad)) for x in (ours, stock))
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("error:.*batching rule")
@pytest.mark.parametrize("reduction", [0, 1])
def test_second_and_batched_gradients(reduction):
    logits, target, weight = arguments((4, 3), True)

    def loss(x):
        return fused(False, x, target, weight, reduction, -1, 0.0)

    assert gradcheck(loss, logits, check_batched_grad=True)
    assert gradgradcheck(loss, logits)
    grads = torch.randn(2, *(result := loss(logits)).shape, dtype=torch.float64)
    batched = torch.vmap(lambda g: torch.autograd.grad(result, logits, g, retain_graph=True)[0])
    torch.testing.assert_close(batched(grads)[1], torch.autograd.grad(result, logits, grads[1])[0])


@pytest.mark.filterwarnings("error:.*batching rule")
def test_a_gradient_that_is_made_early_has_gradients_too():
    logits, target, _ = arguments((6, 3), False)

    def loss(x):
        return MeanCrossEntropy.apply(x, target, -1, x.dtype)[0]

    def slope(x):
        return torch.autograd.grad(loss(x).square(), x, create_graph=True)[0]

    assert -1 in target and gradcheck(loss, logits, check_batched_grad=True)
    assert gradgradcheck(loss, logits) and gradgradcheck(slope, logits)


@pytest.mark.parametrize("option", [None, "retain_graph", "create_graph", "is_grads_batched"])
def test_the_early_gradient_is_overwritten_only_if_nothing_can_read_it_again(option):
    logits, target, _ = arguments((6, 3), False)
    logits, grad = logits.float(), torch.full([2] if option == "is_grads_batched" else [], 3.0)
    loss = fused(False, logits, target, None, 1, -1, 0.0)
    saved = loss.grad_fn.saved_tensors[0]
    before, options = saved.detach().clone(), {"retain_graph": False} | {option: True}
    options.pop(None, None)
    (found,) = torch.autograd.grad(loss, logits, grad, **options)
    (expected,) = torch.autograd.grad(3 * F.cross_entropy(logits, target, ignore_index=-1), logits)
    torch.testing.assert_close(found, expected.expand_as(found))
    assert torch.equal(saved, found if option is None else before)


@pytest.mark.parametrize("option", [None, "retain_graph", "create_graph"])
@pytest.mark.parametrize("factor", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ignored_rows_stay_zero_whatever_the_incoming_gradient(dtype, factor, option):
    logits, target, _ = arguments((6, 3), False)
    logits, options = logits.to(dtype), {option: True} if option else {}
    found, expected = (
        torch.autograd.grad(loss, logits, logits.new_tensor(factor), **options)[0]
        for loss in (
            fused(False, logits, target, None, 1, -1, 0.0),
            F.cross_entropy(logits, target, ignore_index=-1),
        )
    )
    assert -1 in target and not found[target == -1].any()
    assert torch.equal(found.isfinite(), expected.isfinite())


def test_a_graph_of_the_gradient_outlives_a_later_backward_pass():
    logits, target, _ = arguments((6, 3), False)

    def through_the_weight(loss):
        weight = torch.tensor(2.0, requires_grad=True)
        (slope,) = torch.autograd.grad(weight * loss, logits, create_graph=True)
        (3 * loss).backward()
        return torch.autograd.grad(slope.square().sum(), weight)

    losses = (
        fused(False, logits.float(), target, None, 1, -1, 0.0),
        F.cross_entropy(logits.float(), target, ignore_index=-1),
    )
    torch.testing.assert_close(*map(through_the_weight, losses))


def test_weights_that_need_a_gradient_get_atens_error():
    logits, target, weight = arguments((4, 3), True)
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'weight'"):
        fused(False, logits, target, weight.requires_grad_(), 1, -1, 0.0)


def answer(shape, target_shape=None, target_dtype="int64", smoothing=0.0, needs_gradient=True):
    at = Context("cross_entropy_loss", H100, needs_gradient=needs_gradient)
    logits = View.of(torch.empty(shape, device="meta"))
    target = View(target_shape or (shape[0], *shape[2:]), (), target_dtype)
    return type(losses.fused(at, logits, target, None, 1, -100, smoothing))


def test_which_calls_it_takes():
    assert answer((4096, 32000)) is answer((8, 21, 512, 512)) is Body
    assert answer((64, 1000)) is answer((1 << 20, 100)) is answer((4096, 32000, 2)) is Decline
    assert answer((1500, 32000)) is Decline  # as large as those pixels, but the host would lose
    assert answer((4096, 32000), needs_gradient=False) is Decline
    assert answer((4096, 32000), (4096, 32000), "float32") is Decline
    assert answer((4096, 32000), smoothing=1.5) is Decline


def test_the_batch_does_not_decide_who_smooths():
    assert answer((1, 1000), smoothing=0.1) is answer((1 << 16, 1000), smoothing=0.1)


@pytest.mark.parametrize("shape", [(300, 1000), (3, 21, 40, 40), (3, 21, 33)], ids=str)
def test_each_launch_fits_its_kernel(shape, assert_fits_its_kernel):
    def both(log_p):
        target = log_p.new_empty((shape[0], *shape[2:]), dtype=torch.int64)
        ops, options = torch.ops.native_ops, (1, -100, 0.0)
        loss, total = ops.class_losses(log_p, target, None, None, *options, log_p.dtype)
        ops.logit_gradient(loss, log_p, target, None, None, total, *options)

    plans = plans_of(both, torch.empty(shape, device="meta"), "cutedsl", H100)
    assert [plan.kernel for plan in plans] == ["losses", "logits"]
    for plan in plans:
        assert_fits_its_kernel(*plan.launches)


def test_rescaling_fits_its_kernel_and_launches_few_blocks(assert_fits_its_kernel):
    def scale(gradient):
        target = gradient.new_empty(len(gradient), dtype=torch.int64)
        torch.ops.native_ops.scale_counted_rows_(gradient, gradient.new_empty(()), target, -100)

    (plan,) = plans_of(scale, torch.empty(16384, 151936, device="meta"), "cutedsl", H100)
    (launch,) = plan.launches
    assert_fits_its_kernel(launch)
    assert launch.arguments[3] <= 32 * H100.sms
