"""Batch and instance norm, on every kernel. `ours` checks each call against aten and float64."""

import copy
import itertools
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.replaying import assert_same_bits, in_both, in_gate, in_python
from native_core.torch_private import testing
from native_ops_norm.plan import group

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Maps(NamedTuple):
    """A shape and a layout that an H100 gives to `kernel` in training."""

    kernel: str
    shape: tuple
    layout: str = "contiguous"

    def arrange(self, data):
        if "last" in self.layout:
            data = data.movedim(1, -1).contiguous()
        if "unaligned" in self.layout:
            data = data.new_empty(data.numel() + 1)[1:].view_as(data).copy_(data)
        if "sliced" in self.layout:
            first = 8 if "evenly" in self.layout else 1
            return torch.cat([data, data], 1)[:, first : first + data.shape[1]].copy_(data)
        return data.movedim(-1, 1) if "last" in self.layout else data

    def random(self, dtype=torch.float32):
        return self.arrange(torch.randn(self.shape, device="cuda").to(dtype))

    def per_channel(self, count, dtype=torch.float32):
        return [torch.rand(self.shape[1], device="cuda").add(0.5).to(dtype) for _ in range(count)]


MAPS = [
    Maps("planes", (3, 37, 2)),
    Maps("planes", (5, 37, 4, 4)),
    Maps("planes", (16, 19, 7, 7)),
    Maps("planes", (16, 19, 16, 16), "unaligned"),
    Maps("planes", (16, 19, 3, 5, 7), "sliced"),
    Maps("planes", (16, 19, 14, 14)),
    Maps("planes", (16, 19, 5, 6), "sliced"),
    Maps("planes+cluster", (32, 5, 56, 56)),
    Maps("planes+cluster", (9, 8, 43, 34)),
    Maps("planes+cluster", (20, 17, 61, 61)),
    Maps("planes+cluster", (400, 5, 14, 14)),
    Maps("planes+split", (2001, 3, 22, 22)),
    Maps("planes+split", (601, 3, 2002)),
    Maps("planes+cluster", (23, 5, 73, 73)),
    Maps("planes+split", (9, 3, 400, 320)),
    Maps("planes+split", (3, 2, 400_001), "sliced"),
    Maps("pixels", (2, 3)),
    Maps("pixels", (300, 144, 5, 5)),
    Maps("pixels", (2056, 171, 3)),
    Maps("pixels", (1100, 512, 2), "sliced evenly"),
    Maps("pixels", (1001, 70)),
    Maps("pixels", (1001, 64), "sliced"),
    Maps("pixels", (9, 3, 24, 24), "last"),
    Maps("pixels", (33, 24, 35, 35), "last"),
    Maps("pixels", (64, 256, 14, 14), "last"),
    Maps("pixels", (3, 4104, 3, 3), "last"),
    Maps("pixels", (4, 40, 3, 5, 7), "last unaligned"),
]


@pytest.fixture(params=MAPS, ids=lambda maps: "-".join(map(str, maps)))
def maps(request):
    return request.param


def train(x, weight=None, bias=None, mean=None, variance=None):
    return aten.native_batch_norm(x, weight, bias, mean, variance, True, 0.1, 1e-5)


def gradients(grad, x, weight, saved, mask=(True,) * 3, running=(None, None)):
    training = running[0] is None
    return aten.native_batch_norm_backward(grad, x, weight, *running, *saved, training, 1e-5, mask)


def by_aten(op, *args):
    with native_core.disabled():
        return op(*args)


@pytest.mark.parametrize("dtype", DTYPES)
def test_forward_and_backward_with_each_kind_of_parameter(ours, maps, dtype):
    x, grad = maps.random(dtype), maps.random(dtype)
    in_python(partial(train, x), kernel=maps.kernel)
    for kind in {torch.float32, dtype}:
        weight, bias, *running = maps.per_channel(4, kind)
        for parameters in (weight, bias), (weight, None), (None, None):
            _, *saved = ours(train, x, *parameters)
            ours(aten.native_batch_norm, x, *parameters, *running, False, 0.1, 1e-5)
        ours(gradients, grad, x, None, saved, (True, False, False))
        for mask in list(itertools.product([True, False], repeat=3))[:-1]:
            ours(gradients, grad, x, weight, saved, mask)


@pytest.mark.parametrize("is_saved", [True, False])
def test_backward_in_eval_ignores_the_input_but_for_the_weight(ours, maps, is_saved):
    x, grad, (weight, *running) = maps.random(), maps.random(), maps.per_channel(3)
    saved = [running[0], (running[1] + 1e-5).rsqrt()] if is_saved else [weight[:0]] * 2
    x[0, 0] = torch.inf
    for mask in (True, True, True), (True, False, False), (False, True, True):
        result = ours(gradients, grad, x, weight, saved, mask, running)[0]
        assert result is None or result.isfinite().all()


