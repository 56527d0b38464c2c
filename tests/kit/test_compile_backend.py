"""`torch.compile(backend="native_ops")`.

On the CPU the real tables and plans are given an H100's description, and no launch succeeds. So
those tests see the graphs that a GPU would get, and run them through the fallback.
"""

import re

import pytest
import torch
import toy_ops
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import native_core
from native_core.compile import keeping
from native_core.kit.replaying import in_gate
from native_core.runtime import sources
from native_cutedsl.device import H100
from native_ops_index.ops import OPS as INDEXING
from native_ops_norm.ops import OPS as NORMS
from native_ops_reductions.ops import OPS as REDUCTIONS
from native_ops_scan.ops import OPS as SCANS

aten = torch.ops.aten
VOCABULARY = 1 << 15

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("ignore:.*the launch failed"),
]


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path_factory, request):
    """Of graphs. Inductor's compiled C++ is shared, since it is most of the time."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    counters.clear()
    torch.manual_seed(0)
    with torch.compiler.config.patch(cache_key_tag=request.node.name):
        yield


@pytest.fixture
def real_tables(simulate):
    ops = [op for op in (*INDEXING, *NORMS, *REDUCTIONS, *SCANS) if op.keeps]
    simulate(ops, lambda spec, arguments: True, "cutedsl", H100)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("real_tables")
    return request.param


@pytest.fixture
def kept_toy(simulate):
    """A `neg` that runs on the CPU, and is kept on rows of 8 or more."""
    launches = []

    def execute(spec, arguments):
        launches.append(spec.name)
        return getattr(toy_ops, spec.name)(*arguments)

    simulate([toy_ops.op("neg", keeps={"toy": "toy_ops:keeps_neg"})], execute)
    return launches


def compiled(function, **options):
    return torch.compile(function, backend="native_ops", fullgraph=True, **options)


def whole_calls(function, *args):
    """The result, and the aten ops that the generated code calls."""
    result, modules = run_and_get_code(function, *args)
    assert modules and not any("= torch.ops._native_ops" in code for code in modules)
    return result, {op for code in modules for op in re.findall(r"= torch\.ops\.aten\.(\w+)", code)}


def assert_ran_on_ours(device, ops, call):
    if device == "cuda":
        assert {r.op.partition(".")[0] for r in native_core.explain(call) if r.kernel} >= ops
        in_gate(call)


def sampler(logits):
    probabilities = (logits * 2).softmax(-1)
    return probabilities.cumsum(-1), probabilities.argmax(-1), logits[:, :64].log_softmax(-1)


def test_long_rows_stay_whole_and_short_ones_are_fused(device, monkeypatch):
    """On the CPU, Inductor would call aten's `cumsum` in any case. So this sees what we keep."""
    kept, is_kept = set(), keeping.is_kept
    monkeypatch.setattr(keeping, "is_kept", lambda op, *a: is_kept(op, *a) and not kept.add(op))
    logits, function = torch.randn(4, VOCABULARY, device=device), compiled(sampler)
    results, calls = whole_calls(function, logits)
    assert calls == {"_softmax", "cumsum", "argmax"} == {op.overloadpacket.__name__ for op in kept}
    with native_core.disabled():
        torch.testing.assert_close(results, sampler(logits), atol=1e-5, rtol=1e-4)
    assert_ran_on_ours(device, calls, lambda: function(logits))

    # Without the scan, for which torch 2.11's Inductor fails to generate GPU code here.
    plain = torch.compile(lambda logits: sampler(logits)[1:], fullgraph=True)
    _, plain_calls = whole_calls(plain, logits)
    assert not plain_calls & {"_softmax", "argmax"}


GROUP_NORM = {"native_group_norm", "native_group_norm_backward"}


def test_a_norm_trains_at_two_sizes_in_one_graph(device):
    norm = torch.nn.GroupNorm(2, 16, device=device)
    function = compiled(norm, dynamic=True)

    def gradients(function, x):
        return torch.autograd.grad(function(x), [x, *norm.parameters()], x.detach().sin())

    large, small = (torch.randn(3, 16, n, n + 8, device=device).requires_grad_() for n in (128, 24))
    assert whole_calls(gradients, function, large)[1] == GROUP_NORM
    for x in large, small:
        torch.testing.assert_close(gradients(function, x), gradients(norm, x), atol=0, rtol=0)
    assert counters["stats"]["unique_graphs"] == 1
    assert_ran_on_ours(device, GROUP_NORM, lambda: gradients(function, large))


