"""torch.compile, export, autocast, vmap, CUDA graphs and layouts, with our kernels underneath.

Each test runs on a GPU with the real kernels, and on the CPU with stand-ins. They share a few
shapes, so that few kernels are compiled.
"""

import io

import pytest
import torch

import native_core

ROWS, N, K = 64, 4096, 8


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, force):
    if request.param == "cpu":
        override = request.getfixturevalue("override")
        for op in ("topk", "topk.values", "sum.dim_IntList"):
            override(op)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def reductions(device):
    if device == "cuda" and "sum.dim_IntList" not in native_core.get_dsl_operations("cutedsl"):
        pytest.skip("needs native-ops-reductions")


def tied(*shape, device):
    """Small integers: sums are exact, and only a stable top-k gets the indices right."""
    return torch.randint(-20, 20, shape, device=device).float()


def run(op, fn, *args):
    """`fn(*args)`, which must have run `op` on one of our kernels."""
    results = []
    records = native_core.explain(lambda: results.append(fn(*args)))
    assert any(r.kernel and r.op == op for r in records), records
    return results[0]


def assert_is_topk(result, x, k=K, dim=-1):
    values, indices = x.detach().cpu().sort(dim=dim, descending=True, stable=True)
    assert result[0].cpu().equal(values.narrow(dim, 0, k))
    assert result[1].cpu().equal(indices.narrow(dim, 0, k))


def scaled_topk(x):
    values, indices = torch.topk(x * 2, K)
    return values / 2, indices


class TopkAndSum(torch.nn.Module):
    def forward(self, x):
        return *torch.topk(x, K), x.sum(-1)


def test_inductor_calls_our_topk_and_keeps_its_fused_reduction(device, fresh_dynamo):
    compiled = torch.compile(lambda x: (*torch.topk(x, K), (x * 2).sum(-1)), fullgraph=True)
    compiled(tied(ROWS, N, device=device))
    x = tied(ROWS, N, device=device)

    *top, total = run("topk", compiled, x)
    assert_is_topk(top, x)
    assert total.cpu().equal(x.cpu().sum(-1) * 2)
    assert not any(r.op.startswith("sum") for r in native_core.explain(compiled, x))


def test_reduce_overhead_replays_our_topk(device, fresh_dynamo):
    from torch._dynamo.utils import counters

    counters.clear()
    # Inductor's C++ would only repeat the test above, and it has no graphs to record.
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(scaled_topk, fullgraph=True, **options)
    for _warm_up_then_record in range(2):
        x = tied(ROWS, N, device=device)
        assert_is_topk(run("topk", compiled, x), x)
    for _replay in range(3):
        x = tied(ROWS, N, device=device)
        assert_is_topk(compiled(x), x)
    assert not counters["inductor"]["cudagraph_skips"]
    if device == "cuda":
        assert native_core.explain(compiled, x) == []  # replays do not enter Python


def test_dynamo_never_traces_the_router(device, fresh_dynamo):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    # What a non-recursive `disable` calls is still open to Dynamo, as after a graph break.
    eager_topk = torch.compiler.disable(lambda x: torch.topk(x, K), recursive=False)
    compiled = torch.compile(lambda x: eager_topk(x + 1), backend=backend)
    x = tied(ROWS, N, device=device)
    assert_is_topk(run("topk", compiled, x), x + 1)
    assert len(graphs) == 1


def test_compiled_gradient_goes_to_the_selected_elements(device, fresh_dynamo):
    x = tied(ROWS, N, device=device).requires_grad_()
    compiled = torch.compile(scaled_topk, backend="aot_eager", fullgraph=True)
    values, indices = run("topk", compiled, x)
    values.backward(torch.ones_like(values))
    assert_is_topk((values, indices), x)
    assert x.grad.equal(torch.zeros_like(x).scatter(1, indices, 1.0))


def test_a_plain_export_holds_aten_ops_and_still_reaches_us(device):
    x = tied(ROWS, N, device=device)
    program = torch.export.export(TopkAndSum(), (x,)).run_decompositions()
    assert "_native_ops" not in program.graph_module.code
    assert_is_topk(run("topk", program.module(), x), x)


def test_an_export_with_our_table_survives_saving_and_new_sizes(device, reductions):
    sizes = {0: torch.export.Dim("rows", min=2), 1: torch.export.Dim("n", min=K)}
    example = (tied(ROWS, N, device=device),)
    program = torch.export.export(TopkAndSum(), example, dynamic_shapes=(sizes,))
    saved = io.BytesIO()
    torch.export.save(program.run_decompositions(native_core.native_decomp_table()), saved)
    saved.seek(0)
    loaded = torch.export.load(saved)

    assert "_native_ops.aten__topk__default" in loaded.graph_module.code
    assert "_native_ops.aten__sum__dim_IntList" in loaded.graph_module.code
    module = loaded.module()
    for shape in ((ROWS, N), (ROWS + 8, N - 64)):
        x = tied(*shape, device=device)
        assert_is_topk(run("topk", module, x), x)
        assert run("sum.dim_IntList", module, x)[2].cpu().equal(x.cpu().sum(-1))


