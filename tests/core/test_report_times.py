"""The report's GPU times."""

import json

import pytest
import torch

from native_core.routing.arguments import call_wrapping_numbers
from native_core.routing.ledger import CallRecord, Heard
from native_core.tools.report import host, savings
from native_core.tools.report.times import OUTSIDE, Times
from native_core.torch_private.profiler import Kernel, Span, Trace, busy_times

SOFTMAX = CallRecord("_softmax", "cutedsl", "rows", None, "a")
COPY = CallRecord("copy_", "cutedsl", "tiles", None, "b")
LOGSUMEXP = CallRecord("logsumexp", None, None, "why", "c")


def test_each_kernel_counts_once_and_for_the_call_that_it_serves():
    times = Times()
    spans = [
        Span("aten::softmax", 1, 0, 100),
        Span("aten::_softmax", 1, 1, 99, gpu=10),
        Span("aten::copy_", 1, 2, 20, gpu=5),
        Span(times.mark_of(COPY), 1, 18, 19),
        Span(times.mark_of(SOFTMAX), 1, 90, 91),
        Span("aten::mm", 2, 3, 10, gpu=1000),  # meanwhile, in another thread
        Span("aten::logsumexp", 1, 200, 300),
        Span(times.mark_of(LOGSUMEXP), 1, 201, 202),
        Span("aten::exp_", 1, 210, 220, gpu=200),
        Span("aten::copy_", 1, 230, 240, gpu=7),
        Span(times.mark_of(COPY), 1, 238, 239),
    ]
    times.add(Trace(spans[::-1], gpu=1225))
    assert times.ops == {"mm": 1000, "logsumexp": 200, "_softmax": 15, "copy_": 7, OUTSIDE: 3}
    assert times.calls == {SOFTMAX: 15, LOGSUMEXP: 200, COPY: 7}
    assert times.counts == {SOFTMAX: 1, LOGSUMEXP: 1, COPY: 1}


def test_a_call_with_a_python_number_counts_for_its_own_op():
    with torch.autograd.profiler.profile() as profile:
        call_wrapping_numbers(int)
    (scope,), times = profile.function_events, Times()
    product = CallRecord("mul.Tensor", "cutedsl", "vectors", None, "d")
    spans = [
        Span("aten::mul", 1, 0, 100),
        Span(scope.name, 1, 1, 99, gpu=10),
        Span(times.mark_of(product), 1, 90, 91),
    ]
    times.add(Trace(spans, gpu=10))
    assert (times.ops, times.calls, times.counts) == ({"mul": 10}, {product: 10}, {product: 1})


def test_launches_that_overlap_on_one_stream_do_not_count_twice():
    kernels = [Kernel((0, 7), 12, 105, 2), Kernel((0, 7), 10, 100, 1), Kernel((0, 7), 20, 30, 4)]
    assert +busy_times([*kernels, Kernel((0, 7), 200, 204, 3)]) == {1: 90, 2: 5, 3: 4}


def test_streams_of_one_gpu_share_their_time_and_two_gpus_do_not():
    kernels = [Kernel((0, 7), 0, 100, 1), Kernel((0, 8), 20, 60, 2), Kernel((1, 7), 0, 100, 3)]
    assert busy_times(kernels) == {1: 80, 2: 20, 3: 100}


def steps(start, count, host_us, gpu_us, **kind):
    """Ops that each launch a kernel, and take all of the host's time but a microsecond."""
    period, gpu = 1000 * max(host_us, gpu_us), 1000 * gpu_us
    return [
        (Span("op", 1, at, at + 1000 * (host_us - 1), gpu), Kernel((0, 7), at, at + gpu, 1, **kind))
        for at in range(start, start + count * period, period)
    ]


SECOND = 10**9
WEIGHTS = steps(0, 900, 50_000, 5000, is_transfer=True) + steps(50 * SECOND, 900, 5000, 5)


