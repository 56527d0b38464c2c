import contextlib
import dataclasses
import functools
import io
import json
import types

import pytest
import torch
from rich.console import Console

import native_core
from native_core.base.target import Target
from native_core.plugin import Workload, load_workloads
from native_core.tools.bench import command, floor, summary, timing
from native_core.tools.bench.measure import Result, measure
from native_core.torch_private import dispatcher

pytestmark = pytest.mark.any_torch

TOPK = Workload("small", (4, 100), "float32", "torch.topk(x, 5)")


class SimulatedGpu:
    """Stands in for torch.cuda: a kernel takes 3 µs, its launch 20 and a graph's replay 8."""

    def __init__(self):
        self.now_us = 0.0
        self.capturing = None
        self.graphs = []
        self.reserved, self.pauses = 0, []

    def kernel(self, x):
        if self.capturing is None:
            self.now_us += 20
        else:
            self.capturing.inputs.append(x.data_ptr())

    def memory_reserved(self):
        return self.reserved

    def empty_cache(self):
        self.reserved = 0

    def CUDAGraph(self):
        def replay():
            self.now_us += 8 + 3 * len(graph.inputs)

        self.graphs.append(graph := types.SimpleNamespace(inputs=[], replay=replay))
        return graph

    def Event(self, enable_timing):
        event = types.SimpleNamespace(elapsed_time=lambda end: (end.us - event.us) / 1e3)
        event.record = lambda: setattr(event, "us", self.now_us)
        return event

    @contextlib.contextmanager
    def graph(self, graph):
        self.capturing = graph
        yield
        self.capturing = None

    def synchronize(self):
        pass

    current_stream = synchronize
    device = stream = staticmethod(contextlib.nullcontext)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(cuda=gpu, Tensor=torch.Tensor))
    clock = types.SimpleNamespace(perf_counter=lambda: gpu.now_us / 1e6, sleep=gpu.pauses.append)
    monkeypatch.setattr(timing, "time", clock)
    return gpu


@pytest.fixture
def cpu_bench(registry, monkeypatch):
    """Runs the command on the CPU, where a call takes 10 µs with our router in place, else 40."""

    def time_us(call, x):
        return 10.0 if dispatcher.count_overrides(Target("aten", "topk", "CPU")) else 40.0

    machine = {"device": "cpu", "torch": torch.__version__, "bandwidth_tb_s": 3.2}
    monkeypatch.setattr(timing, "device_time_us", time_us)
    monkeypatch.setattr(timing, "eager_time_us", time_us)
    monkeypatch.setattr(command, "describe_machine", lambda: machine)
    monkeypatch.setattr(command, "measure", lambda *args: measure(*args, device="cpu"))
    monkeypatch.setattr(command, "_cuda_still_works", lambda: True)

    def run(workloads, *args, **kwargs):
        monkeypatch.setattr(command, "installed_workloads", lambda: [("k", w) for w in workloads])
        out = io.StringIO()
        code = command.run(Console(file=out, width=160, markup=False), *args, **kwargs)
        return code, out.getvalue()

    return run


def test_timing_waits_for_freed_memory_to_settle(gpu):
    gpu.reserved = 20e9
    for _ in range(2):
        timing.device_time_us(gpu.kernel, torch.zeros(8))
    assert gpu.pauses == [0.2, 0]


def test_a_slow_call_needs_no_graph(gpu):
    def slow(x):
        gpu.now_us += 50_000

    assert timing.device_time_us(slow, torch.zeros(8)) == pytest.approx(50_000)
    assert not gpu.graphs


def test_device_time_leaves_out_launch_and_replay_overhead(gpu):
    assert timing.device_time_us(gpu.kernel, torch.zeros(8)) == pytest.approx(3, rel=0.05)
    inputs = gpu.graphs[0].inputs
    assert len(set(inputs)) == 16 and inputs[:16] == inputs[16:32]


