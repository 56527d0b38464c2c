"""Plans, which need no GPU."""

import random
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from planning import plan_of
from random_images import has_atens_bits, random_image_call

from native_core.kit.common import aten_calls, listed_specs, plans_of, specs_of
from native_core.kit.plan import Decline, Launch
from native_core.plugin import Workload
from native_cutedsl.device import H100, PREBUILT
from native_ops_image import tiling
from native_ops_image.ops import OPS
from native_ops_image.plan import windows
from native_ops_image.spec import CUBIC, SLOPE_BITS
from native_ops_image.workloads import convolution, image

aten = torch.ops.aten


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@cache
def random_calls():
    rng = random.Random(0)
    return [random_image_call(rng).prepare("meta") for _ in range(1200)]


@pytest.mark.any_torch
def test_random_calls_need_only_listed_kernels_and_most_of_them(assert_fits_its_kernel):
    met, rng = {}, random.Random(0)
    for call, x in random_calls():
        device = rng.choice(list(PREBUILT.values()))
        plan = plan_of(call, x, device=device._replace(sms=rng.randint(4, 200)), force=True)
        assert set(specs_of(plan)) <= listed(device)
        met |= {step.spec: step for step in getattr(plan, "launches", ()) if type(step) is Launch}
    for launch in met.values():
        assert_fits_its_kernel(launch)
    assert len(met.keys() & listed(H100)) > 0.7 * len(listed(H100))


@cache
def listed(device):
    return listed_specs(OPS[:1], "cutedsl", device)


@pytest.mark.any_torch
def test_the_batch_does_not_decide_where_atens_bits_ignore_it():
    compared = 0
    for call, x in random_calls()[:700]:
        ((op, args, _),) = aten_calls(call, x)
        has_atomics = "backward" in op.name() and not re.search(
            "nearest|:avg_pool2d|grid", op.name()
        )
        if has_atens_bits(op.name()) or has_atomics:  # whose bits change from run to run
            continue

        def takes(samples, op=op, args=args):
            def resized(value):
                if torch.is_tensor(value):
                    return value.as_strided((samples, *value.shape[1:]), value.stride())
                is_shape = "upsample" in op.name() and len(value or ()) == args[0].dim()
                return [samples, *value[1:]] if is_shape else value

            given = [resized(a) if isinstance(a, torch.Tensor | list) else a for a in args]
            return not isinstance(plan_of(lambda _: op(*given), given[0]), Decline)

        assert takes(1) == takes(len(x)), call
        compared += len(x) > 1
    assert compared > 100


@pytest.mark.parametrize("workload", image() + convolution(), ids=lambda workload: workload.name)
def test_we_take_the_workloads(workload):
    assert specs_of(plan_of(*workload.prepare("meta")))


@pytest.mark.parametrize(
    "setup, call",
    [
        ("", "aten.upsample_bilinear2d_backward(x, [6, 6], [1, 1, 4, 4], False)"),
        ("", "aten.upsample_bicubic2d_backward(x, [6, 6], [1, 1, 4, 4], True)"),
        ("y = like(1, 1, 9, 9)", "aten._adaptive_avg_pool2d_backward(x, y)"),
        ("i = x.long()", "aten.adaptive_max_pool2d_backward(x, x, i)"),
        ("y = like(1, 1, 4, 4)", "aten.reflection_pad2d_backward(x, y, [1, 1, 1, 1])"),
        ("p = like(1, 6, 6, 2)", "aten.grid_sampler_2d_backward(x, x, p, 0, 0, False, [1, 1])"),
    ],
)
def test_deterministic_mode_takes_the_smallest_gradients(deterministic, setup, call):
    call, x = Workload("", (1, 1, 6, 6), "float32", call, setup=setup).prepare("meta")
    assert specs_of(plans_of(call, x, "cutedsl", H100)[-1])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_line_holds_every_tap_of_its_tile(is_transposed):
    rng, tiled = random.Random(0), 0
    for _ in range(300):
        inputs, outputs = (rng.randint(200, 20000) * 4 for _ in range(2))
        reach = windows.resized(CUBIC, inputs, outputs, None, True, False).reach(is_transposed)
        one, width = windows.unchanged(1).reach(False), rng.choice([1, 2, 4])
        if not (tile := tiling.choose_lines([reach, one, one], 1, 8, width, H100)):
            continue
        tiled += 1
        columns, slope = tile.rows[0], (reach.sources << SLOPE_BITS) // reach.targets
        for start in 0, rng.randint(0, reach.targets - columns), reach.targets - columns:
            origin = max((start * slope >> SLOPE_BITS) - reach.before, 0) & -width
            origin = min(origin, tile.lines.last_origin)
            last = (start + columns - 1) * reach.sources // reach.targets + reach.after
            assert min(last, reach.sources - 1) < origin + tile.lanes * width <= reach.sources
    assert tiled > 200


@pytest.mark.parametrize(
    "call, x, reason",
    [
        (lambda x: F.interpolate(x, scale_factor=2), meta(1, 8, 1 << 22), "invalid or unusual"),
        (
            lambda x: torch.ops.aten.upsample_linear1d_backward(x, [1 << 20], [1, 8, 2], False),
            meta(1, 8, 1 << 20),
            "thousands of positions",
        ),
        (lambda x: F.avg_pool2d(x, 2), meta(1, 2, 1 << 15, 1 << 15), "32 bits"),
        (
            lambda x: F.grid_sample(x, meta(1, 9, 9, 2), "bicubic", align_corners=False),
            meta(1, 8, 9, 9),
            "modes",
        ),
    ],
)
def test_limits(call, x, reason):
    assert reason in plan_of(call, x, force=True).reason


def test_wide_windows_along_one_dim_that_do_not_overlap_stay_on_aten():
    x = meta(4096, 12, 216)
    assert "as quick" in plan_of(lambda x: F.avg_pool1d(x, 7), x).reason
    assert plan_of(lambda x: F.avg_pool1d(x, 7, 1), x).kernel == "planes"
