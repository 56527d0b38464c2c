"""Kinds of input that have broken other libraries, on every kernel."""

import math
from functools import partial

import pytest
import torch

import native_core
from native_core.kit.replaying import in_both, in_python
from native_core.plugin import settings

pytestmark = pytest.mark.gpu

both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


def noise(route, dtype):
    return torch.randn(route.outputs, route.count, device="cuda").to(dtype)


def with_few_outputs(route):
    """Over a thousand short reductions take plain float32."""
    return route._replace(outputs=min(route.outputs, 1000))


def with_specials(data):
    data[0], data[1], data[2] = -math.inf, math.nan, math.inf
    data[3, :-1] = -math.inf
    data[4, -1] = math.inf
    data[5, 1::2] = -math.nan
    data[6, 0], data[6, -1] = math.inf, math.nan
    data[7, 0], data[7, -1] = -math.inf, math.inf
    return data


@both_widths
def test_each_element_is_read_exactly_once(route, dtype, ours):
    data = torch.randint(-8, 9, (route.outputs, route.count), device="cuda")
    x, dim = route.arrange(data.to(dtype))
    assert torch.equal(ours(lambda x: x.sum(dim), x), data.cpu().sum(1).to(x))


@both_widths
def test_the_first_extreme_or_nan_is_reported(route, dtype, ours):
    if route.layout == "segments":
        x, _ = route.arrange(noise(route, dtype).round())
        ours(lambda x: x.transpose(0, 1).argmax(), x)
        return
    ramp = torch.arange(route.count, device="cuda").to(dtype).expand(route.outputs, -1)
    zeros = noise(route, dtype).sign() * 0
    lone = torch.zeros_like(zeros)
    lone[
        range(route.outputs), [(-1) ** i * (i // 2) % route.count for i in range(route.outputs)]
    ] = 1
    for data in with_specials(noise(route, dtype).round()), ramp.clone(), -ramp, zeros, lone:
        x, dim = route.arrange(data)
        values, indices = ours(lambda x, dim=dim: x.max(dim), x)
        assert torch.equal(indices.cpu(), data.cpu().argmax(1))
        chosen = data.gather(1, indices[:, None])[:, 0]
        assert torch.equal(values.signbit() & (values == 0), chosen.signbit() & (chosen == 0))


@both_widths
def test_variance_does_not_cancel(route, dtype, ours):
    low, high = (2281.25, 2281.5) if dtype == torch.float32 else (2272, 2288)
    data = torch.where(noise(route, dtype) > 0, low, high).to(dtype)
    data[0], data[1] = 0.1, torch.finfo(dtype).min
    x, dim = route.arrange(data)
    variance, mean = ours(lambda x: torch.var_mean(x, dim), x)
    assert variance[:2].tolist() == [0, 0] and torch.equal(mean[:2], data[:2, 0])

    x, dim = route.arrange(with_specials(noise(route, dtype)))
    assert ours(lambda x: torch.var_mean(x, dim), x)[0][:8].isnan().all()


@pytest.mark.parametrize("count", [2, 3, 8, 100])
@pytest.mark.parametrize("dim", [0, 1])
def test_short_variances_far_from_zero(count, dim, ours):
    ramps = torch.arange(count * 65536.0, device="cuda").view(-1, count) / 7
    for data in 10000 + torch.randn_like(ramps), ramps:
        x = data.t().contiguous() if dim == 0 else data
        error = ours(lambda x: x.std(dim), x) - data.double().std(1)
        assert error.abs().max() < 1e-6 * data.double().std(1).max()


def test_float32_sums_are_rounded_once(route, ours):
    """Plain float32 is some ulps of the partial sums off, which here are far above the result."""
    route = with_few_outputs(route)
    data = noise(route, torch.float32)
    data[:, 0] -= data.double().sum(1) - 0.01
    x, dim = route.arrange(data)
    found = ours(lambda x: x.sum(dim), x)
    torch.testing.assert_close(found, data.double().sum(1).float(), rtol=2.5e-7, atol=0)


def test_what_overflows_on_the_way_stays_finite_and_infinities_stay(route, ours):
    data = with_specials(noise(route, torch.float32))
    x, dim = route.arrange(data)
    expected = torch.tensor([-1, 0, 1, -1, 1, 0, 0, 0]) * math.inf  # 0 * inf is NaN
    for op in torch.sum, torch.mean:
        found = ours(partial(op, dim=dim), x)[:8].cpu()
        torch.testing.assert_close(found, expected, equal_nan=True)

    route = with_few_outputs(route)
    data = noise(route, torch.float32).abs().clamp(1, 3)
    data[0], data[1], data[2] = torch.finfo().min, data[1] * 1e38, data[2] * 1e-35
    x, dim = route.arrange(data)
    torch.testing.assert_close(
        ours(lambda x: x.mean(dim), x), data.double().mean(1).float(), rtol=3e-7, atol=0
    )
    x, dim = route.arrange(data := noise(route, torch.float32).clamp(-3, 3) * 6e18)
    norms = ours(lambda x: torch.linalg.vector_norm(x, dim=dim), x)
    torch.testing.assert_close(norms, data.double().norm(dim=1).float(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_float32_means_of_halves(dtype, force, monkeypatch):
    x = torch.randn(3, 2000, 512, device="cuda").to(dtype)
    with monkeypatch.context() as patch:
        patch.setattr(settings, "check", True)
        in_python(lambda: x.mean(1, dtype=torch.float32))
    limits = torch.finfo(dtype)
    x[0, :, 0], x[0, :, 1] = limits.min, limits.tiny * limits.eps
    assert torch.equal(in_both(lambda: x.mean(1, dtype=torch.float32))[0, :2], x[0, 0, :2].float())


@pytest.mark.parametrize("dim", [0, 1])
def test_no_order_of_factors_overflows_a_product(dim, force):
    data = 1 + torch.randn(70, 1028, device="cuda") / 64
    data[:, ::2] *= 2.0**100
    data[:, 1::2] /= 2.0**100
    data[0, 1], data[1, 0], data[2, 1], data[3, 1] = 0, math.inf, math.nan, 1e-42
    expected = data.cpu().double().cumprod(1)[:, -1].float()
    x = data if dim else data.t().contiguous()
    found = in_both(lambda: x.prod(dim)).cpu()
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0, equal_nan=True)


@both_widths
def test_logsumexp_of_infinities_and_nan(route, dtype, ours):
    data = with_specials(noise(route, dtype) * 30)
    x, dim = route.arrange(data)
    inf, nan = math.inf, math.nan
    expected = torch.tensor([-inf, nan, inf, data[3, -1], inf, nan, nan, inf], dtype=dtype)
    found = ours(lambda x: x.logsumexp(dim), x)[:8].cpu()
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


def test_nan_reaches_both_extremes(route, ours):
    x, dim = route.arrange(with_specials(noise(route, torch.float16)))
    if route.layout == "segments":  # aminmax takes one dim
        extremes = ours(lambda x: (x.amin(dim), x.amax(dim)), x)
    else:
        extremes = ours(lambda x: x.aminmax(dim=dim), x)
    assert torch.stack(extremes)[:, [1, 5, 6]].isnan().all()


def test_a_half_mean_does_not_overflow(route, ours):
    x, dim = route.arrange(noise(route, torch.float16).fill_(40000))
    assert ours(lambda x: x.mean(dim), x).tolist() == [40000] * route.outputs


def test_any_of_uint8_is_uint8(route, ours):
    data = noise(route, torch.uint8).zero_()
    data[1, 0], data[2, -1], data[3, route.count // 2] = 128, 2, 1
    x, dim = route.arrange(data)
    result = ours(lambda x: x.any(dim), x)
    assert result.dtype == torch.uint8 and result[:5].tolist() == [0, 1, 1, 1, 0]


def test_runs_streams_and_graph_replays_give_the_same_bits(route, ours):
    x, dim = route.arrange(noise(route, torch.float32))
    other = route.arrange(noise(route, torch.float32))[0]

    def call(x):
        return torch.stack(torch.var_mean(x, dim))

    expected = [ours(call, x), ours(call, other)]
    streams, found = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for i in range(20):
        with torch.cuda.stream(streams[i % 2]):
            found.append(call((x, other)[i % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[i % 2]) for i, result in enumerate(found))

    graph, inputs = torch.cuda.CUDAGraph(), [x.clone(), other]
    with torch.cuda.graph(graph):
        replayed = call(x)
    for i in range(20):
        x.copy_(inputs[i % 2])
        graph.replay()
        assert torch.equal(replayed, expected[i % 2])


def test_odd_rows_at_every_alignment_of_both_ends(ours):
    data = torch.randint(1, 256, (1024,), dtype=torch.uint8, device="cuda")
    for skew in range(16):
        for rows in 2, 3, 5, 17, 200 + skew:
            ours(lambda x: x.sum(1), data[skew : skew + 3 * rows].view(rows, 3))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_runs_our_kernel(ours):
    ours(lambda x: x.sum(0), torch.randn(40003, 24, device="cuda"))


def test_a_copy_on_write_input_stays_shared(force):
    x = torch._lazy_clone(torch.randn(40, 1031, device="cuda"))
    assert native_core.explain(x.sum, 1)[0].kernel
    assert torch._C._is_cow_tensor(x)


def test_outputs_that_are_unaligned_or_out_of_memory_order(ours):
    x = torch.randn(21, 1024, device="cuda")
    ours(lambda x: torch.sum(x, 0, out=x.new_empty(1025)[1:]), x)
    images = torch.randn(6, 16, 5, 7, device="cuda").to(memory_format=torch.channels_last)
    for dim in range(4):
        ours(lambda x, dim=dim: x.max(dim, keepdim=True), images)


def test_more_than_four_billion_elements_with_the_winner_last(force):
    count = 2**32 + 2**20
    if torch.cuda.mem_get_info()[0] < 2 * count:
        pytest.skip("needs 9 GB of free GPU memory")
    x = torch.ones(count, dtype=torch.int8, device="cuda")
    x[-1] = 2
    found = []

    def reduce_every_way():
        found.extend([x.argmax(), x.sum(), x.count_nonzero()])
        for width in 64, 4096:
            found.extend(x.view(-1, width).argmax(dim)[-1] for dim in (0, 1))
        found.append(x[count % 49 :].view(-1, 49).amax(1)[-1])

    assert all(record.kernel for record in native_core.explain(reduce_every_way))
    rows = [count // 64 - 1, 63, count // 4096 - 1, 4095]
    assert [value.item() for value in found] == [count - 1, count + 1, count, *rows, 2]