def test_eager_time_includes_the_launch(gpu):
    assert timing.eager_time_us(gpu.kernel, torch.zeros(8)) == pytest.approx(20)


def test_copies_cover_the_rotation_and_keep_the_layout(monkeypatch):
    monkeypatch.setattr(timing, "ROTATION_BYTES", 200)
    x = torch.arange(100.0)[1:].view(3, 3, 11)[:, -1, :7]  # 84 bytes
    inputs = timing.rotating_inputs(x)
    assert len({t.data_ptr() for t in inputs}) == 3
    assert all(t.equal(x) and t.stride() == x.stride() for t in inputs)
    assert {t.storage_offset() for t in inputs} == {x.storage_offset()}
    assert len(timing.rotating_inputs(torch.zeros(50))) == 1


def test_floor_of_an_h100():
    assert floor.bandwidth_tb_s(2_619_000, 5120) == 3.2
    x = torch.empty(1000, 800)
    assert floor.floor_us([x], x.topk(100), 3.2) == pytest.approx(2 + (3.2e6 + 1.2e6) / 3.2e6)


def test_workloads_load_and_make_their_input():
    text = """
        other = []
        sums = [
          { name = "a", shape = [2, 3, 4, 5], dtype = "float16", call = "x.sum(0)", channels_last = true },
          { name = "b", shape = [7], dtype = "bool", call = "x.all()" },
          { name = "c", shape = [999], dtype = "int8", call = "torch.amax(x)" },
        ]"""  # noqa: E501
    a, b, c = load_workloads(text, "sums", print)
    assert (a.shape, a.check) == ((2, 3, 4, 5), print)
    x = a.make_input("cpu")
    assert x.dtype == torch.float16 and x.is_contiguous(memory_format=torch.channels_last)
    assert x.equal(a.make_input("cpu")) and a.function()(x).equal(x.sum(0))
    assert b.function()(b.make_input("cpu"))
    assert c.make_input("cpu").min() < -100 and c.function()(c.make_input("cpu")) > 100


SEVERAL = """
norms = [
  { name = "a", shape = [6, 8], dtype = "bfloat16", setup = "x = x.t(); w, b = like(2, 6); unused = like(99); n = [6]", call = "F.layer_norm(x, n, w, b)" },
  { name = "b", shape = [999], dtype = "int64", high = 3, call = "aten.cumsum(x, 0)" },
]"""  # noqa: E501


def test_workloads_have_a_setup_and_several_inputs():
    a, b = load_workloads(SEVERAL, "norms")
    call, x = a.prepare("cpu")
    assert x.stride() == (1, 8) and x.equal(a.make_input("cpu"))
    assert sorted(call.keywords) == ["b", "n", "w"] and call.keywords["w"].dtype == torch.bfloat16
    assert call(x).equal(torch.layer_norm(x, [6], call.keywords["w"], call.keywords["b"]))
    assert a.prepare("meta")[0](x.to("meta")).shape == (8, 6)
    assert b.make_input("cpu").unique().tolist() == [0, 1, 2] and len(b.function()(x)) == 8


def test_every_input_rotates_and_counts_towards_the_floor(gpu):
    call, x = load_workloads(SEVERAL, "norms")[0].prepare("cpu")
    seen = []

    def kernel(x, n, w, b):
        assert b.data_ptr() - w.data_ptr() == w.nbytes and w.equal(call.keywords["w"])
        seen.append(w.data_ptr())
        gpu.kernel(x)

    timing.device_time_us(functools.partial(kernel, **call.keywords), x)
    assert len(set(seen)) == 16
    assert floor.floor_us([x, call.keywords], call(x), 1e-6) == 2 + 2 * (48 + 12 + 48)
    assert floor.bytes_in(torch.ones(5).expand(7, 5)) == 20


