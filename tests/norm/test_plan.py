"""Plans, which need no GPU."""

import random
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from native_core.kit.common import plans_of, specs_of
from native_core.kit.plan import Context, Copy, Decline, View
from native_cutedsl.device import A100, H100, Device
from native_ops_norm import geometry
from native_ops_norm.ops import OPS
from native_ops_norm.plans import group, layer, rows, softmax
from native_ops_norm.spec import Recipe, RowsSpec
from native_ops_norm.variants import variants

RTX4090, RTX5090 = Device("sm_89", 89, 128, 99 * 1024), Device("sm_120", 120, 170, 99 * 1024)
DEVICES = [A100, H100, RTX4090, RTX5090]
CLIFFS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "cliffs.py"))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_of(call, x, device=H100, force=False):
    *_, plan = plans_of(call, x, "cutedsl", device, force)  # after those of the arguments' copies
    return plan


def test_each_route_reaches_its_kernel(route):
    x, dim = route.arrange(meta(route.rows, route.length, dtype=torch.float32))
    assert plan_of(lambda x: x.softmax(dim), x, force=True).kernel == route.kernel


@pytest.mark.parametrize(
    "x",
    [meta(64, 9, 50257)[:, :-1], meta(64, 9, 50257)[:, -1], meta(64 * 50257 + 1)[1:].view(64, -1)],
    ids=["shifted logits", "last token", "misaligned"],
)
def test_strided_and_misaligned_rows_need_no_copy(x):
    for call in lambda x: x.log_softmax(-1), lambda x: F.layer_norm(x, [50257]):
        plan = plan_of(call, x)
        assert len(plan.launches) == 1 and not plan.scratch
        grid = geometry.RowGrid(*plan.launches[0].arguments[-1][: len(geometry.RowGrid._fields)])
        last = x[(-1,) * x.dim()].storage_offset() - x.storage_offset()
        assert grid.first == 2 * (last + 1)  # no load passes it


@pytest.mark.parametrize("n, streams", [(128_256, False), (160_004, True), (160_005, False)])
def test_a_cluster_that_cannot_hold_both_inputs_holds_the_gradient(n, streams):
    x = meta(5, n, dtype=torch.float32)
    plan = plan_of(lambda y: torch.ops.aten._log_softmax_backward_data(x, y, 1, x.dtype), x)
    assert specs_of(plan)[0].streams == streams


@given(
    st.integers(2, 300_000),
    st.lists(st.integers(1, 70_000), min_size=2, max_size=2),
    st.sampled_from([2, 4, 8, 16]),
    st.sampled_from(DEVICES),
)
def test_in_the_batch_invariant_mode_the_length_alone_chooses(n, batches, align, device):
    def choice(plan):
        launch = next(step for step in plan.launches if not isinstance(step, Copy))
        if isinstance(launch.spec, RowsSpec):
            grid = geometry.RowGrid(*launch.arguments[-1][: len(geometry.RowGrid._fields)])
            return launch.spec, grid.lane_bits, grid.piece
        return launch.spec.depth, launch.spec.finish, launch.arguments[-1][1]

    def at(op):
        return Context(op, device, force=True, invariant=True)

    first, second = batches
    x, y = View((first, n), (n, 1), "float16"), View((second, n), (n + 3, 1), "float16", align)
    columns = View((n, second), (second, 1), "float16", align)
    calls = (x, 1), (y, 1), (columns, 0)
    assert len({choice(softmax.forward(at("_softmax"), *call, False)) for call in calls}) == 1
    weights = (x, None), (y, View((n,), (1,), "float16", align, slot=1))
    assert len({choice(layer.rms(at("rms"), v, (n,), w, None)) for v, w in weights}) == 1


def test_only_the_operand_that_cannot_be_walked_is_copied():
    x = meta(4096, 4096)
    plan = plan_of(lambda y: torch.ops.aten._softmax_backward_data(x.t(), y, 1, x.dtype), x)
    assert [step.source.slot for step in plan.launches if isinstance(step, Copy)] == [0]