def test_a_gradient_in_another_layout(ours, maps):
    x, (weight,) = maps.random(torch.bfloat16), maps.per_channel(1)
    grad, saved = maps.random(torch.bfloat16), by_aten(train, x)[1:]
    others = (
        grad.contiguous(),
        grad.movedim(1, -1).contiguous().movedim(-1, 1),
        grad[:1].expand_as(x),
    )
    for other in others:
        ours(gradients, other, x, weight, saved)


@pytest.mark.parametrize(
    "dtype, kind", [(torch.float32,) * 2, (torch.half, torch.float32), (torch.bfloat16,) * 2]
)
@pytest.mark.parametrize("cudnn", [True, False])
def test_running_statistics_move_once_and_leave_a_sibling_alone(force, maps, dtype, kind, cudnn):
    x, (weight, bias, *before) = maps.random(dtype) * 3 + 1, maps.per_channel(4, kind)
    kept = [tensor.clone() for tensor in before]
    variance, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1).cpu(), 1)
    expected = [
        old.cpu().double().lerp(new, 0.3) for old, new in zip(before, (mean, variance), strict=True)
    ]

    def call():
        running = list(map(testing.lazy_clone, before))
        with torch.backends.cudnn.flags(enabled=cudnn):
            F.batch_norm(x, *running, weight, bias, True, 0.3)
        return running

    torch.testing.assert_close(in_both(call), [e.to("cuda", kind) for e in expected])
    assert_same_bits(before, kept)


def test_eval_has_atens_bits_so_either_may_take_a_call(force, maps):
    for dtype in DTYPES:
        call = partial(
            aten.native_batch_norm, maps.random(dtype), *maps.per_channel(4), False, 0.1, 1e-5
        )
        assert_same_bits(in_both(call), by_aten(call))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "forward_is_ours, backward_is_ours", [(True, False), (False, True), (True, True)]
)
def test_either_op_works_with_the_others_partner(
    force, maps, dtype, forward_is_ours, backward_is_ours
):
    x, grad = (maps.random(dtype).clone() for _ in range(2))  # cuDNN faults on unaligned tensors
    leaves = [tensor.requires_grad_() for tensor in (x, *maps.per_channel(2))]

    def step(leaves, is_ours):
        run = [in_python if flag else by_aten for flag in is_ours]
        y = run[0](lambda: F.batch_norm(leaves[0], None, None, *leaves[1:], True))
        return y, *run[1](lambda: torch.autograd.grad(y, leaves, grad.to(y.dtype)))

    truths = step([leaf.detach().double().requires_grad_() for leaf in leaves], (False, False))
    with torch.autograd.set_multithreading_enabled(False):
        results = step(leaves, (forward_is_ours, backward_is_ours))
    for result, theirs, truth in zip(results, step(leaves, (False, False)), truths, strict=True):
        assert result.stride() == theirs.stride()
        allowed = 2 * (theirs - truth).abs().max() + 1e-4 * truth.abs().max().clamp(min=1)
        assert (result - truth).abs().max() <= allowed


def test_sync_batch_norms_ops_add_up_to_batch_norm(ours, maps):
    x, grad, (weight, bias) = maps.random(), maps.random(), maps.per_channel(2)
    x, grad = x.clone(), grad.clone()  # as it does, without gaps
    saved = ours(torch.batch_norm_stats, x, 1e-5)
    y = ours(torch.batch_norm_elemt, x, weight, bias, *saved, 1e-5)
    *sums, weight_grad, bias_grad = ours(
        torch.batch_norm_backward_reduce, grad, x, *saved, weight, *[True] * 3
    )
    count = x.numel() // len(weight)
    counts = torch.tensor([count - 1, 0, 1], dtype=torch.int32, device="cuda")
    x_grad = ours(torch.batch_norm_backward_elemt, grad, x, *saved, weight, *sums, counts)
    expected = train(x, weight, bias)[0], *gradients(grad, x, weight, saved)
    torch.testing.assert_close((y, x_grad, weight_grad, bias_grad), expected, atol=1e-3, rtol=1e-4)