def test_a_run_of_several_inputs(cpu_bench, override, tmp_path):
    calls = override()
    workload = Workload("w", (4, 100), "float32", "(x + y).topk(k)", setup="y, k = like(100), 5")
    assert cpu_bench([workload], [], tmp_path / "out.json")[0] == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert calls[0][0][1] == 5 and result["floor_us"] == pytest.approx(2 + 2240 / 3.2e6)


def test_ids_are_uniform_or_fall_off_as_one_over_their_rank():
    setup = "i, j = ids(1000, 400, 500), skewed(1000, 400, 500)"
    workload = Workload("w", (1,), "float32", "i, j", setup=setup)
    call, x = workload.prepare("cpu")
    uniform, skewed = (ids.flatten().bincount() for ids in call(x))
    assert len(uniform) == len(skewed) == 1000 and 120 < uniform.min() < uniform.max() < 280
    counts, ids = skewed.sort(descending=True)
    assert counts[9] / counts[99] == pytest.approx(10, rel=0.2) and ids[:10].max() > 100
    assert workload.prepare("cpu")[0](x)[1].equal(call(x)[1])
    assert workload.prepare("meta")[0](x)[1].shape == (400, 500)


def test_an_unread_input_is_free_and_a_call_that_syncs_is_timed_by_the_clock(
    cpu_bench, tmp_path, monkeypatch
):
    text = """k = [{ name = "w", shape = [1000], dtype = "float32", setup = "g = like(10)", \
        call = "g * len(x)", unread = ["x"], syncs = true }]"""
    monkeypatch.setattr(timing, "device_time_us", None)
    assert cpu_bench(load_workloads(text, "k"), [], tmp_path / "out.json")[0] == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["floor_us"] == pytest.approx(2 + 80 / 3.2e6) and result["ours_us"] == 40
    with pytest.raises(ValueError, match="workload 'w': unread: the call has no input 'y'"):
        load_workloads(text.replace('["x"]', '"y"'), "k")


def test_a_run_reports_kernels_reasons_and_failures(cpu_bench, override, tmp_path):
    def wrong(x, k):
        return x[..., :k] * 0, torch.zeros(len(x), k, dtype=torch.int64)

    override(cond=lambda x, k: k == 5)
    override(cond=lambda x, k: k == 6, impl=wrong)
    workloads = [
        Workload("wrong", (4, 100), "float32", "torch.topk(x, 6)"),
        TOPK,
        Workload("invalid", (4, 100), "float32", "torch.topk(x, 101)"),
        Workload("declined", (4, 100), "float32", "torch.topk(x, 7)"),
    ]
    code, text = cpu_bench(workloads, [], tmp_path / "out.json")

    saved = json.loads((tmp_path / "out.json").read_text())
    rows = {row["name"]: row for row in saved["results"]}
    assert code == 1
    assert rows["wrong"]["ours_us"] is None and "AssertionError" in rows["wrong"]["error"]
    assert rows["small"]["kernels"] == ["kernel"]
    assert (rows["small"]["ours_us"], rows["small"]["aten_eager_us"]) == (10, 40)
    assert rows["declined"]["reason"] == "its condition is false"
    totals = saved["summary"]["k"]
    assert (totals["workloads"], totals["accelerated"], totals["failed"]) == (4, 1, 2)
    assert "FAILED: RuntimeError: selected index k out of range" in text
    assert "aten: its condition is false" in text and "device time: 4.00" in text
    assert native_core.explain(torch.topk, torch.randn(9), 5)[0].backend == "mydsl"


def test_a_workloads_check_runs_without_us(cpu_bench, override):
    calls = override()
    seen = []

    def check(call, x, result):
        seen.append(result[0].equal(call(x)[0]))

    code, _ = cpu_bench([Workload("w", (4, 100), "float32", "x.topk(5)", check=check)], [])
    assert (code, seen, len(calls)) == (0, [True], 1)


