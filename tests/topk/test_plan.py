"""Problems and NVIDIA plans, which need neither a GPU nor the DSL."""

import math
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from native_core.kit.common import listed_specs, plans_of
from native_core.kit.plan import Context, Copy, View
from native_core.plugin import Decline
from native_cutedsl.device import A100, B200, H100, Device
from native_cutedsl.primitives.sizes import vector_width
from native_ops_topk.cuda.plan import topk
from native_ops_topk.cuda.spec import MAXIMA_THREADS, RADIX_THREADS, Grid, GroupsSpec, RegisterSpec
from native_ops_topk.ops import DTYPES, OPS
from native_ops_topk.plan import describe_problem
from native_ops_topk.workloads import topk_arguments, workloads

CONSUMER = Device("sm_86", 86, 82, 99 * 1024)


def problem_of(x, *arguments):
    return describe_problem(View.of(x), *arguments)


def plan(x, *arguments, device=H100, force=False):
    return topk(Context("topk", device, force), View.of(x), *arguments)


def spec_of(x, *arguments, **options):
    return plan(x, *arguments, **options).launches[-1].spec


def scratch_bytes(chosen):
    return sum(math.prod(s.shape) * getattr(torch, s.dtype).itemsize for s in chosen.scratch)


def meta(*shape, dtype="float32"):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def sizes(bits):
    """Roughly log-uniform, up to 2**bits."""
    return st.integers(0, bits).flatmap(lambda b: st.integers(2**b // 2 + 1, 2**b))


@st.composite
def calls(draw):
    n = draw(sizes(30))
    k = min(draw(sizes(n.bit_length())), n)
    x = meta(draw(sizes(min(37 - n.bit_length(), 30))), n, dtype=draw(st.sampled_from(DTYPES)))
    x, dim = (x.t().contiguous(), 0) if draw(st.booleans()) else (x, 1)
    return x, k, dim, draw(st.booleans()), draw(st.booleans())


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    x = torch.arange(2 ** len(shape) * torch.Size(shape).numel()).view([2 * s for s in shape])
    steps = [draw(st.sampled_from([slice(None), slice(None, None, 2), slice(1)])) for _ in shape]
    return x.int()[tuple(steps)].permute(draw(st.permutations(range(len(shape)))))


@given(views(), st.data())
def test_a_problem_addresses_the_same_elements(x, data):
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    k = data.draw(st.integers(1, x.shape[dim]))
    problem = problem_of(x, k, dim)
    batch = [axis.size for axis in problem.batch]
    rows = x.as_strided([*batch, k], [*(a.stride for a in problem.batch), problem.stride])
    out = torch.full(x.narrow(dim, 0, k).shape, -1, dtype=x.dtype)
    out_strides = [*(axis.out_stride for axis in problem.batch), problem.out_stride]
    out.as_strided([*batch, k], out_strides).copy_(rows)
    assert torch.equal(out, x.narrow(dim, 0, k))


@pytest.mark.any_torch
@settings(max_examples=1500)
@given(calls(), st.sampled_from([A100, H100, B200, CONSUMER]))
def test_every_problem_has_a_plan_within_the_kernels_limits(call, device):
    problem, chosen = problem_of(*call), plan(*call, device=device, force=True)
    assume(chosen.kernel not in ("held", "buckets", "onesweep"))  # tested with `sort`
    spec, arguments = chosen.launches[-1]
    tiling = Grid(*arguments[-len(Grid._fields) :])
    n, k, size = problem.n, problem.k, problem.itemsize
    assert (spec.dtype, spec.largest) == (problem.dtype, problem.largest)
    assert tiling.smem <= device.smem
    assert not getattr(spec, "overlap", False) or device.capability >= 90

    if isinstance(spec, RegisterSpec):
        assert n <= 4 * spec.quads * spec.lanes
        assert k <= spec.maxima * spec.lanes and k < spec.candidates * spec.lanes
        return
    vectors = n // vector_width(size, spec.strided)
    assert tiling.groups % 4 == 0 and tiling.pitch % 16 == 0
    if isinstance(spec, GroupsSpec):
        assert tiling.capacity >= min(n, k + k // 8 + 4)
        if tiling.groups:
            assert k <= (vectors - 1) >> tiling.group_bits
            assert vectors <= tiling.groups << tiling.group_bits
        if spec.split:
            assert tiling.groups and tiling.group_bits >= 1
            grid = tiling.blocks * (MAXIMA_THREADS if spec.strided else problem.rows)
            assert grid < 2**31
    else:
        warps = tiling.blocks * RADIX_THREADS // 32
        assert vectors <= warps * tiling.capacity << tiling.group_bits

    assert scratch_bytes(chosen) <= problem.rows * max(n * size // 4, 7 * k * (size + 8))


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.name)
def test_workloads_are_accepted(workload):
    x = meta(*workload.shape, dtype=workload.dtype)
    (chosen,) = plans_of(workload.function(), x, "cutedsl", H100)
    assert not isinstance(chosen, Decline)


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.name)
def test_memory_grows_about_tenfold_at_ten_times_a_workload(workload):
    def memory(shape):
        x = meta(*shape, dtype=workload.dtype)
        problem = problem_of(x, *topk_arguments(workload.function(), x))
        outputs = problem.rows * problem.k * (problem.itemsize + 8)
        return scratch_bytes(plan(x, *topk_arguments(workload.function(), x))), outputs

    scratch, outputs = memory(workload.shape)
    for grown in range(len(workload.shape)):
        shape = [10 * size if d == grown else size for d, size in enumerate(workload.shape)]
        assert memory(shape)[0] <= 11 * (scratch or outputs), shape


@pytest.mark.parametrize("rows", [1, 8, 32, 256, 4096, 100_000])
@pytest.mark.parametrize("k", [1, 2, 8, 16, 50, 256, 2048])
def test_a_growing_row_needs_few_kernels(rows, k):
    lengths = [*range(k, 1100, 3), *range(max(k, 1100), 32769, 101)]
    assert len({spec_of(meta(rows, n), k, force=True) for n in lengths}) <= 8


@pytest.mark.parametrize(
    "x, arguments, reason",
    [
        (meta(), (1,), "scalar"),
        (meta(4, 9), (10,), "k is out"),
        (meta(4, 9), (-1,), "k is out"),
        (meta(4, 9), (1, 2), "dim is out"),
        (meta(4, 9), (1, -3), "dim is out"),
        (meta(4, 9), (0,), "empty"),
        (meta(0, 9), (1,), "empty"),
    ],
)
def test_calls_that_are_left_to_aten(x, arguments, reason):
    assert reason in problem_of(x, *arguments).reason


@pytest.mark.parametrize(
    "x, reason",
    [
        (meta(2**31), "32-bit"),
        (meta(2**31, 2), "32-bit"),
        (meta(3, 3, 3, 3, 9)[:2, :2, :2, :2], "axes"),
    ],
)
def test_limits_hold_even_when_forced(x, reason):
    assert reason in plan(x, 1, force=True).reason


def test_a_huge_batch_of_columns_keeps_thread_numbers_in_32_bits():
    assert not spec_of(meta(2**17, 2**18, dtype="int8"), 2000, 0).split


def test_a_large_k_of_a_small_float32_input_is_sorted_in_buckets():
    shapes = (2, 140_001), (64, 140_001), (2, 320_001)
    assert [plan(meta(*shape), 15_000).kernel for shape in shapes] == ["buckets", "radix", "radix"]


def test_long_columns_are_read_side_by_side():
    assert spec_of(meta(1_500_000, 24, dtype="float16"), 4000, 0).split


@pytest.mark.parametrize(
    "call, kernel",
    [
        ((meta(400_000, 12), 20_000, 0), "radix"),
        ((meta(3000, 10_000, dtype="uint8"), 4500, 1, True, False), "groups"),
        ((meta(2**24, dtype="int64"), 2**20), "onesweep"),
        ((meta(100_000, 100, dtype="int64"), 10), "counted"),
    ],
)
def test_force_lifts_the_speed_thresholds(call, kernel):
    assert "aten" in plan(*call).reason
    assert plan(*call, force=True).kernel == kernel


@pytest.mark.parametrize(
    "rows, n, k, sorted, is_taken",
    [
        (100_000, 70, 2, False, True),
        (100_000, 90, 2, False, False),
        (100_000, 120, 60, True, True),
        (3, 105, 1, True, False),
        (1000, 140, 2, True, False),
        (2, 3000, 2, True, False),
        (2000, 3000, 2, False, True),
        (1, 50_000, 2, False, True),
        (30, 50_000, 2, True, True),
        (30, 50_000, 2000, True, False),
        (30, 50_000, 20_000, True, True),
    ],
)
def test_int64_is_taken_where_sorting_or_a_tournament_gains(rows, n, k, sorted, is_taken):
    assert hasattr(plan(meta(rows, n, dtype="int64"), k, -1, True, sorted), "kernel") == is_taken


def test_every_kernel_has_a_family_for_the_cache_info():
    own = [s for s in listed_specs(OPS, "cutedsl", H100) if "topk" in type(s).__module__]
    assert {spec.family for spec in own} == {"register", "groups", "radix", "tournament"}


def test_most_of_a_very_long_row_is_sorted():
    assert plan(meta(2**24), 2**23).kernel == "onesweep"
    assert plan(meta(2**24), 2**23, -1, True, False).kernel == "radix"


def test_short_rows_are_packed_only_in_a_large_input():
    assert len(plan(meta(256, 8), 128, 0).launches) == 1
    chosen = plan(meta(7, 256, 300, 2), 128, -3)
    assert isinstance(chosen.launches[0], Copy) and not chosen.launches[1].spec.strided
    assert chosen.scratch[0].strides == meta(7, 300, 2, 256).permute(0, 3, 1, 2).stride()


def test_other_dtypes_are_left_to_aten():
    (chosen,) = plans_of(lambda x: x.topk(1), meta(4, 9, dtype="float64"), "cutedsl", H100)
    assert "float64" in chosen.reason


def test_it_may_be_imported_before_torch(python):
    done = python.code(
        """
        import native_ops_topk.cuda.plan, native_ops_topk.check, native_core
        assert "topk" in native_core.get_dsl_operations("cutedsl")
        """
    )
    assert "native-ops" not in done.stderr


def test_planning_imports_no_dsl():
    code = "import sys, native_ops_topk.cuda.plan; sys.exit('cutlass' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_large_sort_shares_its_buffers_between_batches():
    x = meta(167, 301_832, dtype="float16")
    chosen = plan(x, 75_090)
    assert chosen.kernel == "onesweep" and scratch_bytes(chosen) < x.nbytes
