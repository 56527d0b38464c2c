"""Depthwise convolutions and stems, against aten's bits and against exact sums on the CPU."""

import random
from functools import partial
from itertools import product, starmap

import pytest
import torch
import torch.nn.functional as F
from random_convolutions import random_convolution
from torch import nn

import native_core
from native_core.kit.replaying import assert_same_bits, in_both, in_python
from native_ops_image.variants import DEPTHWISE_LENGTHS, DEPTHWISE_STRIDES

pytestmark = pytest.mark.gpu

aten, INF, NAN = torch.ops.aten, float("inf"), float("nan")
HALVES = [torch.bfloat16, torch.float16]
LAST = torch.channels_last


def stock(call, *args, **kwargs):
    with native_core.disabled():
        return call(*args, **kwargs)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def whole(*shape, dtype):
    """Small integers, whose sums are exact in float32 in any order."""
    return torch.randint(-3, 4, shape).to("cuda", dtype)


def depthwise(x, weight, bias=None, stride=1, padding=(1, 1)):
    return aten._conv_depthwise2d(x, weight, weight.shape[2:], bias, [stride] * 2, padding, [1, 1])


def gradients(grad, x, weight, stride=1, padding=(1, 1), mask=(True, True, True)):
    options = [stride] * 2, padding, [1, 1], False, [0, 0], len(weight), mask
    return aten.convolution_backward(grad, x, weight, [len(weight)], *options)


def stem(x, weight, stride, padding):
    return aten.cudnn_convolution(x, weight, padding, stride, [1, 1], 1, False, False, True)


def stem_gradients(grad, x, weight, stride, padding):
    options = stride, padding, [1, 1], False, [0, 0], 1, [False, True, True]
    return aten.convolution_backward(grad, x, weight, [len(weight)], *options)[1:]


def exactly(call, *args):
    """In float64 on the CPU, and then rounded once."""
    results = call(*(a.cpu().double() if torch.is_tensor(a) else a for a in args))
    return torch.utils._pytree.tree_map(lambda result: result.to(args[0]), results)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("stride", DEPTHWISE_STRIDES)
@pytest.mark.parametrize("length", DEPTHWISE_LENGTHS)
def test_every_depthwise_kernel(force, dtype, length, stride):
    """The widths give pieces of each size, and the paddings every shift of the tiles."""
    half = length // 2
    cases = [(height, width, (half, half)) for height, width in ((1, 8), (19, 12), (9, 2), (8, 1))]
    cases += [(length + 9, 16, (rows, half)) for rows in range(length + 2)]
    cases += [(length, length + 4, (0, columns)) for columns in range(length + 2)]
    for height, width, padding in cases:
        x, weight, bias = (
            normal(*shape, dtype=dtype)
            for shape in ((3, 5, height, width), (5, 1, length, length), (5,))
        )
        forward = partial(depthwise, x, weight, bias, stride, padding)
        assert_same_bits(result := in_both(forward), stock(forward))
        backward = partial(gradients, result, x, weight, stride, padding)
        assert_same_bits(in_both(backward)[0], stock(backward)[0])

        given = (whole(*t.shape, dtype=dtype) for t in (result, x, weight))
        backward = partial(gradients, *given, stride, padding)
        assert_equal(in_both(backward), exactly(gradients, *backward.args))


@pytest.mark.parametrize("width", [7, 8])
@pytest.mark.parametrize("stride", DEPTHWISE_STRIDES)
@pytest.mark.parametrize("value", [INF, NAN])
def test_the_padding_is_never_multiplied(force, width, stride, value):
    """So an infinity in a corner of any operand spoils only the sums that aten's does."""
    for operand, corner in product(range(3), (0, -1)):
        x, weight = (
            whole(2, 4, 9, width, dtype=torch.float32),
            whole(4, 1, 3, 3, dtype=torch.float32),
        )
        grad = whole(*stock(depthwise, x, weight, None, stride).shape, dtype=torch.float32)
        (grad, x, weight)[operand][..., corner, corner] = value
        for call in (
            partial(depthwise, x, weight, None, stride),
            partial(gradients, grad, x, weight, stride),
        ):
            assert_equal(in_both(call), stock(call))


