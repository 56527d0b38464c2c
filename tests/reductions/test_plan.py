import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from native_core.kit.common import common_specs, plans_of
from native_core.kit.dtypes import ITEMSIZE, type_name
from native_core.kit.plan import Context, View
from native_core.plugin import Decline
from native_cutedsl.device import A100, H100, Device
from native_ops_reductions.ops import OPS
from native_ops_reductions.plan.reduction import reduction
from native_ops_reductions.spec import Grid
from native_ops_reductions.workloads import workloads

DTYPES = [getattr(torch, name) for name in ITEMSIZE]

NAMES = [op.name for op in OPS]


def plan(op, x, dim=-1, *, dtype=None, number=None, device=H100, force=True):
    at = Context(op, device, force)
    return reduction(at, View.of(x), dim, dtype=dtype and type_name(dtype), correction=number)


def spec_of(*arguments, **options):
    return plan(*arguments, **options).launches[0].spec


def dtypes(plan):
    return tuple(getattr(torch, output.dtype) for output in plan.outputs)


def scratch_bytes(plan):
    return sum(scratch.shape[0] for scratch in plan.scratch)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("op", NAMES)
def test_every_dtype_gets_atens_result_types_or_is_left_to_atens_error(op, function_of):
    for dtype in DTYPES:
        x = torch.ones(3, 5, dtype=dtype)
        found = plan(op, x)
        try:
            results = function_of(op)(x, dim=-1)
        except RuntimeError:
            assert isinstance(found, Decline), dtype
            continue
        results = results if isinstance(results, tuple) else (results,)
        assert dtypes(found) == tuple(result.dtype for result in results), dtype
        assert found.outputs[0].shape == (3,)


@pytest.mark.parametrize("op", ["sum", "nansum", "mean", "prod", "linalg_vector_norm"])
def test_no_dtype_argument_that_aten_refuses_is_accepted(op, function_of):
    for source in DTYPES:
        for dtype in DTYPES:
            x = torch.ones(3, 5, dtype=source)
            found = plan(op, x, dtype=dtype)
            if not isinstance(found, Decline):
                assert dtypes(found) == (function_of(op)(x, dim=-1, dtype=dtype).dtype,)


@pytest.mark.parametrize(
    "op, x, dim, number, words",
    [
        ("sum", meta(4, 4, dtype=torch.complex64), 0, None, "complex64"),
        ("amax", meta(4, 4, dtype=torch.float8_e4m3fn), 0, None, "float8"),
        ("sum", meta(4, 4), 2, None, "out of range"),
        ("sum", meta(4, 4), (1, -1), None, "repeated"),
        ("sum", meta(4, 0), 1, None, "nothing"),
        ("sum", meta(0, 4), 1, None, "nothing"),
        ("argmax", meta(4, 1), 1, None, "nothing"),
        ("any", meta(4, 4), (), None, "empty list"),
        ("var", meta(4, 4), 1, 4, "freedom"),
        ("var", meta(4, 4), 1, math.nan, "freedom"),
        ("sum", meta(*[2] * 10), (0, 2, 4, 6, 8), None, "nested loops"),
        ("sum", meta(2**31, 2), 1, None, "too many"),
        ("sum", meta(2**34), 0, None, "too many"),
    ],
)
def test_declines_say_why(op, x, dim, number, words):
    assert words in plan(op, x, dim, number=number).reason


def test_a_repeating_view_is_taken_where_aten_would_first_widen_it():
    windows = meta(40, 3000, dtype=torch.int16).unfold(1, 600, 1)
    assert plan("sum", windows, (0,), force=False).kernel
    assert "repeats" in plan("amax", windows, (0,), force=False).reason


def test_a_large_repeating_view_is_taken_unless_its_rows_are_short():
    assert plan("sum", meta(1, 1 << 16).expand(256, -1), (1,), force=False).kernel
    assert plan("amax", meta(1, 1 << 20).expand(16, -1), (0,), force=False).kernel
    assert "repeats" in plan("sum", meta(1 << 20).unfold(0, 32, 1), (1,), force=False).reason
    assert "repeats" in plan("sum", meta(1).expand(1 << 25), (0,), force=False).reason