@pytest.mark.parametrize(
    "run, is_slowed, verdict",
    [
        (steps(0, 1000, 20, 3), False, "host"),
        (steps(0, 1000, 20, 100), True, "gpu"),
        (WEIGHTS + steps(60 * SECOND, 1000, 20, 100), False, "gpu"),
        (steps(0, 750, 20, 100) + steps(60 * SECOND, 250, 20, 100), False, "gpu"),
        (steps(0, 1000, 80, 20), False, "host"),
        (steps(0, 1000, 80, 20), True, None),
        (steps(0, 1000, 9, 4), False, None),
    ],
    ids="small large loading checkpoint slow-host slow-router slow-profiler".split(),
)
def test_only_the_programs_own_steady_work_makes_it_host_bound(run, is_slowed, verdict):
    spans, kernels = zip(*run, strict=True)
    assert host.busy(kernels, spans, set(spans) if is_slowed else ()).bound_by == verdict


def test_a_few_kernels_get_no_verdict():
    spans, kernels = zip(*steps(0, 50, 5000, 3), strict=True)
    assert host.busy(kernels, spans, ()) is None and host.busy([], [], ()) is None


def test_a_saving_leaves_out_a_repeat_that_was_interrupted():
    times = [5, 900, 0, 6, 2, 0, 5, 4, 0]
    spans = [Span("op", 1, start, start + 1, gpu) for start, gpu in enumerate(times)]
    assert savings._quickest(Trace(spans[::-1], sum(times))) == 8


JOB = """
import torch
x = torch.randn(4096, 4096, device="cuda", requires_grad=True)
for _ in range(50):
    (x @ x).topk(8).values.sum().backward()
    torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["command", "variable"])
def test_ops_are_ranked_and_ours_show_their_saving(python, tmp_path, how):
    pytest.importorskip("native_ops_topk")
    (tmp_path / "job.py").write_text(JOB)
    if how == "command":
        text = python.run("-m", "native_core", "report", "--json", "r.json", "job.py").stdout
    else:
        python.run("job.py", NATIVE_OPS_REPORT=".")
        text = next(tmp_path.glob("*.txt")).read_text()
    document = json.loads(next(tmp_path.glob("*.json")).read_text())
    gpu_ms, (topk,) = document["gpu_ms"], (c for c in document["calls"] if c["op"] == "topk")
    assert next(iter(gpu_ms)) == "mm" and gpu_ms.get(OUTSIDE, 0) < 0.05 * gpu_ms["mm"]
    assert topk["count"] == 50 and topk["gpu_ms"] == pytest.approx(gpu_ms["topk"])
    floor_ms = 50 * 4096 * 4096 * 4 / 10e9  # at more than any GPU's bandwidth
    assert topk["gpu_ms"] > floor_ms and topk["saved_ms"] > 0 and "aten would add" in text


@pytest.mark.gpu
@pytest.mark.parametrize("most, why", [(2, "at most 2 routed calls"), (1000, "its own profiler")])
def test_a_program_may_capture_graphs_fork_and_profile_itself(python, tmp_path, most, why):
    source = f"""
        import os, torch
        from native_core.tools.report import times
        times.MOST_CALLS = {most}
        x = torch.randn(64, 64, device="cuda")
        with torch.profiler.record_function("all of it"):
            expected = x.sum()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                total = x.sum()
            graph.replay()
            os.wait() if os.fork() else os._exit(0)
            x.amax()
            with torch.profiler.profile() as profile:
                assert x.sum() == total == expected
        assert any(event.device_time_total for event in profile.key_averages())
    """
    python.code(source, NATIVE_OPS_REPORT=".", MALLOC_PERTURB_="165")
    text = next(tmp_path.glob("*.txt")).read_text()
    assert why in text and "GPU ms" in text


@pytest.mark.parametrize(
    "overload, others, is_rerun",
    [
        ("aten::sort.stable", [], True),
        ("aten::mul.Tensor", [torch.ones(4)], True),
        ("aten::index_select", [0, torch.arange(4)], False),
        ("aten::_index_put_impl_", [[None, torch.arange(4)], torch.ones(4)], False),
        ("aten::bincount", [], False),
    ],
)
def test_no_call_is_rerun_on_random_indices(monkeypatch, overload, others, is_rerun):
    monkeypatch.setattr(savings.Pattern, "saving", lambda *_: 1.0)
    pattern = savings.Pattern.of(Heard(None, overload, (torch.arange(4), *others), {}))
    assert savings.measure({"call": pattern}, None) == ({"call": 1.0} if is_rerun else {})
