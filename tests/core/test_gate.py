"""The C++ gate, at the CPU key. A ctypes callback stands in for a compiled kernel."""

import ctypes
import functools
import os
import time
from types import SimpleNamespace

import pytest
import torch

import native_core
from native_core import doctor
from native_core.gate import build, link
from native_core.plugin import Decline, register_planned_override, settings
from native_core.replay import INPUT, Replay, buffer


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A cache folder that holds the gate. Parallel workers share it."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "gate-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "cache_dir", folder)
        build.build()
    return folder


@pytest.fixture
def reload(monkeypatch):
    """Look for the gate in a cache folder, as a new process would."""

    def look_in(folder):
        monkeypatch.setattr(settings, "cache_dir", folder)
        monkeypatch.setattr(link, "library", functools.cache(link.library.__wrapped__))
        return link.library()

    return look_in


class Argument(ctypes.Structure):
    _fields_ = [("type", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_int64)]


@pytest.fixture
def toy(built, reload, registry):
    """Overrides `sum` of contiguous float32 rows. It counts what reaches Python and the kernel."""
    assert isinstance(reload(built), ctypes.CDLL)
    toy = SimpleNamespace(plans=0, launches=0, failing=False, during_plan=lambda: None)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(Argument), ctypes.c_int32)
    def launch(_, arguments, count):
        toy.launches += 1
        toy.types = [argument.type for argument in arguments[:count]]
        source, target, table, scale = (argument.value for argument in arguments[:4])
        rows, n = (ctypes.c_int64 * 2).from_address(table)
        scale = ctypes.c_double.from_buffer(ctypes.c_int64(scale)).value
        data = (ctypes.c_float * (rows * n)).from_address(source)
        sums = [scale * sum(data[row * n : row * n + n]) for row in range(rows)]
        (ctypes.c_float * rows).from_address(target)[:] = sums
        return int(toy.failing)

    def plan(x, dim=None, keepdim=False, *, dtype=None):
        toy.plans += 1
        toy.during_plan()
        if x.numel() < 8:
            return Decline("small", below=8)
        if dim != [1] or keepdim or dtype or x.dtype != torch.float32 or not x.is_contiguous():
            return Decline("unfit")
        return SimpleNamespace(kernel="rows", shape=list(x.shape))

    def replay(plan):
        address = ctypes.cast(launch, ctypes.c_void_p).value
        arguments = [INPUT, buffer(0), plan.shape, 1.0, buffer(1), 7]
        return Replay(address, arguments, [(plan.shape[:1], torch.float32), ([64], torch.uint8)])

    def run(plan, x, *_):
        return x @ torch.ones(x.shape[1])

    register_planned_override("toy", "aten", "sum.dim_IntList", "CPU", plan, run, replay=replay)
    return toy


def rows(count=3, n=4):
    return torch.randint(9, (count, n)).float()


def assert_sums(x, *arguments, **options):
    result = x.sum(*arguments, **options)
    expected = torch.nansum(x, *arguments, **options)  # which is not overridden
    torch.testing.assert_close(result, expected, check_stride=True)


def test_a_repeated_call_is_replayed_on_the_new_input(toy):
    for _ in range(5):
        assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (1, 4)
    assert toy.types == [1, 1, 1, 3, 1, 1]  # tvm-ffi's integers, and one float
    assert native_core.stats()["accepted"] == {"sum.dim_IntList": {"rows": 5}}


def test_any_difference_in_the_call_asks_again(toy):
    calls = [
        lambda: assert_sums(rows(), 1),
        lambda: assert_sums(rows(4, 3), 1),
        lambda: assert_sums(rows(4, 3).t(), 1),
        lambda: assert_sums(rows(1, 13)[0, 1:].view(3, 4), 1),
        lambda: assert_sums(rows().double(), 1),
        lambda: assert_sums(rows(), 0),
        lambda: assert_sums(rows(), (1, 0)),
        lambda: assert_sums(rows(), 1, True),
        lambda: assert_sums(rows(), 1, dtype=torch.float64),
    ]
    for number, call in enumerate(calls * 2, 1):
        call()
        assert toy.plans == min(number, len(calls))


def test_one_decline_covers_every_small_size(toy):
    for n in range(1, 8):
        assert_sums(rows(1, n), 1)
    assert toy.plans == 1
    assert native_core.stats()["declined"] == {"sum.dim_IntList": {"small": 7}}
    assert native_core.explain(torch.sum, rows(1, 8), 1)[0].kernel == "rows"


def test_switches_take_effect_at_once(toy):
    for _ in range(2):
        assert_sums(rows(), 1)
    with native_core.operations_disabled("sum"):
        for n in range(4, 9):
            assert_sums(rows(3, n), 1)
    assert (toy.plans, toy.launches) == (1, 1)
    for _ in range(2):
        assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (2, 2)


def test_an_answer_overtaken_by_a_switch_is_dropped(toy):
    toy.during_plan = lambda: native_core.disable_operations("sum")
    for _ in range(3):
        assert_sums(rows(), 1)
    assert toy.launches == 0


