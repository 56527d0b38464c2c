"""Plans, which need no GPU."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from random_calls import FAMILIES
from random_shapes import log_uniform

from native_core.kit.common import listed_specs, plans_of, specs_of
from native_core.kit.plan import Context, Copy, Decline, Launch, View
from native_cutedsl.device import A100, H100, Device
from native_ops_norm.ops import OPS
from native_ops_norm.plan import group, layer, softmax
from native_ops_norm.spec import (
    HEADER_BYTES,
    ColumnGrid,
    GradientGrid,
    GradientsSpec,
    RowGrid,
    RowsSpec,
    column_threads,
)

aten = torch.ops.aten
RTX4090, RTX5090 = Device("sm_89", 89, 128, 99 * 1024), Device("sm_120", 120, 170, 99 * 1024)
DEVICES = [A100, H100, RTX4090, RTX5090]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_of(call, x, device=H100, force=False):
    *_, plan = plans_of(call, x, "cutedsl", device, force)  # after those of the arguments' copies
    return plan


def row_grid(launch):
    return RowGrid(*launch.arguments[-1][: len(RowGrid._fields)])


def gradient_grid(launch):
    return GradientGrid(*launch.arguments[-1][: len(GradientGrid._fields)])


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
        grid = row_grid(plan.launches[0])
        last = x[(-1,) * x.dim()].storage_offset() - x.storage_offset()
        assert grid.first_bytes == 2 * (last + 1)  # no load passes it


@pytest.mark.parametrize("n, streams", [(128_256, False), (262_144, True), (262_145, False)])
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
    def at(op):
        return Context(op, device, force=True, invariant=True)

    first, second = batches
    x, y = View((first, n), (n, 1), "float16"), View((second, n), (n + 3, 1), "float16", align)
    columns = View((n, second), (second, 1), "float16", align)
    calls = (x, 1), (y, 1), (columns, 0)
    assert len({order_of(softmax.forward(at("_softmax"), *call, False)) for call in calls}) == 1
    weights = (x, None), (y, View((n,), (1,), "float16", align, slot=1))
    assert len({order_of(layer.rms(at("rms"), v, (n,), w, None)) for v, w in weights}) == 1


def test_rows_with_gaps_are_gathered_for_the_kernel_of_aligned_ones():
    def plan(x):
        return plan_of(lambda y: aten._softmax_backward_data(x, y, 1, x.dtype), meta(*x.shape))

    gapped = plan(meta(87184, 17)[:, :16])
    assert specs_of(gapped) == specs_of(plan(meta(87184, 16))) and len(gapped.launches) == 1
    assert row_grid(gapped.launches[0]).gathered == 1


def test_a_repeated_row_is_read_through_the_l1_cache():
    (launch,) = plan_of(lambda x: x.softmax(1), meta(1, 64).expand(1 << 20, 64)).launches
    assert row_grid(launch).gathered == 1


def test_a_small_backward_call_fills_the_gpu():
    launch, _ = plan_of(
        partial(layer_backward, trained=True), meta(1536, 768, dtype=torch.float32)
    ).launches
    grid = gradient_grid(launch)
    assert grid.rows <= 2 * grid.down * grid.threads // grid.lanes  # two steps


def test_threads_share_a_group_of_single_elements():
    x, saved = meta(2048, 1024, dtype=torch.float32), [meta(2048, 32, dtype=torch.float32)] * 2
    sizes = 2048, 1024, 1, 32
    plan = plan_of(
        lambda x: aten.native_group_norm_backward(x, x, *saved, x[0], *sizes, [True] * 3), x
    )
    assert row_grid(plan.launches[0]).lane_bits >= 3  # so that their partial sums fill sectors


def test_only_the_operand_that_cannot_be_walked_is_copied():
    x = meta(4096, 4096)
    plan = plan_of(lambda y: torch.ops.aten._softmax_backward_data(x.t(), y, 1, x.dtype), x)
    assert [step.source.slot for step in plan.launches if isinstance(step, Copy)] == [0]


@pytest.mark.parametrize(
    "call, x, reason",
    [
        (lambda x: x.softmax(1), meta(1 << 16, 512, dtype=torch.float32), "floor"),
        (lambda x: x.softmax(1), meta(4096, 4096, dtype=torch.float64), "not supported"),
        (lambda x: x.softmax(1), meta(1 << 20, 1), "nothing"),
        (lambda x: x.softmax(1), meta(8_388_616, 2), "this short"),
        (lambda x: x.softmax(1), meta(1 << 16, 127), "floor"),
        (lambda x: x.softmax(0), meta(1 << 31), "too long"),
        (lambda x: F.layer_norm(x, [96], meta(96).float()), meta(1 << 16, 96), "dtype"),
    ],
)
def test_declines(call, x, reason):
    assert reason in plan_of(call, x).reason


@pytest.mark.parametrize("shape", [(8, 64, 32, 32), (8, 1, 128, 128), (8, 4096, 1, 1)], ids=str)
def test_a_channels_last_group_norm_is_declined_before_torch_2_15(shape, monkeypatch):
    monkeypatch.setattr(group, "KEEPS_CHANNELS_LAST", False)
    x = torch.empty(shape, device="meta", memory_format=torch.channels_last)
    sizes = *shape[:2], shape[2] * shape[3], 1
    plan = group.forward(Context("", H100), View.of(x), None, None, *sizes, 1e-5)
    assert isinstance(plan, Decline) and "channels-last" in plan.reason


@pytest.mark.parametrize(
    "samples, with_input, is_taken", [(4, False, False), (4, True, True), (4096, False, True)]
)
def test_only_a_small_group_norms_parameter_gradients_are_declined(samples, with_input, is_taken):
    x, saved, weight = (View.of(meta(*shape)) for shape in ((samples, 8, 64), (samples, 4), (8,)))
    mask = with_input, True, True
    plan = group.backward(Context("", H100), x, x, saved, saved, weight, samples, 8, 64, 4, mask)
    assert isinstance(plan, Decline) != is_taken


def test_rms_norm_takes_float32s_eps_for_every_dtype():
    plan = layer.rms(Context("", H100), View.of(meta(4096, 4096)), (4096,), None, None)
    assert plan.launches[0].arguments[-2] == torch.finfo(torch.float32).eps


def order_of(plan):
    """All of a plan that a row's bits depend on, or that aten gets the call."""
    if isinstance(plan, Decline):
        return None
    launch = next(step for step in plan.launches if isinstance(step, Launch))
    spec, sizes = launch.spec, launch.arguments[-1]
    if isinstance(spec, RowsSpec):
        grid = row_grid(launch)
        if spec.finish == "waves":  # which test_layouts.py shows to give the same bits
            spec = replace(spec, finish="split", overlap=True)
        return spec, grid.lane_bits, grid.chunk
    if isinstance(spec, GradientsSpec):
        return replace(spec, frozen=False), gradient_grid(launch).lanes
    grid = ColumnGrid(*sizes[: len(ColumnGrid._fields)])
    slices = column_threads(spec.width) >> grid.lane_bits
    return spec.unroll, slices, grid.tiles, grid.splits


