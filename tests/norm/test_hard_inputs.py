"""Inputs that broke other libraries, on every kernel that can receive them."""

from itertools import product
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F

import native_core

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def normal(route, dtype=torch.float32):
    return torch.randn(route.rows, route.length, device="cuda").to(dtype)


def by_row(result, dim):
    return result if dim else result.t()


@DTYPES
def test_softmax_and_its_gradient(ours, route, dtype):
    (x, dim), (grad, _) = (
        route.arrange(3 * normal(route, dtype)),
        route.arrange(normal(route, dtype)),
    )
    for op in "softmax", "log_softmax":
        y = ours(getattr(torch, op), x, dim)
        ours(getattr(aten, f"_{op}_backward_data"), grad, y, dim, dtype)


def test_half_to_float(ours, route):
    x, dim = route.arrange(3 * normal(route, torch.float16))
    y = ours(torch.log_softmax, x, dim, dtype=torch.float32)
    grad = ours(aten._log_softmax_backward_data, y.exp() - 1e-3, y, dim, torch.float16)
    assert (y.dtype, grad.dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize("kept", [slice(0, 2), slice(-2, None)], ids=["first", "last"])
def test_whole_tiles_of_minus_infinity(ours, route, kept):
    data = torch.full((route.rows, route.length), -inf, device="cuda")
    data[:, kept] = -70.0
    x, dim = route.arrange(data)
    assert torch.equal(by_row(ours(torch.softmax, x, dim), dim), data.isfinite() / 2)
    logs = by_row(ours(torch.log_softmax, x, dim), dim)
    torch.testing.assert_close(logs, data + 70 - log(2))


@pytest.mark.parametrize("poison", ["all -inf", inf, nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_a_poisoned_row_is_nan(ours, route, poison, dtype):
    data = normal(route, dtype)
    if poison == "all -inf":
        data[0] = -inf
    else:
        data[0, -1] = poison
    x, dim = route.arrange(data)
    for op in torch.softmax, torch.log_softmax:
        result = by_row(ours(op, x, dim), dim)
        assert result[0].isnan().all() and result[1:].isfinite().all()


def test_a_huge_offset_does_not_swallow_the_logarithm(ours, route):
    x, dim = route.arrange(torch.rand(route.rows, route.length, device="cuda") - 1e7)
    total = ours(torch.log_softmax, x, dim).double().exp().sum(dim)
    torch.testing.assert_close(total, torch.ones_like(total), rtol=1e-5, atol=0)


@DTYPES
def test_tiny_probabilities_of_whole_logits(ours, route, dtype):
    """aten's subtraction is then exact, and so its error is least. Some results are subnormal."""
    data = torch.randint(-100, 1, (route.rows, route.length), device="cuda").to(dtype)
    ours(torch.softmax, *route.arrange(data))


def test_softmax_in_place(ours, route):
    x, dim = route.arrange(normal(route))
    x = x.clone(memory_format=torch.contiguous_format)
    expected = ours(torch.softmax, x, dim)

    def in_place():
        own = x.clone()
        return torch.softmax(own, dim, out=own)

    assert torch.equal(ours(in_place), expected)


@DTYPES
def test_norms_and_their_gradients(ours, row_route, norm, dtype):
    x, grad = (row_route.arrange(normal(row_route, dtype))[0] for _ in range(2))
    weight, bias = norm.parameters(x)
    _, *saved = ours(norm.forward, x, weight, bias)
    ours(norm.backward, grad.contiguous(), x, saved, weight, bias)


def test_a_large_mean_does_not_cancel(ours, row_route, norm):
    x, _ = row_route.arrange(100 + 0.01 * normal(row_route))
    y, *saved = ours(norm.forward, x, eps=1e-12)
    if norm.kind != "rms":
        exact = F.layer_norm(x.double(), x.shape[1:], eps=1e-12)
        torch.testing.assert_close(y, exact.float(), rtol=1e-5, atol=1e-5)
    ours(norm.backward, normal(row_route), x, saved, *norm.parameters(x))


@pytest.mark.parametrize("value", [0.0, 0.1, -2281.3, 3e37])
def test_a_constant_row_is_its_bias(ours, row_route, value):
    x, _ = row_route.arrange(torch.full((row_route.rows, row_route.length), value, device="cuda"))
    bias = torch.randn(row_route.length, device="cuda")
    y, mean, rstd = ours(aten.native_layer_norm, x, x.shape[1:], None, bias, 1e-5)
    assert torch.equal(y, bias.expand_as(y)) and torch.equal(mean, x[:, :1])
    grads = ours(
        aten.native_layer_norm_backward, y, x, x.shape[1:], mean, rstd, bias, bias, [True] * 3
    )
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("place", [0, -1])
def test_one_massive_activation(ours, row_route, norm, place):
    data = normal(row_route)
    data[:, place] = 1e4
    ours(norm.forward, row_route.arrange(data)[0], *norm.parameters(data))


def test_float16_squares_do_not_overflow(ours, row_route, norm):
    x, _ = row_route.arrange((normal(row_route).sign() * 40000).half())
    assert ours(norm.forward, x)[0].isfinite().all()


@pytest.mark.parametrize("poison", [inf, nan])
def test_a_norm_poisons_one_row(ours, row_route, norm, poison):
    data = normal(row_route)
    data[0, row_route.length // 2] = poison
    y = ours(norm.forward, row_route.arrange(data)[0])[0]
    assert y[0].isnan().any() and y[1:].isfinite().all()


@pytest.mark.parametrize(
    "shape", [(3, 96), (301, 96), (70, 1029), (1100, 6500), (9, 70_000), (2, 2_000_000)], ids=str
)
def test_every_mask_and_absent_parameter(ours, norm, shape):
    x, grad = torch.randn(2, *shape, device="cuda")
    weight, bias = norm.parameters(x)
    saved = norm.saved_by_aten(x)
    ours(norm.forward, x, weight, None), ours(norm.forward, x, None, bias)
    ours(norm.backward, grad, x, saved, None, None, [True, False, False])
    if norm.kind == "layer":
        ours(norm.backward, grad, x, saved, None, bias, [True, False, True])
    for mask in product([False, True], repeat=3):
        if any(mask[: 2 if norm.kind == "rms" else 3]):
            grads = ours(norm.backward, grad, x, saved, weight, bias, mask)
            assert [g is not None for g in grads] == list(mask[: len(grads)])


def test_strided_and_misaligned_parameters(ours, norm):
    x, grad = torch.randn(2, 301, 96, device="cuda")
    weight, bias = norm.parameters(x)
    strided, misaligned = weight.repeat_interleave(2)[::2], torch.cat([bias[:1], bias])[1:]
    with native_core.disabled():
        expected = norm.forward(x, weight, bias)
    torch.testing.assert_close(ours(norm.forward, x, strided, misaligned), expected)
    ours(norm.backward, grad, x, expected[1:], strided, misaligned)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x.transpose(1, 2),
        lambda x: x.transpose(2, 3),
        lambda x: x[..., ::2],
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[0, 0, 0, 0].expand_as(x),
        lambda x: x.unflatten(0, (2, 2))[:, :, 1:, 1:].transpose(0, 1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_views(ours, view):
    x, grad = (view(torch.randn(4, 5, 6, 48, device="cuda")) for _ in range(2))
    for dim in range(x.dim()):
        y = ours(torch.softmax, x, dim)
        ours(aten._softmax_backward_data, grad, y, dim, x.dtype)
        weight = torch.randn(x.shape[dim:], device="cuda")
        _, *saved = ours(aten.native_layer_norm, x, weight.shape, weight, weight, 1e-5)
        for mask in [True] * 3, [True, False, False]:
            ours(
                aten.native_layer_norm_backward, grad, x, weight.shape, *saved, weight, weight, mask
            )


@pytest.mark.parametrize(
    "shape, groups",
    [
        ((2, 320, 32, 32), 32),
        ((3, 1280, 8, 8), 32),
        ((5, 64, 7, 7), 4),
        ((5, 60, 14, 14), 4),
        ((70, 96), 3),
        ((33, 6, 5), 6),
        ((2, 6, 300, 301), 2),
        ((1, 4, 1024, 1024), 2),
        ((2, 9000, 24), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_channels_of_every_size(ours, shape, groups, dtype):
    x, grad = torch.randn(2, *shape, device="cuda").to(dtype)
    weight, bias = torch.randn(2, shape[1], device="cuda").to(dtype)
    sizes = *shape[:2], x[0, 0].numel(), groups
    _, *saved = ours(aten.native_group_norm, x, weight, bias, *sizes, 1e-6)
    ours(aten.native_group_norm_backward, grad, x, *saved, weight, *sizes, [True] * 3)


@pytest.mark.parametrize("dim, shape", [(1, (2**19 + 1, 4096)), (0, (4096, 2**19 + 8))])
def test_more_than_2_to_the_31_elements(force, dim, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 50
    (record,) = native_core.explain(torch.softmax, x, dim, out=x)
    last, first = x.select(1 - dim, -1), x.select(1 - dim, 0)
    assert record.kernel and last[-1] == 1 and last[0] < 1e-20 and (first == 2**-12).all()
