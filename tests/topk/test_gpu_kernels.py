"""Every kernel, on the inputs that have broken other top-k implementations."""

import pytest
import torch

import native_core
from native_ops_topk import topk_cache_info
from native_ops_topk.ops import DTYPES

pytestmark = pytest.mark.gpu

# name: (rows, n, k, kernel). Between them they take every path of every kernel.
REGIMES = {
    "team": (37, 250, 8, "register"),
    "warp": (9, 1024, 50, "register"),
    "fused": (5, 12289, 20, "groups"),
    "split": (3, 300001, 50, "groups"),
    "ungrouped": (3, 3001, 1000, "groups"),
    "whole-row": (3, 2500, 2500, "groups"),
    "radix": (2, 320001, 15000, "radix"),
}
regimes = pytest.mark.parametrize("rows, n, k, kernel", REGIMES.values(), ids=REGIMES)


@regimes
@pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_hard_data(exact, sample, distributions, dtype, largest, rows, n, k, kernel):
    for name in distributions:
        x = sample(name, (rows, n), getattr(torch, dtype)).cuda()
        exact(x, k, largest=largest, kernel=kernel, note=name)


@regimes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8], ids=str)
def test_unsorted(exact, sample, distributions, dtype, rows, n, k, kernel):
    for name in distributions:
        exact(sample(name, (rows, n), dtype).cuda(), k, sorted=False, kernel=kernel, note=name)


@regimes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_views(exact, sample, dtype, rows, n, k, kernel):
    """Whatever surrounds a view would win, were it read."""

    def surrounded(shape, view):
        x = view(torch.full(shape, 127, dtype=dtype, device="cuda"))
        return x.copy_(sample("normal", x.shape, dtype).clamp(max=126))

    for offset in (1, 3):
        flat = surrounded([rows * n + 8], lambda b, at=offset: b[at : at + rows * n])
        exact(flat.view(rows, n), k, kernel=kernel)
    exact(surrounded([rows, 3, n], lambda b: b[:, -1, :]), k, kernel=kernel)
    exact(surrounded([3, 3, 3, n + 1], lambda b: b[::2, :2, 1:, 1:]), k, kernel=kernel)
    exact(surrounded([n], lambda b: b).expand(rows, n), k, kernel=kernel)
    exact(surrounded([n + 1], lambda b: b[1:]), k, kernel=kernel)


@regimes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_dims(exact, sample, distributions, dtype, rows, n, k, kernel):
    for name in distributions:
        exact(
            sample(name, (rows, n), dtype).t().contiguous().cuda(), k, 0, kernel=kernel, note=name
        )
    x = sample("normal", (2, n, 3, 2), dtype).cuda()
    exact(x, k, 1, kernel=kernel)
    exact(x.contiguous(memory_format=torch.channels_last), k, 1, kernel=kernel)
    exact(x[0, :, 1, 1], k, kernel=kernel)
    exact(x[:, :1, 0, 0].expand(2, n), k, kernel=kernel)


@regimes
@pytest.mark.parametrize("sorted", [True, False])
@pytest.mark.usefixtures("deterministic")
def test_repeatable_in_deterministic_mode(exact, ours, sample, sorted, rows, n, k, kernel):
    x = sample("normal", (rows, n), torch.bfloat16).cuda()
    first = exact(x, k, sorted=sorted, kernel=kernel)
    for _ in range(20):
        assert torch.equal(ours(torch.topk, x, k, sorted=sorted).indices, first.indices)


@pytest.mark.parametrize("k", [64, 257, 704, 1023])
def test_four_distinct_values(exact, sample, k):
    exact(sample("four-valued", (600, 8192)).cuda(), k)


@pytest.mark.parametrize("n, k", [(140_001, 15_000), (9001, 3000)])
@pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])
def test_a_large_k_of_a_few_float32_rows_takes_the_best_buckets(
    exact, sample, distributions, n, k, largest
):
    for name in distributions:
        exact(sample(name, (2, n)).cuda(), k, largest=largest, kernel="buckets", note=name)