def layer_backward(x, trained):
    saved, weight = [meta(len(x), 1, dtype=torch.float32)] * 2, x.new_empty(x.shape[1])
    mask = [True, trained, trained]
    return aten.native_layer_norm_backward(x, x, x.shape[1:], *saved, weight, weight, mask)


def group_backward(x, trained):
    saved, weight = [x.new_empty(len(x), 1)] * 2, x.new_empty(1)
    sizes, mask = (len(x), 1, x.shape[1], 1), [True, trained, trained]
    return aten.native_group_norm_backward(x[:, None], x[:, None], *saved, weight, *sizes, mask)


ROW_CALLS = {
    "softmax": lambda x, trained: x.softmax(1),
    "softmax backward": lambda x, trained: aten._softmax_backward_data(x, x, 1, x.dtype),
    "log_softmax backward": lambda x, trained: aten._log_softmax_backward_data(x, x, 1, x.dtype),
    "layer": lambda x, trained: F.layer_norm(x, x.shape[1:]),
    "layer backward": layer_backward,
    "rms": lambda x, trained: F.rms_norm(x, x.shape[1:]),
    "group": lambda x, trained: F.group_norm(x[:, None], 1),
    "group backward": group_backward,
}


@pytest.mark.any_torch
@pytest.mark.parametrize("name", ROW_CALLS)
def test_neither_the_batch_nor_the_size_of_the_gpu_decides_a_rows_bits(name):
    rng = random.Random(name)
    for _ in range(40):
        length = log_uniform(rng, 2, 1 << 21) * rng.choice([1, 8])
        dtype, orders = rng.choice([torch.float32, torch.bfloat16]), set()
        for rows, sms in (1, 132), (7, 16), (300, 114), (70_000, 132):
            gap = 0 if "group" in name else rng.choice([0, 1, 3, 8])
            x = meta(rows, length + gap, dtype=dtype)[:, gap:]
            call = partial(ROW_CALLS[name], trained=rng.random() < 0.5)
            orders.add(order_of(plan_of(call, x, H100._replace(sms=sms))))
        assert len(orders) == 1, (length, dtype, orders)


