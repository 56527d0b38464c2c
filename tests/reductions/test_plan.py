import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from native_core.bench.calls import aten_calls
from native_core.kit.dtypes import ITEMSIZE
from native_core.plugin import Decline
from native_cutedsl.device import A100, H100, Device
from native_ops_reductions import calls, overrides
from native_ops_reductions.geometry import Grid
from native_ops_reductions.overrides import OPS
from native_ops_reductions.plan import plan_op
from native_ops_reductions.warm import common_specs
from native_ops_reductions.workloads import workloads

DTYPES = [getattr(torch, name) for name in ITEMSIZE]


def plan(op, x, dim=-1, *, dtype=None, number=None, device=H100, force=True):
    if op == "logsumexp" and not x.is_floating_point():
        dtype = torch.float32
    misalignment = x.storage_offset() * x.element_size() % 16
    view = x.shape, x.stride(), x.dtype, misalignment
    return plan_op(op, *view, dim, False, dtype, number, device, force)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("op", OPS)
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
        assert found.dtypes == tuple(result.dtype for result in results), dtype
        assert found.shape == (3,)


@pytest.mark.parametrize("op", ["sum", "nansum", "mean", "prod", "linalg_vector_norm"])
def test_no_dtype_argument_that_aten_refuses_is_accepted(op, function_of):
    for source in DTYPES:
        for dtype in DTYPES:
            x = torch.ones(3, 5, dtype=source)
            found = plan(op, x, dtype=dtype)
            if not isinstance(found, Decline):
                assert found.dtypes == (function_of(op)(x, dim=-1, dtype=dtype).dtype,)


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


def test_counters_widen_with_the_row():
    short, long = meta(2**31 - 1, dtype=torch.int8), meta(2**31, dtype=torch.int8)
    assert [plan("argmax", x).spec.recipe.idx for x in (short, long)] == ["int32", "int64"]
    assert [plan("count_nonzero", x).spec.recipe.acc for x in (short, long)] == ["int32", "int64"]
    assert plan("sum", meta(2**24, dtype=torch.uint8)).spec.recipe.acc == "int64"


def test_slow_float64_is_a_speed_gate():
    consumer, x = Device("sm_89", 89, 128, 99 * 1024), meta(1 << 24)
    assert "float64" in plan("var", x, device=consumer, force=False).reason
    assert plan("var", x, device=consumer).spec.recipe.acc == "float64"
    assert plan("var", x.half(), device=consumer, force=False).spec.recipe.acc == "float32"


@pytest.mark.parametrize(
    "op, x, dim, number, words",
    [
        ("sum", meta(1024, 1024), 1, None, "too small"),
        ("linalg_vector_norm", meta(8192, 8192), 1, 2.5, "pow"),
        ("all", meta(500_000, 85, 4, dtype=torch.int8), 1, None, "narrow"),
        ("var", meta(5, 1024, 1024).transpose(1, 2), 0, None, "scattered"),
    ],
)
def test_speed_gates_yield_to_force(op, x, dim, number, words):
    assert words in plan(op, x, dim, number=number, force=False).reason
    assert plan(op, x, dim, number=number).kernel


def test_calls_beside_those_gates_are_taken():
    assert plan("sum", meta(8192, 1024), force=False).kernel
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
    grid = Grid(*found.table[: len(Grid._fields)])
    assert grid.threads % 32 == 0 and 1 << grid.lane_bits <= grid.threads <= 1024
    assert (grid.blocks - 1) * grid.block_outputs < grid.outputs <= grid.blocks * grid.block_outputs
    assert grid.splits * found.spec.unroll << grid.lane_bits <= 2**25 and grid.splits < 2**16
    assert found.scratch_bytes <= x.nbytes // 2
    if device is A100:
        assert found.spec.finish != "cluster" and not found.spec.overlap


def test_a_growing_row_needs_few_kernels():
    lengths = {int(1.07**i) + 1 for i in range(270)}
    specs = {plan("argmax", meta(4, n, dtype=torch.bfloat16)).spec for n in lengths}
    assert len(specs) <= 6


def test_corrections_and_orders_share_kernels():
    x = meta(64, 64)
    assert plan("var", x, number=0).spec == plan("var", x, number=2.5).spec
    norms = [plan("linalg_vector_norm", x, number=order) for order in (3.5, -0.5)]
    assert norms[0].spec == norms[1].spec and norms[0].parameter == 3.5


def test_the_common_kernels_serve_other_shapes_of_their_regimes():
    common = common_specs(H100)
    assert len(common) < 100
    assert plan("mean", meta(8192, 5120), force=False).spec in common
    assert plan("argmax", meta(8, 151936, dtype=torch.bfloat16), force=False).spec in common


def test_the_gate_may_decline_every_mid_sized_out_call(monkeypatch):
    plans = {}

    def register(backend, namespace, symbol, key, plan, *_, **__):
        plans[symbol] = plan

    monkeypatch.setattr(overrides, "register_planned_override", register)
    overrides.register()
    for symbol, plan in plans.items():
        op, overload = symbol.split(".")
        arguments = getattr(getattr(torch.ops.aten, op), overload)._schema.arguments
        in_python = any(argument.is_out for argument in arguments) and op != "logsumexp"
        assert (plan(meta(8)).below > 2**23) == in_python, symbol


def test_the_workloads_load():
    assert len({workload.name for workload in workloads()}) == 24


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.name)
def test_scratch_stays_under_two_megabytes_at_ten_times_a_workload(workload, monkeypatch):
    monkeypatch.setattr(calls, "describe", lambda index: H100)
    layout = torch.channels_last if workload.channels_last else torch.contiguous_format
    for grown in [None, *range(len(workload.shape))]:
        shape = [10 * size if d == grown else size for d, size in enumerate(workload.shape)]
        x = meta(*shape, dtype=getattr(torch, workload.dtype)).contiguous(memory_format=layout)
        ((op, args, kwargs),) = aten_calls(workload.function(), x)
        planned = calls.planner_of(op.overloadpacket.__name__)(*args, **kwargs)
        assert planned.scratch_bytes < 2 * 10**6, shape


def test_import_loads_only_the_registration_and_planning_loads_no_dsl():
    script = """
import sys, torch
loaded = {name for name in sys.modules if name.startswith("native_ops_reductions.")}
assert loaded == {"native_ops_reductions.overrides"}, loaded
import native_ops_reductions.calls
assert "cutlass" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