def test_many_short_rows_that_repeat_are_declined_only_in_a_wide_type():
    wide, narrow = (
        meta(1 << 17, 5, 1, dtype=t).expand(-1, -1, 3) for t in (torch.int64, torch.int32)
    )
    assert "repeats" in plan("argmin", wide, 1, force=False).reason
    assert plan("argmin", narrow, 1, force=False).kernel


def test_a_mean_that_may_be_in_the_l2_cache_stays_on_aten():
    assert "L2" in plan("mean", meta(4882, 2048), force=False).reason
    assert plan("mean", meta(16384, 2048), force=False).kernel


@pytest.mark.parametrize("rows", [1, 2, 4, 9])
def test_a_cluster_is_no_larger_than_every_part_of_a_gpu_takes(rows):
    (launch,) = plan("argmax", meta(rows, 60_000)).launches
    grid = Grid(*launch.arguments[-1][: len(Grid._fields)])
    assert launch.spec.finish == "cluster" and grid.splits <= 8


def test_counters_widen_with_the_row():
    short, long = meta(2**31 - 1, dtype=torch.int8), meta(2**31, dtype=torch.int8)
    assert [spec_of("argmax", x).recipe.idx for x in (short, long)] == ["int32", "int64"]
    assert [spec_of("count_nonzero", x).recipe.acc for x in (short, long)] == ["int32", "int64"]
    assert spec_of("sum", meta(2**24, dtype=torch.uint8)).recipe.acc == "int64"


@pytest.mark.parametrize("op", NAMES)
def test_only_float64_accumulates_in_float64(op):
    consumer = Device("sm_89", 89, 128, 99 * 1024)
    for x in meta(1 << 24), meta(4096, 4096), meta(4096, 4096, dtype=torch.float16):
        assert spec_of(op, x, device=consumer, force=False).recipe.acc != "float64"
    assert spec_of("sum", x, dtype=torch.float32).recipe.acc == "float32"


def test_aminmax_of_everything_with_keepdim_is_atens():
    """On CUDA, torch 2.11 drops the dims all the same."""
    at, x = Context("aminmax", H100, True), View.of(meta(2048, 2048))
    assert isinstance(reduction(at, x, keepdim=True), Decline) and reduction(at, x).kernel


@pytest.mark.parametrize(
    "op, x, dim, number, words",
    [
        ("sum", meta(1024, 1024), 1, None, "too small"),
        ("linalg_vector_norm", meta(8192, 8192), 1, 2.5, "pow"),
        ("all", meta(500_000, 85, 4, dtype=torch.int8), 1, None, "narrow"),
        ("sum", meta(4096, 1, 64).expand(-1, 64, -1), 2, None, "repeats"),
        ("sum", meta(2**20).unfold(0, 32, 1), 1, None, "repeats"),
        ("aminmax", meta(45, 28, 337, 1).expand(-1, -1, -1, 7), 1, None, "repeats"),
        ("prod", meta(3209, 8353), 0, None, "arithmetic"),
        ("var", meta(5, 1024, 1024).transpose(1, 2), 0, None, "scattered"),
        ("nansum", meta(64, 32, 64, 256), (0, 2), None, "in one load"),
        ("sum", meta(*[16] * 6), (0, 2, 4), None, "read as rows"),
    ],
)
def test_speed_thresholds_yield_to_force(op, x, dim, number, words):
    assert words in plan(op, x, dim, number=number, force=False).reason
    assert plan(op, x, dim, number=number).kernel


def test_calls_beside_those_thresholds_are_taken():
    assert plan("sum", meta(16384, 1024), force=False).kernel
    assert plan("sum", meta(8192, 2048, dtype=torch.bfloat16), force=False).kernel
    assert plan("sum", meta(16384, 64), force=False).kernel
    assert plan("sum", meta(1024, 1024, dtype=torch.bool), force=False).kernel
    assert plan("linalg_vector_norm", meta(1024, 1024), number=3, force=False).kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpu_tests_reach_the_kernels_they_name(route, dtype):
    x, dim = route.arrange(meta(route.outputs, route.count, dtype=dtype))
    assert plan("sum", x, dim).kernel == route.kernel