HARD = {
    "a large mean": lambda x: x.mul_(0.01).add_(100),
    "constant": lambda x: x.fill_(2281.25),
    "an outlier first": lambda x: x[(0, slice(None), *[0] * (x.dim() - 2))].fill_(1e4),
    "the least number first": lambda x: x[(0,) * x.dim()].fill_(torch.finfo(x.dtype).min),
    "the least number last": lambda x: x[(-1,) * x.dim()].fill_(torch.finfo(x.dtype).min),
    "an infinity": lambda x: x[(-1, 1, *[0] * (x.dim() - 2))].fill_(torch.inf),
    "a channel of NaNs": lambda x: x[:, 1].fill_(torch.nan),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", HARD)
def test_hard_data(ours, maps, kind, dtype):
    HARD[kind](x := maps.random(dtype))
    weight, bias = maps.per_channel(2)
    y, *saved = ours(train, x, weight, bias)
    if kind == "constant":
        assert torch.equal(y.movedim(1, -1), bias.to(dtype).expand_as(y.movedim(1, -1)))
    if kind in ("an infinity", "a channel of NaNs"):
        assert y[:, 1].isnan().all() and y[:, 0].isfinite().all() and y[:, 2:].isfinite().all()
    else:
        assert y.isfinite().all()
    if "least" not in kind:
        ours(gradients, maps.random(dtype), x, weight, saved)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("area", [2, 7, 49, 64, 196, 1001, 1002, 4096, 100_003, 1_000_000])
@pytest.mark.parametrize("mode", ["instance", "eval"])
def test_a_samples_bits_do_not_depend_on_the_batch(dtype, area, mode):
    x, grad = torch.randn(2, min(300, 9_000_000 // area), 3, area, device="cuda").to(dtype)
    weight, bias, mean, variance = Maps("", x.shape).per_channel(4)

    def step(rows):
        leaf = x[rows].requires_grad_()
        if mode == "instance":
            y = F.instance_norm(leaf, weight=weight, bias=bias)
        else:
            y = F.batch_norm(leaf, mean, variance, weight, bias)
        return y, *torch.autograd.grad(y, leaf, grad[rows])

    whole = in_gate(partial(step, slice(None)))
    for rows in slice(0, 1), slice(1, 2), slice(3, 8):
        assert_same_bits(step(rows), [result[rows] for result in whole], strides=False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_more_than_2_to_the_31_elements(force, layout):
    x = torch.empty(576, 64, 256, 256, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    x.zero_()[-1].fill_(576)
    y, mean, rstd = in_python(partial(train, x))
    torch.testing.assert_close([mean, rstd], [torch.full_like(mean, v) for v in (1, 575**-0.5)])
    ends = torch.stack([y[0], y[-1]]).float().flatten(1).cpu()
    expected = torch.tensor([[-1.0], [575]]).expand_as(ends) * 575**-0.5
    torch.testing.assert_close(ends, expected, atol=0, rtol=2**-8)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_a_network_has_stocks_first_and_second_gradients(force, monkeypatch, layout, training):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    norms = (
        torch.nn.BatchNorm2d(16),
        torch.nn.InstanceNorm2d(16, affine=True, track_running_stats=True),
    )
    model = torch.nn.Sequential(norms[0], torch.nn.Conv2d(16, 16, 3), norms[1], torch.nn.Tanh())
    model = model.to("cuda", memory_format=layout).train(training)
    x = torch.randn(8, 16, 9, 9, device="cuda").to(memory_format=layout).requires_grad_()

    def step():
        own = copy.deepcopy(model)
        (first,) = torch.autograd.grad(own(x).square().mean(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [x, own[0].weight, own[2].weight])
        return first, *second, *own.buffers()

    for result, expected in zip(in_gate(step), by_aten(step), strict=True):
        torch.testing.assert_close(
            result, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape, groups",
    [((3, 320, 16, 16), 32), ((5, 6, 7, 9), 3), ((2, 128, 200, 200), 1), ((4, 24, 3, 5, 7), 24)],
)
def test_a_channels_last_group_norm(force, monkeypatch, shape, groups, dtype):
    """Before torch 2.15 aten has no such kernel, so the reference is float64 and contiguous."""
    monkeypatch.setattr(group, "KEEPS_CHANNELS_LAST", True)
    maps = Maps("pixels", shape, "last")
    x, grad, (weight, bias) = maps.random(dtype), maps.random(dtype), maps.per_channel(2, dtype)

    def step(x, grad, weight, bias, saved=None, mask=(True,) * 3):
        sizes = len(x), shape[1], x[0, 0].numel(), groups
        y, *own = aten.native_group_norm(x, weight, bias, *sizes, 1e-5)
        return (
            y,
            *own,
            *aten.native_group_norm_backward(grad, x, *saved or own, weight, *sizes, mask),
        )

    try:
        results = in_both(partial(step, x, grad, weight, bias), kernel="pixels")
        partly = step(x, grad.contiguous(), weight, bias, mask=(False, True, True))
        alone = step(x[1:2], grad[1:2].contiguous(), weight, bias)
    finally:
        with native_core.disabled():  # a switch makes the gate forget these plans
            pass
    x64, grad64, weight64, bias64, *saved = (
        t.double().contiguous() for t in (x, grad, weight, bias, *results[1:3])
    )
    for result, truth in zip(results, step(x64, grad64, weight64, bias64, saved), strict=True):
        assert result.dtype == dtype and (result.dim() < 3 or result.stride() == x.stride())
        assert (result - truth).abs().max() <= 8 * torch.finfo(dtype).eps * truth.abs().max().clamp(
            min=1
        )
    assert_same_bits(partly[4:], results[4:])
    assert_same_bits(alone[:4], [result[1:2] for result in results[:4]])