@torch.no_grad()
def test_a_kept_call_gets_the_layout_that_it_has_in_eager_mode(device):
    """Though Inductor makes the convolution before it channels-last."""
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1), torch.nn.GroupNorm(2, 16)).to(device)
    x = torch.randn(2, 16, 128, 128, device=device)
    function = compiled(model, options={"force_layout_optimization": True})
    result, calls = whole_calls(function, x)
    assert calls == {"native_group_norm"}
    torch.testing.assert_close(result, model(x), atol=1e-2, rtol=1e-2)  # convolutions may use TF32
    (record,) = (r for r in native_core.explain(lambda: function(x)) if "group_norm" in r.op)
    assert record.kernel or "the launch failed" in record.reason


def test_sums_of_half_messages_stay_whole_and_their_gathers_are_fused(device):
    def convolution(x, source, target):
        messages = x.index_select(0, source) * 2
        return torch.zeros_like(x).scatter_add_(0, target[:, None].expand_as(messages), messages)

    def gradient(function):
        result = function(x, *edges)
        return result, torch.autograd.grad(result, x, x.detach())

    x = torch.randn(999, 256, device=device).round().half().requires_grad_()  # so sums are exact
    edges, function = torch.randint(999, (2, 100_000), device=device), compiled(convolution)
    results, calls = whole_calls(gradient, function)
    assert calls == {"scatter_add", "index_add"}
    torch.testing.assert_close(results, gradient(convolution), atol=0, rtol=0)
    assert_ran_on_ours(device, calls, lambda: gradient(function))


def test_attention_is_still_rewritten(device):
    def attention(queries, keys, values):
        return torch.matmul(queries, keys.transpose(-2, -1)).div(4.0).softmax(-1).matmul(values)

    dtype = torch.float16 if device == "cuda" else None  # float32 is rewritten only with TF32
    queries, keys = (torch.randn(2, 2, n, 16, dtype=dtype, device=device) for n in (2, VOCABULARY))
    _, calls = whole_calls(compiled(attention), queries, keys, keys.clone())
    assert counters["inductor"]["fuse_attention"] == 1 and "_softmax" not in calls


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_kept_calls():
    function = compiled(sampler, mode="reduce-overhead")
    for _ in range(4):
        logits = torch.randn(4, VOCABULARY, device="cuda")
        torch.testing.assert_close(function(logits)[:2], sampler(logits)[:2], atol=0, rtol=0)
    assert not counters["inductor"]["cudagraph_skips"]


def negated(x):
    return -x


def test_a_kept_call_goes_through_the_gate_and_gains_no_guard(kept_toy):
    function, x = compiled(negated, dynamic=True), torch.randn(3, 16)
    assert function(x).equal(x * -1) and len(kept_toy) == 1
    in_gate(lambda: function(x))
    kept_toy.clear()
    function(torch.randn(5, 4))  # too short for the rule
    assert kept_toy and counters["stats"]["unique_graphs"] == 1


def test_a_switch_compiles_again_and_each_graph_is_cached_apart(kept_toy):
    x, function = torch.randn(3, 16), compiled(negated)

    def hits_and_graphs():
        function(x)
        return counters["aot_autograd"]["autograd_cache_hit"], counters["stats"]["unique_graphs"]

    assert hits_and_graphs() == (0, 1)
    with native_core.disabled():
        assert hits_and_graphs() == (0, 2)
    assert hits_and_graphs() == (0, 2) and len(kept_toy) == 2
    torch.compiler.reset()  # as in a new process, which has only the caches on disk
    with native_core.disabled():
        assert hits_and_graphs() == (1, 3)
    kept_toy.clear()
    assert hits_and_graphs() == (2, 4) and kept_toy


def test_an_upgrade_or_leaving_the_dispatcher_changes_the_key(kept_toy, registry, monkeypatch):
    keys = {keeping.fingerprint()}
    for module, name in (sources, "digest"), (keeping, "version"):
        monkeypatch.setattr(module, name, lambda *names: "upgraded")
        registry.refresh()
        keys.add(keeping.fingerprint())
    registry.uninstall()  # as for a benchmark's baseline
    assert len(keys | {keeping.fingerprint()}) == 4


