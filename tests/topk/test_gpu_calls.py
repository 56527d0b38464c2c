"""Top-k as part of a program: outputs, autograd, streams, graphs, switches and errors."""

import pytest
import torch

import native_core
from native_ops_topk import topk_cache_info
from native_ops_topk.reference import assert_exact

pytestmark = pytest.mark.gpu

CALLS = {"register": (37, 250, 8), "groups": (3, 300001, 50), "radix": (2, 70001, 15000)}


@pytest.fixture(params=CALLS)
def call(request, sample):
    rows, n, k = CALLS[request.param]
    return sample("normal", (rows, n)).cuda(), k


def outputs(*shape):
    return torch.zeros(shape, device="cuda"), torch.zeros(shape, dtype=torch.int64, device="cuda")


def test_out_is_resized_and_returned(ours, call):
    x, k = call
    out = outputs(0)
    result = ours(torch.topk, x, k, out=out)
    assert result.values is out[0] and result.indices is out[1]
    assert_exact(out, x, k)


def test_out_may_be_strided(ours, call):
    x, k = call
    values, indices = outputs(k, 2 * len(x))
    ours(torch.topk, x, k, out=(values[:, ::2].t(), indices[:, 1::2].t()))
    assert_exact((values[:, ::2].t(), indices[:, 1::2].t()), x, k)
    assert not values[:, 1::2].any()


def test_out_may_overlap_the_input(ours, call):
    x, k = call
    original, out = x.clone(), (x.view(-1)[: len(x) * k].view(-1, k), outputs(len(x), k)[1])
    ours(torch.topk, x, k, out=out)
    assert_exact(out, original, k)


def test_copy_on_write(ours, call):
    x, k = call
    sources = outputs(len(x), k)
    shared, out = x._lazy_clone(), tuple(source._lazy_clone() for source in sources)
    ours(torch.topk, shared, k)
    ours(torch.topk, shared, k, out=out)
    assert torch._C._is_cow_tensor(shared) and torch._C._is_cow_tensor(x)
    assert not any(source.any() for source in sources)
    assert_exact(out, x, k)


def test_gradient(ours, call):
    x, k = call
    weights = torch.randn(len(x), k, device="cuda")
    values, indices = ours(torch.topk, x.requires_grad_(), k)
    (values * weights).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, indices, weights))


def test_streams_share_nothing(ours, call):
    x, k = call
    ours(torch.topk, x, k)
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    for turn in range(30):
        with torch.cuda.stream(streams[turn % 3]):
            torch.cuda._sleep(200_000)  # a launch on another stream would overtake its input
            rolled = x.roll(turn, 1)
            results.append((ours(torch.topk, rolled, k), rolled))
    torch.cuda.synchronize()
    for result, rolled in results:
        assert_exact(result, rolled, k)


def test_graph_replays(ours, call):
    x, k = call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in a fresh process this is also the kernel's first call
        result = ours(torch.topk, x, k, largest=False)
    for _ in range(5):
        x.normal_()
        for _ in range(200):
            graph.replay()
        assert_exact(result, x, k, largest=False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device(ours, call):
    x, k = call
    assert_exact(ours(torch.topk, x.to(1), k), x.to(1), k)
    assert torch.cuda.current_device() == 0


def test_switched_off(call):
    with native_core.cutedsl.disabled():
        assert [record.kernel for record in native_core.explain(torch.topk, *call)] == [None]


@pytest.mark.parametrize(
    "shape, dtype, k",
    [((4, 5000), torch.float64, 3), ((4, 5000), torch.int64, 3), ((4, 50), None, 0), ((), None, 1)],
)
def test_declines_compile_nothing(force, shape, dtype, k):
    before = topk_cache_info()
    (record,) = native_core.explain(torch.topk, torch.ones(shape, dtype=dtype, device="cuda"), k)
    assert record.kernel is None and record.reason
    assert topk_cache_info() == before


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: torch.topk(x, 5001),
        lambda x: torch.topk(x, -1),
        lambda x: torch.topk(x[:, :0], 1),
        lambda x: torch.topk(x, 1, dim=2),
        lambda x: torch.topk(x.to(torch.complex64), 1),
        lambda x: torch.topk(x, 1, out=outputs(0)[::-1]),
        lambda x: torch.topk(x, 1, out=(torch.empty(0), outputs(0)[1])),
    ],
)
def test_bad_arguments_get_atens_error(force, bad):
    x = torch.ones(4, 5000, device="cuda")
    with native_core.cutedsl.disabled(), pytest.raises((RuntimeError, IndexError)) as expected:
        bad(x)
    with pytest.raises(expected.type) as raised:
        bad(x)
    assert str(raised.value) == str(expected.value)
