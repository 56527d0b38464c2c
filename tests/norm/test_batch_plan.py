"""Batch norm's plans, which need no GPU."""

import random
import runpy
from math import prod
from pathlib import Path

import pytest
import torch

from native_core.kit.formats import channels_last_strides
from native_core.kit.plan import Context, Copy, Decline, Launch, Output, View, contiguous_strides
from native_cutedsl.device import H100, PREBUILT
from native_cutedsl.primitives.sizes import Level
from native_ops_norm.plan import batch, group
from native_ops_norm.spec import (
    SUMMARY_BYTES,
    BatchSettings,
    PixelGrid,
    PixelsSpec,
    PlaneGrid,
    PlanesSpec,
    Strides,
    plane_header_bytes,
)

# The entries of a launch's table that come before its grid.
GRID = sum(len(record._fields) for record in (BatchSettings, Level, *[Strides] * 3))


def view(shape, is_last=False, dtype="bfloat16", align=16):
    strides = channels_last_strides(shape) if is_last else contiguous_strides(shape)
    return View(tuple(shape), strides, dtype, align)


def forward(x, training=True, device=H100, force=True, op="native_batch_norm"):
    one = view(x.shape[1:2], dtype="float32")
    return batch.forward(Context(op, device, force), x, *[one] * 4, training, 0.1, 1e-5)


def backward(x, grad=None, training=True, device=H100, force=True, mask=(True,) * 3):
    at, one = (
        Context("native_batch_norm_backward", device, force),
        view(x.shape[1:2], dtype="float32"),
    )
    return batch.backward(at, grad or x, x, *[one] * 5, training, 1e-5, mask)


def grid_of(launch):
    kind = PlaneGrid if type(launch.spec) is PlanesSpec else PixelGrid
    return kind(*launch.arguments[-1][GRID : GRID + len(kind._fields)])


def launches(plan, *kinds):
    return [step for step in plan.launches if type(step) is Launch and type(step.spec) in kinds]


def random_input(rng):
    shape = [int(2 ** rng.uniform(0, bits)) + 1 for bits in (9, 9, 6, 6)]
    shape[1] *= rng.choice([1, 8])
    return view(shape, rng.random() < 0.5, rng.choice(["float32", "float16"]))


@pytest.mark.parametrize("device", PREBUILT.values(), ids=PREBUILT)
def test_the_blocks_fit_the_gpu_and_cover_the_tensor(device):
    rng = random.Random(device.arch)
    for x in (random_input(rng) for _ in range(500)):
        plan = rng.choice([forward, backward])(x, training=rng.random() < 0.8, device=device)
        for launch in launches(plan, PlanesSpec):
            spec, grid = launch.spec, grid_of(launch)
            teams = grid.threads >> grid.lane_bits
            staged = teams * spec.recipe.inputs * (grid.chunk + 2) * spec.slot_bytes
            assert plane_header_bytes(spec.stage) + staged <= device.smem
            assert (grid.splits - 1) * grid.chunk < grid.positions <= grid.splits * grid.chunk
            assert grid.positions * spec.slot_bytes * x.shape[1] >= x.numel * x.itemsize
            assert grid.across * teams >= x.shape[1]
            if spec.stage == "cluster":
                assert device.has_clusters and 1 < grid.splits <= 8 and teams == 1
        for launch in launches(plan, PixelsSpec):
            grid, width = grid_of(launch), launch.spec.width
            assert (grid.rows - 1) * grid.columns + grid.last_columns == x.numel
            assert (
                grid.columns % width == grid.last_columns % width == grid.columns % x.shape[1] == 0
            )
            assert grid.across * width << grid.lane_bits >= grid.columns


def test_scratch_holds_every_partial_summary_and_stays_small():
    rng = random.Random(0)
    for x in (random_input(rng) for _ in range(500)):
        if (plan := rng.choice([forward, backward])(x)).scratch:
            settings = BatchSettings(*plan.launches[-1].arguments[-1][: len(BatchSettings._fields)])
            ((nbytes,),) = [scratch.shape for scratch in plan.scratch]
            assert nbytes == x.shape[1] * (settings.parts + 1) * SUMMARY_BYTES
            assert nbytes <= (2 << 20) + x.numel // (500 if prod(x.shape[2:]) >= 64 else 7)


def order_of(plan):
    """All that decides which elements are added together."""
    steps = launches(plan, PlanesSpec, PixelsSpec)
    ignored = [{"across": 0} if type(s.spec) is PlanesSpec else {"samples": 0} for s in steps]
    return [(s.spec, grid_of(s)._replace(**i)) for s, i in zip(steps, ignored, strict=True)]


