"""Inputs that broke other libraries, on every kernel, beside a stable sort on the CPU."""

from functools import partial
from math import inf, nan

import pytest
import torch

import native_core
from native_core.gate.link import forget
from native_core.kit.accuracy import assert_equal, bits_of
from native_core.kit.replaying import in_both, in_python
from native_ops_sort.ops import OPS
from native_ops_sort.plan import rounding

DTYPES = next(op.dtypes for op in OPS if op.name == "sort")

pytestmark = pytest.mark.gpu


def any_bits(shape, dtype):
    """So floats include subnormals, and NaNs of either sign with payloads."""
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return (raw * (raw > 127) if dtype == torch.bool else raw).view(dtype).squeeze(-1)


def among(values, shape):
    return values[torch.randint(len(values), shape)]


SPECIAL = torch.tensor([0, -(2**31), 0x7F800000, -0x800000, 0x7FC00001, -0x400000, 1, -(2**31) + 1])

DATA = {
    "constant": lambda shape: torch.full(shape, 2.5),
    "four values": lambda shape: torch.randint(4, shape).float(),
    "ascending": lambda shape: torch.randn(shape).sort().values,
    "descending": lambda shape: torch.randn(shape).sort(descending=True).values,
    "masked": lambda shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.99, -inf),
    "low bits": lambda shape: 1 + torch.randint(1024, shape) * 2.0**-23,
    "once bfloat16": lambda shape: torch.randn(shape).bfloat16().float() / 0.7,
    "zeros": lambda shape: among(torch.tensor([0.0, -0.0]), shape),
    "special": lambda shape: among(SPECIAL.int().view(torch.float32), shape),
    "all NaN": lambda shape: among(SPECIAL[4:6].int().view(torch.float32), shape),
    "small, signed": lambda shape: torch.randint(-3, 200, shape),
    "just under two bytes": lambda shape: torch.randint(200, 200 + 2**16, shape).int(),
    "just under four bytes": lambda shape: torch.randint(255, 200 + 2**32, shape),
    "33 bits": lambda shape: torch.randint(-(2**32), 2**32, shape) >> 30 << 30,
    "40 bits": lambda shape: torch.randint(2**40, shape) + 2**60,
    "far from zero": lambda shape: torch.randint(70_000, shape) + 2**62,
    "extremes": lambda shape: among(torch.tensor([-(2**63), 2**63 - 1, 0, -1]), shape),
    "int32 extremes": lambda shape: among(torch.tensor([-(2**31), 2**31 - 1, 0]).int(), shape),
}


def assert_sorts_and_selects(ours, route, data):
    is_bool = data.dtype == torch.bool  # a copy of which would make each byte 0 or 1
    x, dim = route.arrange((data.view(torch.uint8) if is_bool else data).cuda())
    x, keys = x.view(data.dtype), bits_of(data) if is_bool else data

    def assert_is(result, indices):
        values, found = ((part if dim else part.t()).cpu() for part in result)
        assert_equal("indices", found, indices)
        assert_equal("values", bits_of(values), bits_of(data).gather(1, indices))

    for descending in True, False:
        order = keys.sort(dim=1, descending=descending, stable=True).indices
        assert_is(ours(x.sort, dim, descending), order)
    if is_bool:
        return
    for rank in 0, route.length // 3, route.length - 1:
        assert_is(ours(x.kthvalue, rank + 1, dim, True), order[:, rank : rank + 1])
    ours(x.median, dim), ours(x.nanmedian, dim), ours(x.median), ours(x.nanmedian)
    if data.dtype == torch.float32:
        ours(x.quantile, 0.37, dim), ours(x.nanquantile, 0.37, dim)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_bits(ours, route, dtype):
    data = any_bits((route.rows, route.length), getattr(torch, dtype))
    assert_sorts_and_selects(ours, route, data)


@pytest.mark.parametrize("kind", DATA)
def test_hard_data(ours, route, kind):
    assert_sorts_and_selects(ours, route, DATA[kind]((route.rows, route.length)))