def test_an_interrupted_run_keeps_what_it_had(cpu_bench, tmp_path):
    def interrupt(call, x, result):
        raise KeyboardInterrupt

    second = Workload("second", (9,), "float32", "x.topk(1)", check=interrupt)
    with pytest.raises(KeyboardInterrupt):
        cpu_bench([TOPK, second], [], tmp_path / "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert [row["name"] for row in saved["results"]] == ["small"]


def test_after_a_fault_that_breaks_cuda_the_rest_runs_in_a_new_process(python, monkeypatch):
    source = """
        from native_core.plugin import Workload
        class Faulty(Workload):
            def prepare(self, *args):
                raise OSError("no such input")
        def workloads():
            return [Faulty(name, (1,), "bool", "x") for name in ("first", "second")]
    """
    python.plugin("faulty", source, workloads="workloads")
    monkeypatch.syspath_prepend(python.site)
    here = Result("faulty", "first", (1,), "", "", error="illegal address")
    monkeypatch.setattr(command, "_measure", lambda *args: (here, False))

    jobs = command.select(command.installed_workloads(), ["faulty"])
    first, second = command.measure_all(jobs, 3.2, False)
    assert first is here
    assert second.name == "second" and "no such input" in second.error


def test_selection_by_family_or_name():
    jobs = [("a", TOPK), ("b", Workload("other", (1,), "bool", "x"))]
    assert command.select(jobs, []) == jobs
    assert command.select(jobs, ["b"]) == command.select(jobs, ["other"]) == jobs[1:]
    with pytest.raises(SystemExit, match="unknown workload or family: typo"):
        command.select(jobs, ["a", "typo"])


def test_selection_ignores_case_and_suggests_a_name():
    jobs = [("topk", TOPK), ("norm", Workload("other", (1,), "bool", "x"))]
    assert command.select(jobs, ["TopK"]) == jobs[:1]
    with pytest.raises(SystemExit, match=r"norms \(did you mean 'norm'"):
        command.select(jobs, ["norms"])


def test_means_are_geometric():
    rows = [Result("f", "w", (), "", "", ours_us=1, aten_us=t, floor_us=1) for t in (2, 8)]
    totals = summary.summarise(rows)
    assert totals["geometric_mean"]["speedup"] == pytest.approx(4)
    assert totals["slowest_speedup"] == 2


def test_peers_are_timed_and_drawn(cpu_bench, override, tmp_path):
    override()
    workload = dataclasses.replace(TOPK, peers=lambda call, x: {"rival": call})
    code, text = cpu_bench([workload], [], tmp_path / "out.json", chart_path=tmp_path / "out.svg")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert code == 0 and result["peers_us"] == {"rival": 40.0} and "rival" in text
    assert all(word in (tmp_path / "out.svg").read_text() for word in ("rival", "small", "aten"))
    with pytest.raises(SystemExit, match="cannot draw"):
        cpu_bench([workload], [], chart_path=tmp_path / "out.txt")


def test_many_families_are_drawn_as_a_line_each(tmp_path):
    from native_core.tools.bench import chart
    from native_core.tools.bench.measure import Result

    times = {"floor_us": 2.0, "ours_us": 3.0, "aten_us": 9.0}
    results = [Result(f"kind{i % 3}", f"job{i}", (1,), "float32", "x", **times) for i in range(6)]
    chart.draw(results, "a GPU", tmp_path / "out.svg")
    picture = (tmp_path / "out.svg").read_text()
    assert "kind2" in picture and "job" not in picture


def test_a_users_own_call(cpu_bench, override):
    calls = override()
    own = command.own_workload("x.topk(3)", (2, 9), "float64")
    code, text = cpu_bench([TOPK], [], own=own)
    assert code == 0 and "2x9" in text and "small" not in text
    assert calls[0][0][0].dtype == torch.float64


@pytest.mark.parametrize(
    "call, dtype, words", [("x.topk(", "float32", "not a Python"), ("x", "nn", "no dtype 'nn'")]
)
def test_a_users_mistakes_are_named(call, dtype, words):
    with pytest.raises(SystemExit, match=words):
        command.own_workload(call, (2, 9), dtype)