def test_negative_zero_keeps_its_sign(ours):
    x, weight = torch.zeros(1, 2, 4, 4, device="cuda"), -torch.ones(2, 1, 3, 3, device="cuda")
    assert ours(depthwise, x, weight, -x.new_zeros(2)).signbit().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_give_the_results_of_their_copies(force, dtype):
    def views(*shape):
        yield whole(shape[0], 2 * shape[1], *shape[2:], dtype=dtype).chunk(2, 1)[1]
        yield whole(*shape[:3], shape[3] + 8, dtype=dtype)[..., 1:-7]
        yield whole(*shape[:3], shape[3] + 2, dtype=dtype)[..., :-2]
        yield whole(*shape[:2], shape[3], shape[2], dtype=dtype).mT
        yield whole(1, *shape[1:], dtype=dtype).expand(shape)
        yield whole(1, 1, 1, 1, dtype=dtype).expand(shape)

    bias = whole(12, dtype=dtype)[::2]
    for x, grad, weight in product(
        views(2, 6, 9, 16), views(2, 6, 9, 16), [*views(6, 1, 3, 3)][1::2]
    ):
        for call in partial(depthwise, x, weight, bias), partial(gradients, grad, x, weight):
            assert_same_bits(
                in_both(call, "conv" if call.func is gradients else "_conv"), stock(call)
            )


def test_each_mask_of_gradients(ours):
    x, weight = normal(2, 4, 6, 6), normal(4, 1, 3, 3)
    every = ours(gradients, x, x, weight)
    for mask in product([False, True], repeat=3):
        if any(mask[:2]):
            wanted = [
                grad if is_wanted else None for grad, is_wanted in zip(every, mask, strict=True)
            ]
            assert_same_bits(ours(gradients, x, x, weight, 1, (1, 1), mask), wanted)


def test_a_filters_gradient_is_added_up_in_float32(ours):
    ones = torch.ones(64, 2, 96, 128, device="cuda", dtype=torch.bfloat16)
    _, of_weight, of_bias = ours(gradients, ones, ones, ones[:2, :1, :3, :3].contiguous())
    assert of_bias.tolist() == of_weight[:, 0, 1, 1].tolist() == [64 * 96 * 128] * 2


def test_offsets_past_32_bits(force):
    """aten's own kernel refuses such a tensor, so the last sample is compared alone."""
    x = torch.zeros(1100, 4, 512, 1024, device="cuda", dtype=torch.bfloat16)
    x[-1], weight = whole(4, 512, 1024, dtype=x.dtype), whole(4, 1, 3, 3, dtype=x.dtype)
    result = in_both(lambda: depthwise(x, weight, None, 2)[-1:].clone(), "_conv")
    assert_same_bits(result, stock(depthwise, x[-1:], weight, None, 2))
    weight = whole(8, 4, 8, 8, dtype=x.dtype)
    result = in_both(lambda: stem(x, weight, [8, 8], [0, 0]))
    assert_equal(result[-1:], exactly(F.conv2d, x[-1:], weight, None, 8))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
@pytest.mark.parametrize(
    "shape, filters, stride, padding",
    [
        ((3, 3, 32, 32), (64, 7, 7), [2, 2], [3, 3]),
        ((2, 3, 13, 19), (70, 3, 5), [1, 2], [2, 1]),
        ((5, 3, 64, 96), (136, 32, 32), [32, 32], [0, 0]),
        ((2, 3, 30, 44), (24, 14, 14), [14, 14], [0, 0]),
        ((2, 4, 9, 24), (8, 15, 8), [1, 4], [14, 4]),
        ((3, 2, 5, 6), (3, 2, 2), [1, 2], [4, 6]),
        ((2, 1, 1, 1001), (72, 1, 10), [1, 5], [0, 0]),
        ((1, 1, 3, 40), (1, 3, 40), [1, 1], [1, 0]),
    ],
    ids=str,
)
def test_stems(ours, dtype, layout, shape, filters, stride, padding):
    x = whole(*shape, dtype=dtype).to(memory_format=layout)
    weight = whole(filters[0], shape[1], *filters[1:], dtype=dtype).to(memory_format=layout)
    shifted = torch.cat([x[..., :1], x], -1)[..., 1:]
    for view in x, shifted, x[:1].expand_as(x):
        result = ours(stem, view, weight, stride, padding)
        assert_equal(result, exactly(F.conv2d, view, weight, None, stride, padding))
        assert result.stride() == stock(stem, view, weight, stride, padding).stride()

        grad = whole(*result.shape, dtype=dtype)
        if len(weight) % 8 == 0:
            for own in grad, grad.to(memory_format=LAST), grad[:1, :1].expand_as(grad):
                call = partial(stem_gradients, own, view, weight, stride, padding)
                assert_equal(found := ours(call), exactly(stem_gradients, *call.args))
                assert found[0].stride() == stock(call)[0].stride()