@pytest.mark.parametrize("length", [8, 520, 1248, 2568, 4104, 5120, 8192])
def test_a_frozen_layer_norms_blocks_are_resident_together_and_fill_an_sm(length):
    rows = 5_000_000 // length
    launch = plan_of(partial(layer_backward, trained=False), meta(rows, length)).launches[0]
    grid = gradient_grid(launch)
    per_sm = grid.down // H100.sms
    assert launch.spec.frozen and per_sm <= 4 and 512 <= per_sm * grid.threads <= 768


def threads_of_aten(length, inner):
    """That share a column in its softmax along a dim that is not the last. They fix its bits."""
    return 1 if inner > 64 or length < 64 else 1 << min(1024 // inner, length).bit_length() - 1


def test_the_batch_decides_a_columns_bits_only_where_it_does_for_aten():
    rng = random.Random(0)
    for length in [*range(2, 70, 3), *(log_uniform(rng, 64, 1 << 20) for _ in range(40))]:
        orders = {}
        for inner in *range(2, 70), 1000, 1001:
            x = View((rng.choice([1, 100]), length, inner), (length * inner, inner, 1), "float16")
            plan = softmax.forward(
                Context("_softmax", H100._replace(sms=rng.choice([16, 132]))), x, 1, False
            )
            assert orders.setdefault(threads_of_aten(length, inner), order_of(plan)) == order_of(
                plan
            )


@pytest.mark.any_torch
@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
def test_random_plans_fit_the_gpu_and_are_listed(device):
    listed = listed_specs(OPS, "cutedsl", device)
    rng, met = random.Random(device.sms), set()
    for turn in range(400):
        call, x = FAMILIES[["softmax", "norm"][turn % 2]](rng).prepare("meta")
        plan = plan_of(call, x, device, force=True)
        met.update(specs_of(plan))
        for launch in () if isinstance(plan, Decline) else plan.launches:
            if isinstance(launch[0], RowsSpec):
                assert_fits(launch, device)
    assert len(met) > 100 and met <= listed


def assert_fits(launch, device):
    grid = row_grid(launch)
    buffers = (grid.threads >> grid.copy_bits) * launch.spec.staged_inputs
    assert HEADER_BYTES + buffers * grid.buffer_bytes <= device.smem // (
        1 if launch.spec.finish == "cluster" else 2
    )
    assert (grid.splits - 1) * grid.chunk < grid.length <= grid.splits * grid.chunk
    if launch.spec.finish == "cluster":
        assert device.capability >= 90 and 1 < grid.splits <= 8  # a part of a GPU may refuse more
    if launch.spec.finish != "block":  # its joins are the whole block's
        assert grid.threads == 1 << grid.lane_bits > 32


@given(st.integers(1, 40), st.integers(2, 2**31 - 2**25), st.sampled_from(DEVICES))
def test_scratch_is_a_small_part_of_a_long_row(count, length, device):
    x = View((count, length), (length, 1), "bfloat16")
    plan = softmax.forward(Context("_softmax", device, force=True), x, 1, False)
    assert sum(scratch.shape[0] for scratch in plan.scratch) <= x.numel // 100
    assert_fits(plan.launches[0], device)