@pytest.mark.parametrize("plan", [forward, backward])
@pytest.mark.parametrize("area", [2, 6, 49, 196, 4096, 100_001, 100_004, 1 << 22])
def test_an_instance_norm_is_taken_and_added_alike_in_any_batch(plan, area):
    plans = [
        plan(view([1, channels, area], align=align), device=H100._replace(sms=sms), force=False)
        for channels, align, sms in ((1, 16, 132), (3, 2, 16), (64, 8, 132), (9000, 16, 60))
    ]
    assert all(order_of(other) == order_of(plans[0]) for other in plans)


@pytest.mark.parametrize("batch_size", [1, 2, 500])
def test_in_eval_the_batch_does_not_decide_whether_a_call_is_taken(batch_size):
    x = view([batch_size, 3, 5, 5])
    assert forward(x._replace(dtype="float16"), False, force=False, op="cudnn_batch_norm").kernel
    assert backward(x, training=False, force=False).kernel
    cropped = view([batch_size, 64, 100, 101])._replace(shape=(batch_size, 64, 100, 100))
    assert isinstance(backward(cropped, training=False, force=False), Decline)


@pytest.mark.parametrize(
    "plan, x, training, answer",
    [
        (forward, view([64, 3, 32, 32]), True, "planes+cluster"),
        (forward, view([4, 8, 8, 8]), True, "so small a batch"),
        (forward, view([4, 8, 8, 8]), False, "planes"),
        (forward, view([16, 1 << 20]), True, "so small a batch"),
        (forward, view([16, 1 << 20]), False, "so small a batch"),
        (forward, view([64, 64, 57, 57])._replace(shape=(64, 64, 56, 56)), False, "copying"),
        (forward, view([256, 512, 7, 7]), True, "pixels"),
        (forward, view([32, 2048, 7, 7]), True, "planes"),
        (backward, view([8192, 256]), True, "pixels"),
        (backward, view([8192, 256]), False, "planes this small"),
        (backward, view([64, 64, 56, 56], is_last=True), False, "changes the layout"),
    ],
)
def test_calls_that_would_not_gain_are_declined(plan, x, training, answer):
    found = plan(x, training=training, force=False)
    assert answer in (found.reason if isinstance(found, Decline) else found.kernel)


def test_small_calls_on_which_aten_makes_one_launch_are_declined():
    transposed = View((8, 56, 17), (952, 1, 56), "bfloat16")
    assert "in place" in backward(transposed, view(transposed.shape), False, force=False).reason
    x = view([23, 6, 51, 7], is_last=True)
    assert backward(x, force=False).kernel
    assert "so small" in backward(x, force=False, mask=(False, True, True)).reason


def test_the_second_sample_for_the_centre_lies_inside_its_channel():
    rng = random.Random(1)
    for x in (random_input(rng) for _ in range(200)):
        settings = BatchSettings(
            *forward(x).launches[-1].arguments[-1][: len(BatchSettings._fields)]
        )
        index = settings.middle_bytes // x.itemsize
        assert 0 < index < x.numel and index // x.strides[1] % x.shape[1] == 0


def test_every_test_layout_reaches_its_kernel():
    for maps in runpy.run_path(str(Path(__file__).with_name("test_batch_norm.py")))["MAPS"]:
        for dtype in torch.float32, torch.float16:
            x = maps.arrange(torch.empty(maps.shape, dtype=dtype, device="meta"))
            assert forward(View.of(x)).kernel == maps.kernel, (maps, dtype)


def test_a_gradient_in_another_layout_is_copied_to_where_the_result_goes():
    x, grad = view([8, 64, 32, 32]), view([8, 64, 32, 32], is_last=True)
    plan = backward(x, grad)
    assert plan.launches[0] == Copy(Output(0), grad) and not plan.scratch


def test_a_slice_of_the_channels_is_read_in_place():
    x = view([8, 64, 32, 32], is_last=True)
    plan = backward(x, view([8, 96, 32, 32], is_last=True)._replace(shape=x.shape))
    assert Copy not in map(type, plan.launches)


@pytest.mark.parametrize("samples", [1, 3, 200])
def test_a_channels_last_group_norm_is_ours_where_aten_keeps_that_layout(samples):
    def plan(samples, sms=132, invariant=False):
        x = view([samples, 320, 64, 64], is_last=True)
        at = Context("native_group_norm", H100._replace(sms=sms), invariant=invariant)
        return group.forward(at, x, None, None, samples, 320, prod(x.shape[2:]), 32, 1e-5)

    x = torch.empty(samples, 320, 64, 64, device="meta", memory_format=torch.channels_last)
    if torch.__version__ < "2.15":
        assert "channels-last" in plan(samples).reason
    else:
        assert plan(samples).outputs[0].strides == x.stride()
        assert order_of(plan(samples)) == order_of(plan(7, sms=20))
        assert "another order" in plan(samples, invariant=True).reason
