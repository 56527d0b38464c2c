"""Inputs that broke other libraries, on every kernel. `ours` checks each beside float64."""

from math import inf, nan

import pytest
import torch

from native_core.kit.replaying import assert_same_bits, in_both, in_python
from native_core.tools.bench.timing import device_time_us

pytestmark = pytest.mark.gpu

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def needs_three_rows(route):
    if route.rows < 3:
        pytest.skip("the route is for a lone row")


def normal(route):
    return torch.randn(route.rows, route.length, device="cuda")


def any_bits(route, dtype):
    shape = route.rows, route.length, dtype.itemsize
    raw = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return (raw * (raw > 127) if dtype == torch.bool else raw).view(dtype).squeeze(-1)


def by_the_tree(rows):
    """The sum that the docs promise: the upper half of each node follows the lower half's total."""
    length = rows.shape[1]
    sums = torch.nn.functional.pad(rows, (0, (1 << (length - 1).bit_length()) - length))
    for bit in range((length - 1).bit_length()):
        halves = sums.view(len(rows), -1, 2, 1 << bit)
        halves[:, :, 1] += halves[:, :, 0, -1:].clone()
    return sums[:, :length]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_sum_has_the_same_bits_in_every_kernel(ours, route, dtype):
    data = normal(route).to(dtype)
    x, dim = route.arrange(data)
    expected = by_the_tree(data.to(torch.promote_types(dtype, torch.float32))).to(dtype)
    assert torch.equal(ours(x.cumsum, dim).movedim(dim, 1), expected)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_sum_of_probabilities_never_steps_down_nor_rises_on_a_zero(ours, route, dtype):
    logits = (4 * normal(route)).masked_fill(normal(route) > 0.5, -inf).index_fill(1, _first(), 0)
    x, dim = route.arrange(logits.softmax(1).to(dtype))
    sums = ours(x.cumsum, dim)
    steps = sums.diff(dim=dim)
    assert (steps >= 0).all() and (steps[x.narrow(dim, 1, route.length - 1) == 0] == 0).all()
    assert (sums.select(dim, -1) - 1).abs().max() < 0.01


def _first():
    return torch.zeros(1, dtype=torch.int64, device="cuda")


def test_float16_is_accumulated_in_float32(ours):
    x = torch.full((500_000,), 0.125, dtype=torch.float16, device="cuda")
    assert torch.equal(ours(x.cumsum, 0), (torch.arange(1, 500_001, device="cuda") / 8).half())


