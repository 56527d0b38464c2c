"""Kernels that read a transposed input in place, or work in waves, keep the usual kernels' bits."""

import pytest
import torch
import torch.nn.functional as F

from native_core.kit.common import plans_of, specs_of
from native_core.kit.plan import Copy
from native_core.kit.replaying import assert_same_bits
from native_cutedsl.device import H100

TRANSPOSED = {
    "sequences": lambda new, length: new(3, length, 301).mT,
    "matrix": lambda new, length: new(length, 2050).t(),
    "planes": lambda new, length: new(2, length, 7, 9).permute(0, 2, 3, 1),
    "slice": lambda new, length: new(5, length + 1, 40)[::2, 1:, 3:].mT,
}
VIEWS = pytest.mark.parametrize("view", TRANSPOSED.values(), ids=TRANSPOSED)
LENGTHS = pytest.mark.parametrize("length", [56, 96, 768, 1280])


def only_plan(call, x):
    (plan,) = plans_of(call, x, "cutedsl", H100, force=True)
    return plan


@VIEWS
@LENGTHS
def test_a_transposed_input_is_not_copied(view, length):
    x = view(lambda *shape: torch.empty(shape, device="meta"), length)
    grad, saved = x.new_empty(x.shape), [x.new_empty(*x.shape[:-1], 1)] * 2
    for call in (
        lambda x: F.layer_norm(x, [length]),
        lambda x: torch.ops.aten.native_layer_norm_backward(
            grad, x, [length], *saved, None, None, [True, False, False]
        ),
    ):
        plan = only_plan(call, x)
        assert specs_of(plan)[0].transposes
        assert not any(isinstance(step, Copy) for step in plan.launches)


@pytest.mark.gpu
@VIEWS
@LENGTHS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_transposed_input_gives_the_bits_of_a_contiguous_one(ours, view, length, dtype):
    def new(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    x, (weight, bias), aten = view(new, length), new(2, length), torch.ops.aten
    grad = new(*x.shape)

    def everything(x):
        layer = ours(aten.native_layer_norm, x, [length], weight, bias, 1e-5)
        rms = ours(aten._fused_rms_norm, x, [length], weight, 1e-5)
        arguments = grad, x, [length], *layer[1:], weight, bias
        return [
            *layer,
            *rms,
            *ours(aten.native_layer_norm_backward, *arguments, [True] * 3),
            ours(aten.native_layer_norm_backward, *arguments, [True, False, False])[0],
            *ours(aten._fused_rms_norm_backward, grad, x, [length], rms[1], weight, [True] * 2),
        ]

    assert_same_bits(everything(x), everything(x.contiguous()))


def test_many_large_groups_go_in_waves():
    def kernel(samples):
        x = torch.empty(samples, 8, 1000, 520, device="meta", dtype=torch.float16)
        return only_plan(lambda x: F.group_norm(x, 2), x).kernel

    assert (kernel(1), kernel(7)) == ("rows+split", "rows+waves")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_waves_give_the_bits_of_two_launches(ours, dtype):
    x = torch.randn(7, 8, 1000, 520, device="cuda").to(dtype)
    weight, bias = torch.randn(2, 8, device="cuda").to(dtype)
    alone = [ours(F.group_norm, sample, 2, weight, bias) for sample in x.split(1)]
    assert_same_bits(ours(F.group_norm, x, 2, weight, bias), torch.cat(alone))