def test_medians_of_nans(ours, route):
    data = torch.arange(route.length).flip(0).repeat(route.rows, 1).float()
    data[0, 1:] = nan
    x, dim = route.arrange(data.cuda())
    (median, first_nan), (skipping, only) = ours(x.median, dim), ours(x.nanmedian, dim)
    assert median[0].isnan() and first_nan[0] == 1
    assert skipping[0] == route.length - 1 and only[0] == 0
    assert (median[1:] == (route.length - 1) // 2).all()  # the lower middle


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("op", [torch.quantile, torch.nanquantile], ids=lambda op: op.__name__)
def test_quantiles_are_atens_to_the_bit(ours, route, op, interpolation):
    data = torch.randn(route.rows, route.length, device="cuda")
    data[1::2] = data[1::2].masked_fill(torch.rand_like(data[1::2]) < 0.3, nan)
    x, dim = route.arrange(data)
    several = torch.tensor([0, 0.29, 0.5, 0.5, 0.731, 1], device="cuda").repeat_interleave(2)[::2]
    for q, keepdim in (0.29, False), (several[4], True), (several, False), (several, True):
        with native_core.disabled():
            expected = op(x, q, dim, keepdim, interpolation=interpolation)
        result = ours(op, x, q, dim, keepdim, interpolation=interpolation)
        torch.testing.assert_close(
            result, expected, rtol=0, atol=0, equal_nan=True, check_stride=True
        )


@pytest.mark.parametrize("length, q", [(11, 0.7), (101, 0.29), (100_001, 0.29)])
@pytest.mark.parametrize("in_float64", [False, True])
def test_a_rank_is_rounded_as_each_torch_does(ours, monkeypatch, length, q, in_float64):
    monkeypatch.setattr(rounding, "ATEN_USES_FLOAT64", in_float64)
    forget()
    x = torch.arange(float(length), device="cuda").repeat(5 + in_float64, 1)  # a plan of its own
    whole = round(q * (length - 1))
    assert (ours(x.quantile, q, 1, interpolation="lower") == whole - in_float64).all()
    ours(x.nanquantile, torch.tensor([0.1, q], device="cuda"), 1)
    forget()


def test_a_quantile_of_more_than_2_to_the_24(ours):
    n, q = 2**25 + 1001, torch.tensor(0.9)
    rank = int(q.item() * (n - 1))
    assert rank != int(q * (n - 1))  # which float32 cannot hold
    x = (torch.arange(n, device="cuda") - rank).float().flip(0)
    assert ours(x.quantile, 0.9, interpolation="lower") == 0
    assert ours(x.nanquantile, q.cuda()) == torch.tensor(q.item() * (n - 1) - rank)


def test_a_bad_q_on_the_gpu_gives_nan(ours, route):
    x, dim = route.arrange(torch.randn(route.rows, route.length, device="cuda"))
    q = torch.tensor([nan, -0.1, 0.5, 1.0001, inf, -1e30], device="cuda")
    for interpolation in "linear", "nearest":
        result = ours(x.quantile, q, dim, interpolation=interpolation)
        assert result.isnan().all(1).tolist() == [True, True, False, True, True, True]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x.permute(3, 1, 4, 0, 2),
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[::2, ::2, ::2, ::2, ::2].transpose(0, 2),
        lambda x: x.flatten(2).unfold(2, 60, 7),
    ],
)
def test_views(ours, view):
    x = view(torch.randn(3, 4, 5, 6, 70, device="cuda").round(decimals=1))
    for dim in range(x.dim()):
        for call in x.sort, x.median, lambda dim: x.kthvalue(2, dim):
            with native_core.disabled():
                strides = [part.stride() for part in call(dim)]
            assert [part.stride() for part in ours(call, dim)] == strides
    ours(x.median), ours(x.quantile, 0.37)


def test_out_may_be_the_input(ours, route):
    x, dim = route.arrange(torch.randn(route.rows, route.length, device="cuda").relu())
    x = x.clone()

    def in_place():
        own = x.clone()
        return torch.sort(own, dim, out=(own, torch.empty_like(own, dtype=torch.int64)))

    assert all(map(torch.equal, ours(in_place), ours(x.sort, dim)))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_runs_ours(ours):
    x = torch.randint(4, (256, 257), device="cuda").bfloat16()
    ours(x.median, 1), ours(x.kthvalue, 64), ours(x.argsort)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int64], ids=str)
def test_peak_memory_is_no_more_than_atens(force, route, dtype):
    assert_needs_no_more_than_aten(
        *route.arrange(any_bits((route.rows, route.length), dtype).cuda())
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize(
    "shape, dim", [((4, 2_056_368), 1), ((7, 1_000_003), 1), ((1_000_003, 5), 0)], ids=str
)
def test_several_long_rows_borrow_one_anothers_results(force, dtype, shape, dim):
    x = torch.randint(-(2**62), 2**62, shape, device="cuda").to(dtype)
    for view in x, x.narrow(dim, 1, shape[dim] - 1):
        with native_core.disabled():
            expected = view.sort(dim=dim, stable=True)
        assert all(map(torch.equal, in_both(partial(view.sort, dim)), expected))
        assert_needs_no_more_than_aten(view, dim)


def assert_needs_no_more_than_aten(x, dim):
    def peak():
        torch.cuda.reset_peak_memory_stats()
        x.sort(dim)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    in_both(lambda: x.sort(dim))
    with native_core.disabled():
        stock = peak()
    assert peak() <= stock


def test_hundreds_of_millions_in_a_row(force):
    n = 300_000_007
    x = (torch.arange(n, device="cuda") * 1_000_003 % n).int()  # a permutation
    values, indices = in_python(x.sort)
    assert torch.equal(x[indices], values)
    assert torch.equal(values, torch.arange(n, device="cuda", dtype=torch.int32))
    assert in_both(x.median) == n // 2


def test_more_than_2_to_the_31_elements(force):
    x = torch.zeros(2**15 + 1, 2**16, dtype=torch.int8, device="cuda")
    x[-1, -2] = -1
    values, indices = in_both(lambda: x.kthvalue(1))
    assert (values[-1], indices[-1], indices[:-1].max()) == (-1, 2**16 - 2, 0)


def test_gradients_are_atens(force):
    x = torch.randn(70, 300, device="cuda", requires_grad=True)

    def gradient():
        loss = x.sort().values[:, ::7].sum() + x.median(0).values.sum() + x.quantile(0.3, 1).sum()
        return torch.autograd.grad(loss + x.kthvalue(5).values.sum() + x.nanmedian(), x)[0]

    with native_core.disabled():
        expected = gradient()
    taken = {
        record.op.partition(".")[0] for record in native_core.explain(gradient) if record.kernel
    }
    assert taken >= {"sort", "median", "kthvalue", "nanmedian"} and "quantile" not in taken
    assert torch.equal(gradient(), expected)