def test_explain_and_the_check_see_every_call(toy, monkeypatch):
    def calls():
        for _ in range(3):
            rows().sum(1), rows(1, 2).sum(1)

    calls()
    seen = [(record.kernel, record.reason) for record in native_core.explain(calls)]
    assert seen == [("rows", None), (None, "small")] * 3
    calls()
    monkeypatch.setattr(settings, "check", True)
    before = toy.plans
    calls()
    assert toy.plans == before + 6


def test_a_failed_replay_goes_to_the_router(toy):
    assert_sums(rows(), 1)
    toy.failing = True
    assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (2, 1)


def test_an_override_that_promises_nothing_sees_every_call(toy, override):
    seen = []
    override("sum.dim_IntList", cond=lambda *args: seen.append(args))
    for _ in range(3):
        assert_sums(rows(1, 2), 1)
    assert len(seen) == 3


def test_autograd_and_copy_on_write(toy):
    x = rows().requires_grad_()
    for _ in range(2):
        x.sum(1).backward(torch.ones(3))
    assert torch.equal(x.grad, torch.full_like(x, 2))
    shared = rows()._lazy_clone()
    for _ in range(2):
        shared.sum(1)
    assert toy.launches >= 2 and torch._C._is_cow_tensor(shared)


def test_errors_are_atens(toy):
    for _ in range(2):
        with pytest.raises(IndexError, match="Dimension out of range"):
            rows().sum(2)


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="needs named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_keep_working(toy):
    assert rows().refine_names("row", "column").sum("column").names == ("row",)


def test_threads_call_while_another_toggles(toy, race):
    def call():
        for n in [*range(1, 6)] * 60:
            assert_sums(rows(3, n), 1)

    race(call, native_core.disabled)
    assert toy.launches


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_strangers_override_lies_on_top(toy, registry):
    for _ in range(2):
        rows().sum(1)
    assert "another library" not in "".join(doctor.examine())
    with torch.library._scoped_library("aten", "IMPL") as stranger:
        stranger.impl("sum.dim_IntList", lambda *_: torch.tensor(-1), "CPU")
        assert rows().sum(1) == -1
    assert_sums(rows(), 1)
    registry.uninstall()
    assert not native_core.explain(torch.sum, rows(), 1)


def test_the_installed_ops_get_their_routers_and_gates_when_cuda_starts(built, python):
    pytest.importorskip("native_ops_topk")
    source = """
        import contextlib, sys, torch, native_core
        routes = native_core.active_registry().routes.values()
        assert {route.layers for route in routes} == {0} and "native_core.router" not in sys.modules
        import start_cuda
        assert {route.layers for route in routes} == {2}

        gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        with contextlib.suppress(RuntimeError):  # aten's, once we have declined
            torch.ops.aten.topk.default.redispatch(gpu, torch.ones(3), 4)
        assert native_core.stats()["declined"] == {"topk": {"k is out of range": 1}}
    """
    python.code(source, NATIVE_OPS_CACHE_DIR=str(built))


def test_it_lies_beneath_torchs_own_overrides(built, python):
    pytest.importorskip("torch._native")
    python.plugin(
        "declining",
        """
        from native_core.plugin import Decline, register_planned_override
        asked = []
        def register():
            plan = lambda *args: asked.append(1) or Decline("no")
            register_planned_override("toy", "aten", "topk", "CPU", plan, plan, replay=plan)
        """,
        ops="register",
    )
    python.code(
        """
        import torch, declining, native_core
        from torch._native import registry
        from torch.backends import python_native
        registry.register_op_override("triton", "aten", "topk", "CPU", lambda *a: False, print)
        x = torch.arange(9.0)
        for off in (python_native.operations_disabled, native_core.operations_disabled) * 2:
            with off("topk"):
                assert x.topk(1).indices == 8
            declining.asked.clear()
            assert [x.topk(1).indices for _ in range(3)] == [8] * 3
            assert len(declining.asked) <= 1
        """,
        NATIVE_OPS_CACHE_DIR=str(built),
    )


def test_doctor_says_which_router_is_in_use(built, reload, tmp_path):
    reload(tmp_path)
    assert "C++ gate: off, because it is not built yet" in "".join(doctor.examine())
    reload(built)
    assert "C++ gate: on" in "".join(doctor.examine())


def test_a_damaged_gate_is_not_loaded(built, reload, tmp_path):
    reload(built)
    content = link.library_path().read_bytes()
    reload(tmp_path)
    link.library_path().parent.mkdir(mode=0o700)
    link.library_path().write_bytes(content[:5000])
    assert "checksum" in reload(tmp_path)


def test_without_a_compiler_the_background_build_fails_once(reload, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    reload(tmp_path)
    build.start_in_background()
    log, deadline = link.failure_log(link.library_path()), time.monotonic() + 60
    while not (log.exists() and log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert "no-such-compiler" in log.read_text()
    assert "did not compile" in reload(tmp_path)

    monkeypatch.setattr(build.subprocess, "Popen", None)
    build.start_in_background()  # would raise, were it to start a process
    log.unlink()
    monkeypatch.setattr(build.sys, "frozen", True, raising=False)
    build.start_in_background()
