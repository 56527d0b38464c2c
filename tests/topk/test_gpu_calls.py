"""Top-k as part of a program: outputs, autograd, streams, graphs, switches and errors."""

import pytest
import torch

import native_core
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import in_both, in_gate, in_python
from native_core.plugin import Workload
from native_ops_topk import topk_cache_info
from native_ops_topk.check import assert_exact
from native_ops_topk.ops import OPS

pytestmark = pytest.mark.gpu

CALLS = {"register": (37, 250, 8), "groups": (3, 300001, 50), "radix": (2, 320001, 15000)}


@pytest.fixture(params=CALLS)
def call(request, sample):
    rows, n, k = CALLS[request.param]
    return sample("normal", (rows, n)).cuda(), k


def outputs(*shape):
    return torch.zeros(shape, device="cuda"), torch.zeros(shape, dtype=torch.int64, device="cuda")


class TestConformance(Conformance):
    ops = OPS
    samples = [
        *(Workload(name, (r, n), "float32", f"x.topk({k})") for name, (r, n, k) in CALLS.items()),
        Workload("columns", (3001, 8), "float16", "x.topk(20, 0, largest=False)"),
        Workload("packed", (2048, 24), "float32", "x.topk(512, 0)"),
    ]
    errors = [
        Workload(
            "", (4, 5000), "float32", call, setup="v, i = x.new_empty(0), x.new_empty(0).long()"
        )
        for call in (
            "x.topk(5001)",
            "x.topk(-1)",
            "x[:, :0].topk(1)",
            "x.topk(1, dim=2)",
            "x.to(torch.complex64).topk(1)",
            "torch.topk(x, 1, out=(i, v))",
            "torch.topk(x, 1, out=(v.cpu(), i))",
        )
    ]
    opinfo = ["topk"]


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_out_may_be_strided(force, run, call):
    x, k = call

    def into_gaps():
        values, indices = outputs(k, 2 * len(x))
        torch.topk(x, k, out=(values[:, ::2].t(), indices[:, 1::2].t()))
        return values, indices

    values, indices = run(into_gaps)
    assert_exact((values[:, ::2].t(), indices[:, 1::2].t()), x, k)
    assert not values[:, 1::2].count_nonzero()


@pytest.mark.parametrize("run", [in_python, in_gate])
@pytest.mark.parametrize(
    "inside",
    [
        lambda x, k: (x.view(-1)[: len(x) * k].view(-1, k), outputs(len(x), k)[1]),
        lambda x, k: (x[:, -k:], outputs(len(x), k)[1]),
        lambda x, k: (x.view(-1)[-2:-2], outputs(len(x), k)[1]),
        lambda x, k: (outputs(0)[0], x.view(-1)[: 2 * len(x) * k].view(torch.int64).view(-1, k)),
    ],
    ids=["prefix", "columns", "grows", "indices"],
)
def test_out_may_overlap_the_input(force, run, inside, call):
    original, k = call

    def into_itself():
        x = original.clone()
        return torch.topk(x, k, out=inside(x, k))

    assert_exact(run(into_itself), original, k)


def test_small_calls_with_out_are_ours():
    x, out = torch.randn(16, 64, device="cuda"), outputs(16, 8)
    assert_exact(in_both(lambda: torch.topk(x, 8, out=out)), x, 8)


def test_gradient(ours, call):
    x, k = call
    weights = torch.randn(len(x), k, device="cuda")
    values, indices = ours(torch.topk, x.requires_grad_(), k)
    (values * weights).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, indices, weights))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device(ours, call):
    x, k = call
    assert_exact(ours(torch.topk, x.to(1), k), x.to(1), k)
    assert torch.cuda.current_device() == 0


def test_switched_off(call):
    with native_core.cutedsl.disabled():
        records = native_core.explain(torch.topk, *call)  # aten's top-k may call `gather`
    assert records[0].op == "topk" and not any(record.kernel for record in records)


@pytest.mark.parametrize(
    "shape, dtype, k",
    [((4, 5000), torch.float64, 3), ((4, 50), None, 0), ((), None, 1)],
)
def test_declines_compile_nothing(force, shape, dtype, k):
    before = topk_cache_info()
    (record,) = native_core.explain(torch.topk, torch.ones(shape, dtype=dtype, device="cuda"), k)
    assert record.kernel is None and record.reason
    assert topk_cache_info() == before
