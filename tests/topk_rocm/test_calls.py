"""What surrounds a kernel: outputs, the cache, devices, streams and the router."""

import pytest
import torch

import native_core
from native_core.base import warn
from native_core.kit import table
from native_core.plugin import NativeOpsWarning, settings
from native_core.routing import startup
from native_core.routing.registry import Registry
from native_flydsl.backend import BACKEND
from native_ops_topk import clear_topk_cache, topk_cache_info
from native_ops_topk.check import stable_topk
from native_ops_topk.ops import OPS

pytestmark = pytest.mark.emulated

both = pytest.mark.parametrize(("kernel", "n", "k"), [("register", 1024, 16), ("radix", 8192, 64)])

OUTPUTS = {
    "exact": lambda x, k, dtype: x.new_zeros(2, k, dtype=dtype),
    "empty": lambda x, k, dtype: x.new_zeros(0, dtype=dtype),
    "strided": lambda x, k, dtype: x.new_zeros(k, 2, dtype=dtype).t(),
    "misaligned": lambda x, k, dtype: x.new_zeros(2 * k + 1, dtype=dtype)[1:].view(2, k),
    "in_the_input": lambda x, k, dtype: x[int(dtype == x.dtype)].view(dtype)[: 2 * k].view(2, k),
}


@both
@pytest.mark.parametrize("kind", OUTPUTS)
def test_out(amd, force, kind, kernel, n, k):
    x = torch.randn(2, n, device=amd.device)
    values, indices = (OUTPUTS[kind](x, k, dtype) for dtype in (x.dtype, torch.int64))
    result = amd.check(kernel, x, k, values=values, indices=indices)
    assert result[0] is values and result[1] is indices


@both
def test_copy_on_write(amd, kernel, n, k):
    x = torch.randn(2, n, device=amd.device)
    sources = x.new_zeros(2, k), x.new_zeros(2, k, dtype=torch.int64)
    shared, values, indices = (tensor._lazy_clone() for tensor in (x, *sources))
    result = amd.topk(kernel, shared, k, values=values, indices=indices)
    assert torch._C._is_cow_tensor(shared) and not any(source.any() for source in sources)
    amd.assert_same(result, stable_topk(x, k))


@both
def test_another_row_count_or_rank_is_a_cache_hit(amd, kernel, n, k):
    clear_topk_cache()
    for shape in ((2, n), (3, n), (1, 2, 1, n)):
        amd.check(kernel, torch.randn(shape), k)
    assert topk_cache_info(kernel) == topk_cache_info() == (2, 1, 1)
    clear_topk_cache()
    assert topk_cache_info() == (0, 0, 0)


def test_two_dtypes_are_two_kernels(amd, force):
    clear_topk_cache()
    x = torch.randn(2, 1024)  # negative floats sort the other way as integers
    for view in (-x.abs(), (-x.abs()).view(torch.int32)):
        amd.check("register", view, 16)
    assert topk_cache_info("register") == (0, 2, 2)


@both
def test_second_device_has_its_own_entry(amd, monkeypatch, kernel, n, k):
    if not amd.emulator and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    clear_topk_cache()
    for index in (0, 1):
        x = torch.randn(2, n, device="cpu" if amd.emulator else f"cuda:{index}")
        monkeypatch.setattr(torch.Tensor, "get_device", lambda _, index=index: index)
        amd.assert_same(amd.topk(kernel, x, k), stable_topk(x, k))
        assert (amd.emulator.current_device if amd.emulator else torch.cuda.current_device()) == 0
    assert topk_cache_info(kernel) == (0, 2, 2)
    assert not amd.emulator or [launch.device for launch in amd.emulator.launches] == [0, 1]


@both
def test_two_streams(amd, kernel, n, k):
    x = torch.randn(2, n, device=amd.device)
    results = []
    for handle in (0x1000, 0x2000):
        if amd.emulator:
            amd.emulator.current_stream = handle
            results.append(amd.topk(kernel, x, k))
            assert amd.emulator.launches[-1].stream == handle
        else:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append(amd.topk(kernel, x, k))
    if not amd.emulator:
        torch.cuda.synchronize()
    for result in results:
        amd.assert_same(result, stable_topk(x, k))


@both
def test_graph_replays_after_the_cache_is_cleared(amd, kernel, n, k):
    if amd.emulator:
        pytest.skip("needs an AMD GPU")
    x, graph = torch.randn(2, n, device="cuda"), torch.cuda.CUDAGraph()
    amd.topk(kernel, x, k)
    with torch.cuda.graph(graph):
        result = amd.topk(kernel, x, k)
    clear_topk_cache()
    for _ in range(20):
        x.normal_()
        graph.replay()
        amd.assert_same(result, stable_topk(x, k))


@pytest.fixture
def routed(amd, monkeypatch):
    """`torch.topk` itself reaches the kernels: as installed on a GPU, else at the CPU key."""
    monkeypatch.setattr(warn, "_issued", {})
    clear_topk_cache()
    if amd.emulator:
        monkeypatch.setattr(startup, "_registry", registry := Registry())
        monkeypatch.setattr(BACKEND, "platform", None)
        monkeypatch.setattr(BACKEND, "obstacle", lambda: None)
        registry.backends["flydsl"] = BACKEND
        table.register([OPS[0]._replace(plan={"flydsl": OPS[0].plan["flydsl"]})], "CPU")
    yield amd
    clear_topk_cache()
    if amd.emulator:
        registry.uninstall()


@both
def test_torch_topk_with_autograd_and_out(routed, kernel, n, k):
    x = torch.randn(3, n, device=routed.device, requires_grad=True)
    out = x.new_empty(0), x.new_empty(0, dtype=torch.int64)

    def calls():
        torch.topk(x, k).values.sum().backward()
        torch.topk(x.detach(), k, out=out)

    records = [r for r in native_core.explain(calls) if "topk" in r.op]
    assert [record.kernel for record in records] == [kernel, kernel]
    routed.assert_same(out, stable_topk(x, k))
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, out[1], 1))


def test_declined_and_invalid_calls_reach_aten_and_compile_nothing(routed):
    x = torch.randn(2, 1024, device=routed.device)
    for arguments in ((x, 0), (x, 3), (x[:1], 2), (x[:, :0], 0), (x, 2, 0), (x.half(), 2)):
        [record] = native_core.explain(torch.topk, *arguments)
        assert record.kernel is None and record.reason
    with pytest.raises(RuntimeError, match="out of range"):
        torch.topk(x, 1025)
    assert topk_cache_info() == (0, 0, 0)


def test_unusable_cache_folder_warns_once_and_falls_back(routed, monkeypatch, tmp_path):
    (tmp_path / "home").write_text("a file, where a folder is needed")
    monkeypatch.setattr(settings, "cache_dir", tmp_path / "home")
    x = torch.randn(2, 1024, device=routed.device)
    with pytest.warns(NativeOpsWarning, match="could not compile") as caught:
        for k in (2, 2, 4):
            routed.assert_same(torch.topk(x, k), stable_topk(x, k))
    assert len(caught) == 1
