"""Long runs, threads, streams and a full GPU: through the Python router, and through the gate."""

import gc
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import native_core
from native_core.kit.replaying import accepted
from native_core.routing.startup import active_registry

pytestmark = pytest.mark.gpu

# One call for each kind of launch: with and without scratch, and with one and two outputs.
CALLS = [
    ((512, 256), lambda x: x.topk(8)),
    ((2, 300_001), lambda x: x.topk(50, largest=False)),
    ((1, 70_001), lambda x: x.topk(15_000, sorted=False)),
    ((4096, 300), lambda x: x.argmax(1)),
    ((4096, 300), lambda x: torch.var_mean(x, 0, correction=0.5)),
    ((1 << 23,), lambda x: x.sum()),
]


def assert_same(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)


@pytest.fixture(params=["router", "gate"])
def jobs(request, monkeypatch):
    """Inputs, calls, and the results that our kernels give them through the router."""
    torch.cuda.init()  # which installs the routers
    if request.param == "router":
        for route in active_registry().routes.values():
            monkeypatch.setattr(route, "gate", None)  # so that the gate is told nothing
    jobs = []
    for shape, call in CALLS:
        x, results = torch.randn(shape, device="cuda"), []
        (record,) = native_core.explain(lambda c=call, x=x, r=results: r.append(c(x)))
        assert record.kernel, record.reason
        jobs.append((x, call, results[0]))
    return jobs


def test_repeated_calls_see_their_own_input(jobs, request):
    tallies = active_registry().ledger.accepted.values()

    def in_python():
        return sum(sum(tally.values()) for tally in tallies)

    before, python_before = accepted(), in_python()
    for x, call, expected in jobs:
        call(torch.zeros_like(x))
        shared = x._lazy_clone()
        assert_same(call(shared), expected)
        assert torch._C._is_cow_tensor(shared)
    assert accepted() - before == 2 * len(jobs)
    replays = 2 * len(jobs) - (in_python() - python_before)
    assert replays == (len(jobs) if "gate" in request.node.callspec.id else 0)


def test_eight_threads_on_their_own_streams_while_another_toggles(jobs, race):
    before = accepted()
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for x, call, expected in jobs * 15:
                torch.cuda._sleep(20_000)  # a launch on another stream would overtake the copy
                # aten may answer instead, in another order or with other rounding.
                first, wanted = (tree_leaves(r)[0].flatten() for r in (call(x + 0), expected))
                torch.testing.assert_close(
                    first.sort().values, wanted.sort().values, rtol=1e-3, atol=1e-2
                )

    race(work, native_core.cutedsl.disabled)
    assert accepted() > before


def test_ten_thousand_graph_replays(jobs):
    for x, call, _ in jobs:
        call(x)
    graph, before = torch.cuda.CUDAGraph(), accepted()
    with torch.cuda.graph(graph):
        results = [call(x) for x, call, _ in jobs]
    assert accepted() - before == len(jobs)
    for _ in range(10_000):
        graph.replay()
    assert_same(results, [expected for *_, expected in jobs])


def test_memory_is_flat_over_a_hundred_thousand_calls(jobs):
    row = torch.randn(1, 12_000, device="cuda")

    def run(rounds):
        for turn in range(rounds):
            for x, call, _ in jobs:
                call(x)
            growing = row[:, : 2000 + turn % 10_000]  # more shapes than any memo holds
            growing.topk(4), growing.sum()
        torch.cuda.synchronize()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * 4096, torch.cuda.memory_allocated()

    host, gpu = run(5_000)
    later_host, later_gpu = run(100_000 // (len(jobs) + 2))
    assert later_gpu == gpu and later_host - host < 8e6


def test_out_of_memory_is_torchs_error_and_the_next_call_works(jobs):
    x = torch.randn(64, 1 << 20, device="cuda")
    x.topk(500_000, sorted=False)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e8) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            x.topk(500_000, sorted=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    for x, call, expected in jobs:
        assert_same(call(x), expected)


def test_scratch_that_does_not_fit_leaves_the_call_to_aten(python):
    """In a process of its own, whose allocator has no free fragment to spare."""
    source = """
        import torch, native_core
        x = torch.randn(16384, 16384, device="cuda")
        expected = x.topk(1400, 0).values  # which packs a copy of x, and which the gate records
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        limit = torch.cuda.memory_reserved() + 600 * 2**20
        torch.cuda.set_per_process_memory_fraction(limit / total)
        assert torch.equal(x.topk(1400, 0).values, expected)
        torch.cuda.set_per_process_memory_fraction(1.0)
        x.topk(1400, 0)
        assert native_core.stats()["accepted"]["topk"] == {"groups": 2}
    """
    assert python.code(source).stderr.count("no memory for a kernel's scratch") == 1
