"""The plans of convolutions, which need no GPU."""

import random
from functools import cache

import pytest
import torch
from planning import plan_of
from random_convolutions import random_convolution

from native_core.kit.common import aten_calls, listed_specs
from native_core.kit.plan import Decline, Launch
from native_core.plugin import Workload
from native_cutedsl.device import A100, H100
from native_ops_image.ops import OPS

BACKWARD = "aten.convolution_backward(x, x, w, [len(w)], [1], [1], [1], {}, [0], {}, {})"


def planned(shape, weight, call, dtype="bfloat16", is_last=False):
    case = Workload("", shape, dtype, call, setup=f"w = like(*{weight})", channels_last=is_last)
    return plan_of(*case.prepare("meta"))


@cache
def random_calls():
    rng = random.Random(0)
    return [random_convolution(rng).prepare("meta") for _ in range(400)]


@pytest.mark.parametrize("device", [A100, H100], ids=lambda device: device.arch)
def test_random_calls_need_only_listed_kernels(assert_fits_its_kernel, device):
    plans = (plan_of(call, x, device=device, force=True) for call, x in random_calls())
    steps = (step for plan in plans for step in getattr(plan, "launches", ()))
    met = {step.spec: step for step in steps if isinstance(step, Launch)}
    listed = listed_specs(OPS[-1:], "cutedsl", device)
    assert met.keys() <= listed and len(met) > 0.5 * len(listed)
    for launch in met.values():
        assert_fits_its_kernel(launch)


def test_the_batch_does_not_decide_who_makes_a_samples_result():
    compared = 0
    for call, x in random_calls():
        ((op, args, _),) = aten_calls(call, x)
        if "backward" not in op.name():
            alone, together = (isinstance(plan_of(call, own), Decline) for own in (x[:1], x))
            assert alone == together, call
            compared += len(x) > 1
        elif args[-1][0]:
            assert not isinstance(plan_of(call, x), Decline), call
    assert compared > 100


@pytest.mark.parametrize(
    "channels, weight, call, options, reason",
    [
        (8, (8, 8, 3, 3), "F.conv2d(x, w)", {}, "neither depthwise"),
        (8, (8, 2, 3, 3), "F.conv2d(x, w, groups=4)", {}, "neither depthwise"),
        (8, (16, 1, 3, 3), "F.conv2d(x, w, groups=8)", {}, "one filter for each channel"),
        (8, (8, 1, 3, 3), "F.conv2d(x, w, dilation=2, groups=8)", {}, "dilated"),
        (8, (8, 1, 3, 5), "F.conv2d(x, w, groups=8)", {}, "square"),
        (8, (8, 1, 9, 9), "F.conv2d(x, w, groups=8)", {}, "square"),
        (8, (8, 1, 3, 3), "F.conv2d(x, w, stride=(1, 2), groups=8)", {}, "stride"),
        (8, (8, 1, 3, 3), "F.conv2d(x, w, groups=8)", {"is_last": True}, "channels-last"),
        (
            8,
            (8, 1, 3, 3),
            BACKWARD.format(False, 8, [True] * 3),
            {"is_last": True},
            "channels-last",
        ),
        (8, (8, 1, 3, 3), BACKWARD.format(True, 8, [True] * 3), {}, "transposed"),
        (3, (3, 3, 3, 3), BACKWARD.format(False, 1, [True] * 3), {}, "gradient for an image"),
        (3, (8, 3, 3, 3), "F.conv2d(x, w)", {"dtype": "float32"}, "float32"),
        (3, (8, 3, 16, 16), "F.conv2d(x, w, stride=16)", {}, "too small"),
        (3, (7, 3, 3, 3), "F.conv2d(x, w)", {"is_last": True}, "as quick"),
        (3, (8, 3, 16, 16), "F.conv2d(x, w, padding=1)", {}, "longer than 15"),
    ],
)
def test_other_convolutions_stay_on_aten(channels, weight, call, options, reason):
    assert reason in planned((2, channels, 64, 64), weight, call, **options).reason


@pytest.mark.parametrize(
    "samples, weight, stride, is_last, is_taken",
    [
        (64, (64, 3, 7, 7), 2, True, True),
        (2, (64, 3, 7, 7), 2, True, False),
        (2, (64, 3, 7, 7), 2, False, True),
        (64, (64, 4, 7, 7), 2, True, False),
        (128, (768, 3, 16, 16), 16, False, True),
        (128, (768, 3, 16, 16), 16, True, False),
        (8, (768, 3, 16, 16), 16, False, False),
        (8, (768, 1, 16, 16), 16, False, True),
    ],
)
def test_many_filters_need_many_pixels_to_repay_their_gradient(
    samples, weight, stride, is_last, is_taken
):
    side = (224 - weight[-1]) // stride + 1
    grad = f"x.new_empty({samples}, len(w), {side}, {side})"
    options = f"None, [{stride}], [0], [1], False, [0], 1, [False, True, False]"
    call = f"aten.convolution_backward({grad}, x, w, {options})"
    plan = planned((samples, weight[1], 224, 224), weight, call, is_last=is_last)
    assert plan.kernel == "stem" if is_taken else "as quick" in plan.reason


def test_channels_last_filters_alone_make_a_channels_last_result():
    call = "F.conv2d(x, w.new_empty(len(w), 3, 3, w.shape[1]).movedim(3, 1), groups={})"
    assert planned((2, 3, 66, 66), (64, 3, 3, 3), call.format(1)).outputs[0].strides[1] == 1
    assert "channels-last" in planned((2, 3, 66, 66), (3, 1, 3, 3), call.format(3)).reason


@pytest.mark.parametrize(
    "shape, weight, groups",
    [
        ((1, 2, 1 << 15, 1 << 15), (2, 1, 3, 3), 2),
        ((1 << 20, 64, 16, 16), (64, 1, 3, 3), 64),
        ((1, 3, 1 << 15, 1 << 15), (8, 3, 3, 3), 1),
        ((1 << 20, 3, 64, 64), (8, 3, 3, 3), 1),
    ],
)
def test_numbers_past_32_bits_are_declined(shape, weight, groups):
    assert "32 bits" in planned(shape, weight, f"F.conv2d(x, w, groups={groups})").reason


def test_a_gradients_scratch_does_not_grow_past_the_registers_of_the_gpu():
    call = "aten.convolution_backward(g, x, w, None, [2], [3], [1], False, [0], 1, [0, 1, 0])"
    setup = "w = like(64, 3, 7, 7); g = like(4096, 64, 112, 112)"
    case = Workload("", (4096, 3, 224, 224), "float16", call, setup=setup)
    (parts,) = plan_of(*case.prepare("meta")).scratch
    assert torch.Size(parts.shape).numel() <= H100.sms * 65536