def test_layouts_where_a_dim_of_one_makes_them_ambiguous(force):
    def strides(results):
        return [result.stride() for result in torch.utils._pytree.tree_leaves(results)]

    def laid_out(*shape):
        x = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
        return x, x.new_zeros(shape[0], *shape[2:], shape[1]).movedim(3, 1)

    wrong = []
    for samples, channels, length, side in product((1, 2), (1, 3), (1, 4), (1, 4)):
        shapes = (samples, channels, *[length * side] * 2), (8, channels, length, length)
        for x, weight, grad in product(*starmap(laid_out, (*shapes, (samples, 8, side, side)))):
            given = x, weight, [length] * 2, [0, 0]
            for call in partial(stem, *given), partial(stem_gradients, grad, *given):
                found, expected = strides(in_python(call)), strides(stock(call))
                if found != expected:
                    wrong.append(f"{call.func} {shapes} {strides([x, weight, grad])}: {expected}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("length, padding", [(7, 3), (3, 1), (2, 0)])
def test_a_nan_reaches_only_the_windows_that_hold_it(force, length, padding):
    """The taps that fill a step up are not read."""
    x, weight = (
        whole(2, 3, 16, 16, dtype=torch.float16),
        whole(8, 3, length, length, dtype=torch.float16),
    )
    x[0, 0, 0, 0] = x[0, 2, 9, -1] = x[1, 2, -1, -1] = NAN
    result = in_both(partial(stem, x, weight, [2, 2], [padding] * 2))
    assert_equal(result, exactly(F.conv2d, x, weight, None, 2, padding))
    given = torch.ones_like(result), x, weight, [2, 2], [padding] * 2
    assert_equal(in_both(partial(stem_gradients, *given)), exactly(stem_gradients, *given))


@pytest.mark.parametrize("length, stride, padding", [(7, 2, 3), (16, 16, 0)])
def test_a_sample_does_not_depend_on_its_batch(length, stride, padding):
    x, weight = (
        normal(33, 3, 224, 224, dtype=torch.bfloat16),
        normal(64, 3, length, length).bfloat16(),
    )
    batch, alone = (
        in_both(partial(F.conv2d, own, weight, None, stride, padding)) for own in (x, x[17:18])
    )
    assert_same_bits(alone, batch[17:18])


@pytest.mark.parametrize("seed", range(6))
def test_sweep(ours, monkeypatch, seed):
    monkeypatch.setattr("random_shapes.MOST_ELEMENTS", 1 << (16, 19, 22)[seed % 3])
    rng, taken = random.Random(seed), 0
    for case in (random_convolution(rng) for _ in range(40)):
        call, x = stock(case.prepare, "cuda")
        if not all(record.kernel for record in native_core.explain(call, x)):
            continue
        taken += 1
        try:
            found, expected = map(torch.utils._pytree.tree_leaves, (ours(call, x), stock(call, x)))
            for own, other in zip(found, expected, strict=True):
                assert own is other is None or (own.dtype, own.stride()) == (
                    other.dtype,
                    other.stride(),
                )
        except AssertionError as error:
            raise AssertionError(f"{case.name}: {error}") from error
    assert taken > 30


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_network_has_stocks_gradients(force, dtype):
    """Through autocast and autograd, with a gradient of the gradient."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2, 1), nn.Tanh(), nn.Conv2d(32, 32, 5, padding="same", groups=32)),
        *(nn.Tanh(), nn.Conv2d(32, 32, 3, 2, groups=32, bias=False)),
    ).cuda()
    x, results = normal(8, 3, 40, 40).requires_grad_(), []

    def step():
        with torch.autocast("cuda", dtype, enabled=dtype in HALVES):
            loss = model(x).float().square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append(torch.autograd.grad(loss + slope.square().sum(), [*model.parameters()]))

    records = native_core.explain(step)
    taken = {(record.op, record.kernel) for record in records}
    assert ("convolution_backward", "depthwise") in taken
    assert (("cudnn_convolution", "stem") in taken) == (dtype in HALVES)
    step(), stock(step)
    for *found, expected in zip(*results, strict=True):
        assert all((own - expected).norm() < 0.02 * expected.norm() for own in found)