def test_one_crowded_bucket(exact):
    rng = torch.Generator().manual_seed(0)
    exact((1 + 0.245 * torch.rand(33, 16385, generator=rng)).cuda(), 2048)


def test_tiny_rows(exact, sample):
    for n in range(1, 20):
        x = sample("four-valued", (70, n)).cuda()
        for k in {1, (n + 1) // 2, n}:
            exact(x, k)


@pytest.mark.parametrize("rows, n", [(2, 2_000_003), (1, 40_000_003)])
def test_radix_on_stretches_of_one_and_of_several_batches(exact, rows, n):
    x = torch.randn(rows, n, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    for data in x, x.round(), x.sort().values, 1 + x * 1e-5:
        exact(data, 3000, kernel="radix")


def test_whole_sort_of_a_long_row(exact, sample):
    for name in ("normal", "four-valued"):
        exact(sample(name, (1_000_003,)).cuda(), 1_000_003, kernel="onesweep")
        exact(sample(name, (1_000_003,)).cuda(), 200_003, kernel="radix")


@pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])
@pytest.mark.parametrize(
    "shape, dim, k, kernel",
    [
        ((37, 1), 1, 1, "counted"),
        ((37, 9), 1, 2, "counted"),
        ((250, 301), 0, 8, "held"),
        ((2, 70001), 1, 50000, "onesweep"),
        ((70001, 40), 0, 40000, "onesweep"),
        ((121, 70001), 1, 40000, "onesweep"),  # in two batches
    ],
)
def test_int64_is_sorted(exact, sample, shape, dim, k, kernel, largest):
    small = sample("four-valued", shape, torch.int64)
    for x in small, sample("normal", shape, torch.int32).long() << 32 | small:
        exact(x.cuda(), k, dim, largest, kernel=kernel)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    "shape, dim, k",
    [((8193,), 0, 1), ((3, 70_001), 1, 700), ((2, 9001, 5), 1, 33), ((3_000_001,), 0, 20_000)],
)
def test_long_rows_of_int64_play_a_tournament(exact, sample, shape, dim, k, largest):
    """With ties between groups, and with the worst value, which also pads the last group."""
    small, limits = sample("four-valued", shape, torch.int64), torch.iinfo(torch.int64)
    worst = torch.full(shape, limits.min if largest else limits.max)
    one_winner_last = worst.index_fill(dim, torch.tensor([shape[dim] - 1]), 0)
    for x in (
        small,
        sample("normal", shape, torch.int32).long() << 32 | small,
        worst,
        one_winner_last,
    ):
        exact(x.cuda(), k, dim, largest, kernel="tournament")
    exact(small.cuda().repeat_interleave(2, -1)[..., 1::2], k, dim, largest, kernel="tournament")


@pytest.mark.parametrize(
    "rows, n, dtype",
    [
        (1, 2**30 + 5, torch.float32),
        (5, 2**30 + 1, torch.int8),
        (2**17 + 1, 2**14, torch.bfloat16),
        (2**23 + 1, 2**8, torch.float16),
    ],
)
def test_beyond_32_bit_offsets(ours, rows, n, dtype):
    x = torch.zeros(rows, n, dtype=dtype, device="cuda")
    x[-1, -1] = 1
    values, indices = ours(torch.topk, x, 2)
    assert (values[-1].tolist(), indices[-1].tolist()) == ([1, 0], [n - 1, 0])
    assert (indices[:-1] == torch.arange(2, device="cuda")).all()
    del x
    torch.cuda.empty_cache()


def test_a_row_too_long_for_32_bit_indices_declines(force):
    x = torch.zeros(2**31 + 1, dtype=torch.int8, device="cuda")
    x[-1] = 1
    (record,) = native_core.explain(torch.topk, x, 1)
    assert "32-bit" in record.reason


def test_a_growing_row_compiles_few_kernels(ours):
    x = torch.randn(4, 32768, device="cuda")
    before = topk_cache_info().misses
    for n in [*range(16, 1100), *range(1100, 32769, 61)]:
        ours(torch.topk, x[:, :n], 16)
    assert topk_cache_info().misses - before <= 8