def test_topk_under_autocast(device):
    x, w = tied(ROWS, 16, device=device), tied(16, N, device=device)
    with torch.autocast(device, torch.bfloat16):
        logits = x @ w
        top = run("topk", torch.topk, logits, K)
    assert top[0].dtype == torch.bfloat16
    assert_is_topk(top, logits)


def test_sum_under_autocast_has_atens_dtype(device, reductions):
    x = tied(ROWS, N, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        ours = run("sum.dim_IntList", torch.sum, x, -1)
        with native_core.disabled():
            theirs = x.sum(-1)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_topk_under_vmap_and_grad(device):
    x = tied(4, ROWS // 4, N, device=device)
    top = run("topk", torch.vmap(lambda rows: tuple(rows.topk(K))), x)
    assert_is_topk(top, x)
    gradient = run("topk", torch.vmap(torch.func.grad(lambda r: r.topk(K)[0][0, 0])), x)
    expected = torch.zeros_like(x)
    expected[torch.arange(4), 0, top[1][:, 0, 0]] = 1
    assert gradient.equal(expected)


def test_sum_under_vmap(device, reductions):
    x = tied(4, ROWS // 4, N, device=device)
    total = run("sum.dim_IntList", torch.vmap(lambda rows: rows.sum(-1)), x)
    assert total.cpu().equal(x.cpu().sum(-1))


def test_switches_and_explain_reach_the_backward_pass(device, reductions):
    bias = torch.zeros(ROWS, 1, device=device, requires_grad=True)
    upstream = tied(ROWS, N, device=device)

    def backward():
        return torch.autograd.grad(bias.expand(ROWS, N), bias, upstream)[0]

    assert run("sum.dim_IntList", backward).cpu().equal(upstream.cpu().sum(1, keepdim=True))
    with native_core.operations_disabled("sum"):
        reasons = {record.reason for record in native_core.explain(backward)}
    assert "sum.dim_IntList is disabled" in reasons and None not in reasons


@pytest.mark.parametrize("dim", [1, -1])
def test_topk_of_channels_last_has_atens_strides(device, dim):
    x = tied(8, 32, 16, 32, device=device).contiguous(memory_format=torch.channels_last)
    ours = run("topk", torch.topk, x, 4, dim)
    assert_is_topk(ours, x, 4, dim)
    with native_core.disabled():
        theirs = torch.topk(x, 4, dim)
    for reference in (theirs, torch.topk(x.to("meta"), 4, dim)):  # Inductor asserts the latter
        assert [t.stride() for t in ours] == [t.stride() for t in reference]


@pytest.mark.parametrize(("dims", "keepdim"), [((2, 3), True), ((2, 3), False), ((1,), True)])
def test_sum_of_channels_last_has_atens_strides(device, reductions, dims, keepdim):
    x = tied(8, 32, 16, 32, device=device).contiguous(memory_format=torch.channels_last)
    ours = run("sum.dim_IntList", torch.sum, x, dims, keepdim)
    with native_core.disabled():
        theirs = x.sum(dims, keepdim)
    assert ours.stride() == theirs.stride() and ours.equal(theirs)


def replay_on_new_data(op, fn):
    x = tied(ROWS, N, device="cuda")
    fn(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(op, fn, x)
    for _ in range(3):
        x.copy_(tied(ROWS, N, device="cuda"))
        graph.replay()
        yield x, result


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
class TestCudaGraphs:
    def test_topk(self, device):
        for x, top in replay_on_new_data("topk", lambda x: torch.topk(x, K)):
            assert_is_topk(top, x)

    def test_sum(self, device, reductions):
        for x, total in replay_on_new_data("sum.dim_IntList", lambda x: x.sum(-1)):
            assert total.cpu().equal(x.cpu().sum(-1))

    def test_bench_measures_in_a_graph(self, device):
        from native_core.plugin import Workload
        from native_core.tools.bench.measure import measure

        result = measure("topk", Workload("w", (ROWS, N), "float32", f"x.topk({K})[0]"), 3.2)
        assert result.error is None and result.kernels, result
        assert 0.5 < result.ours_us < result.ours_eager_us * 1.5
        assert 0.5 < result.aten_us < result.aten_eager_us * 1.5
