"""Plans, which need no GPU."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planning import plan_of

from native_core.kit.common import specs_of
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, Copy, View, contiguous_strides
from native_cutedsl.device import A100, H100, Device
from native_cutedsl.sorting import spec as sorting
from native_ops_sort import spec as selecting
from native_ops_sort.kernels.network import comparators
from native_ops_sort.ops import OPS
from native_ops_sort.plan import rounding, select, sort
from native_ops_sort.variants import variants

DTYPES = next(op.dtypes for op in OPS if op.name == "sort")
DEVICES = st.sampled_from([A100, H100, Device("sm_89", 89, 128, 99 * 1024)])


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_each_route_reaches_its_kernels(route):
    x, dim = route.arrange(meta(route.rows, route.length))
    assert plan_of(lambda x: x.sort(dim), x, force=True).kernel == route.sort
    assert plan_of(lambda x: x.median(dim), x, force=True).kernel == route.select


@pytest.mark.parametrize(
    "call, x, reason",
    [
        (torch.sort, meta(30, 30), "too small"),
        (torch.sort, meta(4096, 1), "nothing"),
        (torch.sort, meta(2**30), "too long"),
        (torch.sort, meta(64, 64, dtype=torch.float64), "not supported"),
        (lambda x: x.quantile(meta(3), 1), meta(4096, 4096), "one sort"),
    ],
)
def test_declines(call, x, reason):
    assert reason in plan_of(call, x).reason


def test_we_know_how_this_torch_rounds_a_rank():
    lower = torch.arange(101.0).quantile(0.29, interpolation="lower")
    assert lower == (28 if rounding.ATEN_USES_FLOAT64 else 29)


def test_many_quantiles_of_a_row_that_torch_refuses_are_taken():
    q, x = View((99,), (1,), "float32"), View((2**24 + 1,), (1,), "float32")
    assert select.quantile(Context("quantile", H100), x, q).kernel == "bracket"


def random_view(rng):
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 4))]
    x = torch.zeros([size + rng.choice([0, 0, 1]) for size in (*shape, 4)])
    x = x[tuple(slice(size) for size in (*shape, 4))]
    x = x.expand([3 if size == 1 and rng.random() < 0.3 else size for size in x.shape])
    order = rng.sample(range(x.dim()), x.dim())
    return x.permute(order), order.index(x.dim() - 1)


def layouts(plan):
    return [(tuple(o.shape), tuple(o.strides or contiguous_strides(o.shape))) for o in plan.outputs]


def test_outputs_are_laid_out_as_atens():
    rng, at = random.Random(0), Context("quantile", H100, force=True)
    for _ in range(1000):
        (x, dim), keepdim = random_view(rng), rng.random() < 0.5
        q, along = torch.rand([[], [1], [3]][rng.randrange(3)]), rng.choice([dim, None])
        for plan, results in (
            (sort.sort(at, View.of(x), dim), x.sort(dim)),
            (select.kthvalue(at, View.of(x), 2, dim, keepdim), x.kthvalue(2, dim, keepdim)),
            (
                select.quantile(at, View.of(x), View.of(q), along, keepdim),
                [x.quantile(q, along, keepdim)],
            ),
        ):
            assert layouts(plan) == [(tuple(result.shape), result.stride()) for result in results]


@st.composite
def matrices(draw):
    def size(bits):
        return st.integers(0, bits).flatmap(lambda b: st.integers(2**b // 2 + 1, 2**b))

    n = draw(size(29)) + 1
    rows, dtype = draw(size(min(33 - n.bit_length(), 29))), draw(st.sampled_from(DTYPES))
    return View((rows, n), draw(st.sampled_from([(n, 1), (1, rows), (2 * n, 2)])), dtype)


def records(launch, *types):
    entries = iter(launch.arguments[-1])
    return [record(*(next(entries) for _ in record._fields)) for record in types]


def assert_teams_fit(launch, device):
    rows, teams = records(launch, sorting.Rows, sorting.Teams)
    assert teams.count * teams.lanes <= 1024 and teams.pitch % 16 == 0
    assert sorting.SORT_HEADER_BYTES + teams.count * teams.pitch <= device.smem
    return rows, teams


def assert_tiles_fit(launch, device):
    rows, tiles = records(launch, sorting.Rows, sorting.OnesweepGrid)
    size = 32 * tiles.warps * tiles.items
    assert (
        tiles.warps % 2
        and 32 * tiles.warps >= sorting.BINS
        and tiles.items <= launch.spec.max_items
    )
    assert (tiles.count - 1) * size < rows.length <= tiles.count * size < 2**30
    assert (tiles.splits - 1) * tiles.chunk < rows.length <= tiles.splits * tiles.chunk
    assert tiles.clearing_blocks > 0 and 0 < tiles.blocks <= rows.count * tiles.count
    assert rows.count * (tiles.count + 8) * 64 < 2**31  # vectors of scratch to clear
    assert sorting.tile_bytes(launch.spec.dtype, tiles.warps, tiles.items) <= device.smem
    return rows


def assert_buckets_fit(launch, device):
    rows, grid = records(launch, sorting.Rows, sorting.BucketsGrid)
    threads, tile = sorting.BUCKET_THREADS, launch.spec.tile
    assert (grid.tiles - 1) * tile < rows.length <= grid.tiles * tile and grid.tiles <= threads
    assert 1 << grid.bucket_bits < min(4 * threads, tile)  # the bins, and the splitters' room
    assert grid.bucket_bits < grid.sample_bits and 1 << grid.sample_bits <= rows.length
    assert 2 * rows.length <= grid.capacity << grid.bucket_bits and grid.capacity < 2**15
    assert 2 * (sorting.sorter_bytes(threads, grid.capacity) + 8 * threads) + 1024 <= device.smem
    assert sorting.sorter_bytes(sorting.SAMPLE_THREADS, 1 << grid.sample_bits) <= device.smem
    assert max(rows.stride, 8 * rows.out_stride, rows.count << grid.bucket_bits) < 2**31
    return rows


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 4, 37])
def test_long_rows_need_about_the_scratch_that_aten_does_for_one(dtype, rows):
    x = meta(rows, 2_056_368, dtype=dtype)
    scratch = sum(new.shape[0] * ITEMSIZE[new.dtype] for new in plan_of(torch.sort, x).scratch)
    assert scratch <= (16 + dtype.itemsize) * x.shape[1]


@pytest.mark.any_torch
@settings(max_examples=1500)
@given(matrices(), DEVICES)
def test_every_sort_fits_the_gpu(x, device):
    plan = sort.sort(Context("sort", device), x)
    launches = [step for step in plan.launches if not isinstance(step, Copy)]
    assert set(specs_of(plan)) <= set(variants(Context("sort", device)))
    if check := {"onesweep": assert_tiles_fit, "buckets": assert_buckets_fit}.get(plan.kernel):
        counts = [check(launch, device).count for launch in launches]
        assert sum(counts) == x.numel // x.shape[-1]
        return
    (launch,) = launches
    rows, teams = assert_teams_fit(launch, device)
    assert rows.length <= teams.lanes * teams.items < 2**16 and not plan.scratch
    if plan.kernel == "held":
        assert teams.lanes % 64 == 32 and teams.items <= launch.spec.max_items


@settings(max_examples=1000)
@given(matrices().filter(lambda x: x.dtype != "bool"), DEVICES)
def test_every_selection_fits_the_gpu(x, device):
    plan = select.median(Context("median", device), x, 1)
    assert set(specs_of(plan)) <= set(variants(Context("median", device)))
    if plan.kernel == "narrowing":
        assert_teams_fit(plan.launches[-1], device)
    elif plan.kernel == "bracket":
        rows, _, grid = records(
            plan.launches[-1], sorting.Rows, selecting.Request, selecting.BracketGrid
        )
        size, warps = 1 << grid.sample_bits, selecting.BRACKET_THREADS // 32
        step = grid.tiles * warps * selecting.WARP_TILE
        assert (grid.splits - 1) * step < rows.length <= grid.splits * step
        assert sorting.sorter_bytes(sorting.SAMPLE_THREADS, size) + 8 * size <= device.smem
        assert max(size, selecting.WARP_TILE) <= rows.length
        assert grid.stride % 16 == 0 and grid.block_bytes < 2**31
        assert plan.scratch[-1].shape[0] <= max(
            x.numel * ITEMSIZE[x.dtype], 3 * rows.length, 48 << 20
        )


@pytest.mark.any_torch
@pytest.mark.parametrize("size", selecting.NETWORK_SIZES)
def test_the_network_sorts(size):
    rows = torch.cat([torch.randint(2, (size, 1 << 16)), torch.rand(size, 1 << 12).argsort(0)], 1)
    expected = rows.sort(0).values
    for low, high in comparators(size):
        rows[low], rows[high] = rows[[low, high]].aminmax(dim=0)
    assert torch.equal(rows, expected)
