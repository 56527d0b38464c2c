"""`Op.has_body`: a composite that Python computes, with a gradient of its own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import toy_ops
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import native_core
from native_core.kit.plan import Allocate, Body, Decline, Plan
from native_core.routing.router import Router

pytestmark = pytest.mark.usefixtures("free_slots")

X = torch.randn(4, 9, generator=torch.Generator().manual_seed(0))
TARGET = torch.tensor([1, 0, 8, 3])


class MeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(context, x, target):
        context.save_for_backward(log_p := x.log_softmax(1), target)
        return -log_p.gather(1, target[:, None]).mean()

    @staticmethod
    def backward(context, gradient):
        log_p, target = context.saved_tensors
        return gradient * (log_p.exp() - F.one_hot(target, log_p.shape[1])) / len(target), None


def body(x, target, weight, reduction, ignore_index, label_smoothing):
    return MeanLoss.apply(x, target)


@pytest.fixture
def contexts(simulate, monkeypatch):
    """What each call of the plan was told: whether a gradient is needed, and autocast is on."""
    told = []

    def plan(at, x, target, weight, reduction, ignore_index, label_smoothing):
        told.append((at.needs_gradient, at.autocast))
        if label_smoothing > 0:
            return Plan("no gradient", [Allocate((), x.dtype)], [])
        return Body("fused", body) if x.shape[1] >= 8 else Decline("too few classes")

    monkeypatch.setattr(toy_ops, "plan_cross_entropy_loss", plan, raising=False)
    simulate([toy_ops.op("cross_entropy_loss", composite=True, has_body=True)], print)
    return told


def loss(x, **options):
    return F.cross_entropy(x, TARGET % x.shape[1], **options)


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def test_a_checkpoint_may_have_only_one_pass_under_a_dispatch_mode(contexts):
    with native_core.disabled():
        expected = gradient(loss, X)
    for _ in range(2):
        with FlopCounterMode(display=False):
            result = checkpoint(loss, x := X.clone().requires_grad_(), use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(result, x)[0], expected)
    assert loss(x).grad_fn.name() == "MeanLossBackward"


def test_the_body_gives_the_gradient(contexts):
    with native_core.disabled():
        expected = gradient(loss, X)
    for _ in range(3):
        torch.testing.assert_close(gradient(loss, X), expected)
        assert loss(X.clone().requires_grad_()).grad_fn.name() == "MeanLossBackward"
    assert native_core.stats()["accepted"]["cross_entropy_loss"]["fused"] >= 6


def test_a_decline_stays_out_of_python_at_any_size(contexts, monkeypatch):
    gradient(loss, X[:, :2].clone())
    monkeypatch.setattr(Router, "_choose", None)
    for classes in range(2, 8):
        x = X[:, :classes].clone().requires_grad_()
        assert loss(x).grad_fn.name() == "NllLossBackward0"
    assert native_core.stats()["declined"] == {"cross_entropy_loss": {"too few classes": 7}}
    assert "native-ops gate, typed" in torch._C._dispatch_dump("aten::cross_entropy_loss")


def test_the_plan_is_asked_again_for_a_gradient_and_for_autocast(contexts):
    x = X[:, :4].clone()
    for needs_gradient, autocast in [(False, False), (True, False), (True, True)] * 2:
        torch.set_autocast_enabled("cuda", autocast)  # the CPU's has a kernel for this op
        try:
            loss(x.requires_grad_(needs_gradient))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert contexts == [(False, False), (True, False), (True, True)]


def test_launches_cannot_answer_a_call_that_needs_a_gradient(contexts):
    smoothed = partial(loss, label_smoothing=0.1)
    with native_core.disabled():
        expected = gradient(smoothed, X)
    assert all(gradient(smoothed, X).equal(expected) for _ in range(2))


def test_the_composite_keeps_tangents_transforms_and_tracing(contexts):
    gradient(loss, X), loss(X)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(X, X))).tangent
    torch.testing.assert_close(tangent, (torch.func.grad(loss)(X) * X).sum())
    traced = make_fx(lambda x, t: F.cross_entropy(x, t), tracing_mode="symbolic")(X, TARGET)
    assert "nll_loss" in traced.code
    assert native_core.stats()["accepted"] == {"cross_entropy_loss": {"fused": 2}}