def test_mode_and_options_are_inductors(kept_toy):
    from torch._inductor import config

    seen = []

    def look(graph):
        seen.append((config.triton.cudagraphs, config.epilogue_fusion))

    for choice in {}, {"mode": "reduce-overhead"}, {"options": {"epilogue-fusion": False}}:
        with config.patch(post_grad_custom_post_pass=look):
            compiled(negated, **choice)(torch.randn(3, 16))
    assert seen == [(False, True), (True, True), (False, False)]
    with pytest.raises(RuntimeError, match="Unexpected optimization option fast"):
        compiled(negated, options={"fast": True})(torch.randn(3, 16))


def test_a_size_that_depends_on_data_is_left_to_inductor(kept_toy):
    x, function = torch.randn(30, 16), compiled(lambda x: -x[x[:, 0] > 0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert function(x).equal(x[x[:, 0] > 0] * -1) and not kept_toy


def test_a_rule_that_raises_is_left_to_inductor(kept_toy, monkeypatch):
    monkeypatch.setattr(toy_ops, "keeps_neg", lambda at, x: 1 / 0)
    with pytest.warns(match="aten::neg is left to Inductor.*ZeroDivisionError"):
        assert compiled(negated)(torch.ones(3, 16)).sum() == -48 and not kept_toy


def group_norm(x, groups=32):
    weight = x.new_empty(x.shape[1])
    return aten.native_group_norm.default, x, weight, weight, *x.flatten(2).shape, groups, 1e-5


def group_norm_backward(x, mask):
    _, _, weight, _, *sizes, _ = group_norm(x)
    saved = x.new_empty(len(x), 32)
    return aten.native_group_norm_backward.default, x, x, saved, saved, weight, *sizes, mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape, call, is_kept",
    [
        ((1, 128, 1024, 1024), group_norm, True),
        ((1, 128, 1024, 1024), lambda x: group_norm_backward(x, [True] * 3), True),
        ((1, 128, 1024, 1024), lambda x: group_norm_backward(x, [True, False, False]), True),
        ((32, 256, 14, 14), group_norm, False),
        ((1, 128, 1024, 1024), lambda x: group_norm(x.mT), False),  # which its plan declines
        ((64, 151936), lambda x: (aten._softmax.default, x, -1, False), True),
        ((50257,), lambda x: (aten._log_softmax.default, x, 0, False), True),
        ((8192, 151936), lambda x: (aten._log_softmax.default, x, 1, False), False),
        ((151936, 8), lambda x: (aten._softmax.default, x, 0, False), False),
        ((8, 1, 151936), lambda x: (aten._softmax.default, x, -1, False), False),
        ((8, 151936), lambda x: (aten.argmax.default, x, -1), True),
        ((8, 151936), lambda x: (aten.argmin.default, x), True),
        ((8, 151936), lambda x: (aten.max.dim, x, 1, True), True),
        ((8, 151936), lambda x: (aten.max.default, x), False),
        ((262144, 256), lambda x: (aten.argmin.default, x, -1), False),
        ((256, 128256), lambda x: (aten.cumsum.default, x, -1), True),
        ((8, 4096, 1024), lambda x: (aten.cumsum.default, x, -2), True),
        ((2048, 4096), lambda x: (aten.logcumsumexp.default, x, 1), True),
        ((65536, 192), lambda x: (aten.cumprod.default, x, 1), False),
    ],
)
def test_what_is_kept_on_a_gpu(real_tables, shape, call, dtype, is_kept):
    with FakeTensorMode():
        op, *args = call(torch.empty(shape, dtype=dtype, device="cuda"))
        on_gpu = [c._replace(dispatch_key="CUDA") for c in keeping.candidates()[op]]
        assert keeping.is_kept(op, on_gpu, tuple(args), {}) == is_kept
        assert not keeping.is_kept(op, keeping.candidates()[op], tuple(args), {})


def test_a_call_that_traces_with_other_strides_is_left_to_inductor(kept_toy, monkeypatch):
    def transposing(at, x):
        plan = right(at, x)
        return plan._replace(outputs=[plan.outputs[0]._replace(strides=(1, x.shape[0]))])

    right, op = toy_ops.plan_neg, aten.neg.default
    monkeypatch.setattr(toy_ops, "plan_neg", transposing)
    with FakeTensorMode():
        assert keeping.is_kept(op, keeping.candidates()[op], (torch.empty(1, 16),), {})
        assert not keeping.is_kept(op, keeping.candidates()[op], (torch.empty(3, 16),), {})