@given(
    st.lists(st.floats(0, 13), min_size=3, max_size=3),
    st.sampled_from([0, 1, 2, (0, 2), (1, 2), None]),
    st.sampled_from(DTYPES),
    st.sampled_from([A100, H100]),
)
def test_launches_are_legal_and_scratch_is_small(powers, dim, dtype, device):
    x = meta(*(int(2**power) + 1 for power in powers), dtype=dtype)
    found = plan("aminmax", x, dim, device=device)
    if isinstance(found, Decline):
        assert x.numel() > 2**30
        return
    ((spec, arguments),) = found.launches
    grid = Grid(*arguments[-1][: len(Grid._fields)])
    assert grid.threads % 32 == 0 and 1 << grid.lane_bits <= grid.threads <= 1024
    assert (grid.blocks - 1) * grid.block_outputs < grid.outputs <= grid.blocks * grid.block_outputs
    assert grid.splits * spec.unroll << grid.lane_bits <= 2**25 and grid.splits < 2**16
    assert scratch_bytes(found) <= x.nbytes // 2
    if device is A100:
        assert spec.finish != "cluster" and not spec.overlap


def test_a_mid_sized_matrix_takes_one_launch_down_its_columns():
    kernels = [plan("sum", meta(n, 1024), 0).kernel for n in (2000, 3000, 8000)]
    assert kernels == ["columns", "columns", "columns+split"]


def test_a_growing_row_needs_few_kernels():
    lengths = {int(1.07**i) + 1 for i in range(270)}
    specs = {spec_of("argmax", meta(4, n, dtype=torch.bfloat16)) for n in lengths}
    assert len(specs) <= 6


def test_corrections_and_orders_share_kernels():
    x = meta(64, 64)
    assert spec_of("var", x, number=0) == spec_of("var", x, number=2.5)
    norms = [plan("linalg_vector_norm", x, number=order).launches[0] for order in (3.5, -0.5)]
    assert norms[0].spec == norms[1].spec and norms[0].arguments[-2] == 3.5


@pytest.mark.any_torch
def test_the_common_kernels_serve_other_shapes_of_their_regimes():
    common = {spec for spec in common_specs("cutedsl", H100) if hasattr(spec, "levels")}
    assert len(common) < 200
    for workload in workloads():
        (found,) = plans_of(*workload.prepare("meta"), "cutedsl", H100)
        assert found.launches[0].spec in common
    assert spec_of("mean", meta(8192, 5120), force=False) in common
    assert spec_of("argmax", meta(8, 151936, dtype=torch.bfloat16), force=False) in common


def test_an_out_call_is_planned_like_any_other():
    x = meta(32, 128256)
    calls = lambda x: x.argmax(1), lambda x: torch.argmax(x, 1, out=meta(32, dtype=torch.int64))
    functional, with_out = (plans_of(call, x, "cutedsl", H100) for call in calls)
    assert functional == with_out and functional[0].kernel


def test_the_workloads_load():
    assert len({workload.name for workload in workloads()}) == 24


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.name)
def test_scratch_stays_under_two_megabytes_at_ten_times_a_workload(workload):
    layout = torch.channels_last if workload.channels_last else torch.contiguous_format
    for grown in [None, *range(len(workload.shape))]:
        shape = [10 * size if d == grown else size for d, size in enumerate(workload.shape)]
        x = meta(*shape, dtype=getattr(torch, workload.dtype)).contiguous(memory_format=layout)
        (planned,) = plans_of(workload.function(), x, "cutedsl", H100)
        assert scratch_bytes(planned) < 2 * 10**6, shape


def test_import_loads_only_the_registration_and_planning_loads_no_dsl():
    script = """
import sys, torch
loaded = {name for name in sys.modules if name.startswith("native_ops_reductions.")}
assert loaded == {"native_ops_reductions.ops"}, loaded
import native_ops_reductions.plan.reduction
assert "cutlass" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