@pytest.mark.parametrize("op", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_a_chain_repeats_while_another_stream_disturbs_it(force, op):
    x, other = 1 + torch.randn(1 << 23, device="cuda") / 1000, torch.cuda.Stream()
    expected = in_both(lambda: op(x, 0))
    for turn in range(50):
        with torch.cuda.stream(other):
            x[: turn << 16].sin()
        assert torch.equal(op(x, 0), expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_as_atens_do(ours, route, dtype):
    x, dim = route.arrange(any_bits(route, dtype))
    ours(x.cumsum, dim), ours(x.cummax, dim)
    if dtype in (torch.int8, torch.int64):
        ours((x | 1).cumprod, dim, dtype=dtype), ours(x.cummin, dim)


@pytest.mark.parametrize(
    "source, result",
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float16),
        (torch.float32, torch.float64),
        (torch.int64, torch.float32),
        (torch.bool, torch.float16),
        (torch.int64, torch.uint8),
        (torch.bool, torch.int32),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape, dim", [((30, 1024), 1), ((1000, 48), 0), ((7, 333), 1)])
def test_the_input_is_cast_first(ours, source, result, shape, dim):
    x = (30 * torch.randn(shape, device="cuda")).to(source)
    assert torch.equal(ours(x.cumsum, dim, dtype=result), x.to(result).cumsum(dim, dtype=result))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products_near_one(ours, route, dtype):
    x, dim = route.arrange((normal(route) / route.length**0.5).exp().to(dtype))
    ours(x.cumprod, dim)


def test_a_zero_stays_before_a_stretch_that_would_overflow(ours, route):
    x, dim = route.arrange(torch.full_like(normal(route), 1e30).index_fill(1, _first(), 0))
    assert not ours(x.cumprod, dim).any()


def test_subnormal_and_huge_factors_cancel(ours, route):
    powers = torch.tensor([2.0**70, 2.0**-140, 2.0**70], device="cuda")
    data = powers[torch.arange(route.length, device="cuda") % 3].expand(route.rows, -1)
    x, dim = route.arrange(data.contiguous())
    assert torch.equal(ours(x.cumprod, dim).movedim(dim, 1), data.double().cumprod(1).float())


@pytest.mark.parametrize("op", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_what_is_not_finite_reaches_only_what_follows(ours, route, op):
    needs_three_rows(route)
    clean = 1 + normal(route) / route.length
    data, middle = clean.clone(), route.length // 2
    data[0, middle], data[1, middle], data[2, middle] = nan, inf, -inf
    data[1, -1] = inf
    (x, dim), (other, _) = route.arrange(data), route.arrange(clean)
    result = ours(op, x, dim)
    assert torch.equal(result.narrow(dim, 0, middle), op(other, dim).narrow(dim, 0, middle))
    last = result.select(dim, -1)
    assert last[0].isnan() and last[1] == inf and not last[2].isnan()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_logcumsumexp_through_whole_tiles_of_minus_infinity(ours, route, dtype):
    needs_three_rows(route)
    data = 10 * normal(route)
    data[0, : route.length * 2 // 3] = data[1, 1:-1] = -inf
    data[2] = data[2].sort().values
    x, dim = route.arrange(data.to(dtype))
    assert not ours(x.logcumsumexp, dim).isnan().any()


def test_logcumsumexp_keeps_a_tiny_result(ours):
    x = torch.full((4, 1000), -30.0, device="cuda").index_fill(1, _first(), 0)
    torch.testing.assert_close(
        ours(x.logcumsumexp, 1), x.cpu().logcumsumexp(1).cuda(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", [torch.cummax, torch.cummin])
def test_the_last_of_ties_and_of_nans_wins(ours, route, op, dtype):
    needs_three_rows(route)
    data = normal(route).round()
    data[0], data[1, 1::2], data[2, :-1] = 0.0, nan, -inf if op is torch.cummax else inf
    data[0, ::2] = -0.0
    x, dim = route.arrange(data.to(dtype))
    (values, indices), expected = ours(op, x, dim), op(x.cpu(), dim)
    assert torch.equal(indices.cpu(), expected.indices)
    assert_same_bits(values.cpu().nan_to_num(), expected.values.nan_to_num())


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[..., 8:],
        lambda x: x.permute(3, 1, 4, 0, 2),
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[..., :1].expand_as(x),
        lambda x: x[::2, ::2, ::2, ::2, ::2].transpose(0, 2),
        lambda x: x.flatten(2).unfold(2, 60, 7),
        lambda x: x.view(3, 2, 2, 5, 2, 3, 8, 9).permute(7, 6, 5, 4, 3, 2, 1, 0),
    ],
)
def test_views(ours, view):
    x = view(torch.randn(3, 4, 5, 6, 72, device="cuda"))
    for dim in range(x.dim()):
        assert ours(x.cumsum, dim).is_contiguous() and ours(x.cummax, dim).values.is_contiguous()


def test_in_place(force, route):
    x, dim = route.arrange(normal(route))
    expected = x.cumsum(dim)
    assert torch.equal(in_python(lambda: x.cumsum_(dim)), expected)


@pytest.mark.parametrize("shape, dim", [((5, 2**29), 1), ((2**21 + 1, 1024), 0)])
def test_more_than_2_to_the_31_elements(force, shape, dim):
    x = torch.ones(shape, dtype=torch.uint8, device="cuda")
    x[-1, -1] = 8
    last = in_python(lambda: x.cumsum(dim, dtype=torch.uint8)).select(dim, -1)
    assert (last[:-1] == shape[dim] % 256).all() and last[-1] == (shape[dim] + 7) % 256


def test_an_expanded_input_takes_no_longer_than_a_dense_one(ours):
    """Read past the L1 cache, its few lines of L2 made it ten times slower."""
    expanded = torch.randn(3, 1, 64, device="cuda").expand(3, 8193, 64)
    ours(torch.cumsum, expanded, 2)
    times = [  # the least of several, since other tests share the GPU
        min(device_time_us(lambda x: x.cumsum(2), x) for _ in range(5))
        for x in (expanded, expanded.contiguous())
    ]
    assert times[0] < 3 * times[1]