@pytest.mark.parametrize(
    "call, x, reason",
    [
        (lambda x: x.softmax(1), meta(4, 1024), "too small"),
        (lambda x: x.softmax(1), meta(64, 1024), "too small"),
        (lambda x: x.softmax(1), meta(1 << 16, 512, dtype=torch.float32), "floor"),
        (lambda x: x.softmax(1), meta(4096, 4096, dtype=torch.float64), "not supported"),
        (lambda x: x.softmax(1), meta(1 << 20, 1), "nothing"),
        (lambda x: x.softmax(0), meta(1 << 31), "too long"),
        (lambda x: F.rms_norm(x, [4096]), meta(8, 4096), "too small"),
        (lambda x: F.layer_norm(x, [96], meta(96).float()), meta(1 << 16, 96), "dtype"),
    ],
)
def test_declines(call, x, reason):
    assert reason in plan_of(call, x).reason


@pytest.mark.parametrize("shape", [(8, 64, 32, 32), (8, 1, 128, 128), (8, 4096, 1, 1)], ids=str)
def test_a_channels_last_group_norm_is_declined(shape):
    x = torch.empty(shape, device="meta", memory_format=torch.channels_last)
    sizes = *shape[:2], shape[2] * shape[3], 1
    plan = group.forward(Context("", H100), View.of(x), None, None, *sizes, 1e-5)
    assert isinstance(plan, Decline) and "channels-last" in plan.reason


def test_rms_norm_takes_float32s_eps_for_every_dtype():
    plan = layer.rms(Context("", H100), View.of(meta(4096, 4096)), (4096,), None, None)
    assert plan.launches[0].arguments[-2] == torch.finfo(torch.float32).eps


@given(st.integers(1, 24).flatmap(lambda bits: st.integers(2, 2**bits)), st.sampled_from(DEVICES))
def test_a_rows_order_can_be_fixed_apart_from_the_batch(length, device):
    """Without the row count, the tiling is the one that a large batch gets."""
    recipe = Recipe("layer", False, "bfloat16", "bfloat16")
    width = next(width for width in recipe.widths if length % width == 0)
    fixed = rows.choose_tiling(recipe, width, length, device)
    assert fixed == rows.choose_tiling(recipe, width, length, device, rows=1 << 20)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
def test_random_plans_fit_the_gpu_and_are_listed(device):
    listed = {spec for op in OPS for spec in variants(Context(op.name, device))}
    rng, met = random.Random(device.sms), set()
    for turn in range(400):
        call, x = CLIFFS["FAMILIES"][["softmax", "norm"][turn % 2]](rng).prepare("meta")
        plan = plan_of(call, x, device, force=True)
        met.update(specs_of(plan))
        for launch in () if isinstance(plan, Decline) else plan.launches:
            if isinstance(launch[0], RowsSpec):
                assert_fits(launch, device)
    assert len(met) > 100 and met <= listed


def assert_fits(launch, device):
    grid = geometry.RowGrid(*launch.arguments[-1][: len(geometry.RowGrid._fields)])
    rooms = (grid.threads >> grid.crew_bits) * launch.spec.held
    assert geometry.HEADER_BYTES + rooms * grid.room <= device.smem // 2
    assert (grid.pieces - 1) * grid.piece < grid.length <= grid.pieces * grid.piece
    if launch.spec.finish == "cluster":
        assert device.capability >= 90 and 1 < grid.pieces <= (16 if device == H100 else 8)
    if launch.spec.finish != "block":  # its joins are the whole block's
        assert grid.threads == 1 << grid.lane_bits > 32


@given(st.integers(1, 40), st.integers(2, 2**31 - 2**25), st.sampled_from(DEVICES))
def test_scratch_is_a_small_part_of_a_long_row(count, length, device):
    x = View((count, length), (length, 1), "bfloat16")
    plan = softmax.forward(Context("_softmax", device, force=True), x, 1, False)
    assert sum(scratch.shape[0] for scratch in plan.scratch) <= x.numel // 100
    assert_fits(plan.launches[0], device)
