"""The C++ gate, at the CPU key. A ctypes callback stands in for a compiled kernel."""

import ctypes
import shutil
from types import SimpleNamespace

import pytest
import torch
import toy_ops

import native_core
from native_core.gate import build, files, link
from native_core.kit.plan import Allocate, Decline, Launch, Output, Plan
from native_core.kit.replaying import replays
from native_core.kit.table import Op
from native_core.plugin import NativeOpsWarning, register_op_override, settings
from native_core.runtime.planner import Planner
from native_core.tools import doctor
from native_core.tools.bench.baseline import bypassed
from native_core.torch_private.dispatcher import find_op


@pytest.fixture
def asked(monkeypatch):
    """Gets an entry for each call that reaches Python."""
    calls = []

    def counting(method):
        return lambda *args, **kwargs: calls.append(method) or method(*args, **kwargs)

    for name in "plan", "trace":
        monkeypatch.setattr(Planner, name, counting(getattr(Planner, name)))
    return calls


@pytest.fixture
def toy(simulate, asked, monkeypatch):
    """Overrides `sum` of contiguous float32 rows. So many launches as `failures` says will fail."""
    toy = SimpleNamespace(alignment=4, failures=0, extra=7, during_plan=lambda: None)
    toy.counts = lambda: (len(asked), replays())

    def plan(at, x, dim, keepdim, *, dtype):
        toy.during_plan()
        if dim != (1,) or keepdim or dtype or not toy_ops.is_contiguous_matrix(x):
            return Decline("unfit")
        if x.align < toy.alignment:
            return Decline("unaligned")
        arguments = [x, Output(0), list(x.shape), 1.0, toy.extra]
        return Plan("rows", [Allocate(x.shape[:1], x.dtype)], [Launch((), arguments)])

    def execute(spec, arguments):
        if toy.failures:
            toy.failures -= 1
            return True
        source, target, table, scale, _ = toy.arguments = arguments
        count, n = toy_ops.array(table, 2, kind=ctypes.c_int64)
        toy_ops.array(target, count)[:] = scale * toy_ops.array(source, count, n).sum(1)

    monkeypatch.setattr(toy_ops, "plan_sum", plan, raising=False)
    simulate([toy_ops.op("sum", ["dim_IntList"], smallest=8)], execute)
    return toy


@pytest.fixture
def decline(simulate, monkeypatch):
    """`decline(symbol)` gives that overload a gate, and a plan that takes none of its calls."""
    monkeypatch.setattr(toy_ops, "plan_never", lambda *_, **__: Decline("never"), raising=False)

    def register(symbol):
        name, _, overload = symbol.partition(".")
        simulate([Op(name, {"toy": "toy_ops:plan_never"}, [overload or "default"])], print)

    return register


def rows(count=3, n=4):
    return torch.randint(9, (count, n)).float()


def assert_sums(x, *arguments, **options):
    result = x.sum(*arguments, **options)
    expected = torch.nansum(x, *arguments, **options)  # which is not overridden
    torch.testing.assert_close(result, expected, check_stride=True)


def test_a_repeated_call_is_replayed_on_the_new_input(toy):
    for _ in range(5):
        assert_sums(rows(), 1)
    assert toy.counts() == (1, 4)
    assert list(map(type, toy.arguments)) == [int, int, int, float, int]
    assert native_core.stats()["accepted"] == {"sum.dim_IntList": {"rows": 5}}


def test_a_bypassed_gate_sees_no_call_and_forgets_nothing(toy):
    assert_sums(rows(), 1)
    with bypassed():
        assert_sums(rows(), 1)
        assert_sums(rows(1, 2), 1)
    assert native_core.stats()["declined"] == {}
    assert toy.counts() == (1, 0)
    assert_sums(rows(), 1)
    assert toy.counts() == (1, 1)


def test_a_sham_bypass_leaves_the_gate_on(toy):
    assert_sums(rows(), 1)
    with bypassed(sham=True):
        assert_sums(rows(), 1)
    assert_sums(rows(), 1)
    assert toy.counts() == (1, 2)


def test_whatever_the_plan_may_tell_apart_asks_again(toy, asked):
    toy.alignment = 16
    calls = [
        lambda: assert_sums(rows(), 1),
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
        assert len(asked) == min(number, len(calls))


def test_one_decline_covers_every_small_size(toy, asked):
    for n in range(1, 8):
        assert_sums(rows(1, n), 1)
    assert len(asked) == 1
    assert native_core.stats()["declined"] == {"sum.dim_IntList": {"too small to gain": 7}}
    assert native_core.explain(torch.sum, rows(1, 8), 1)[0].kernel == "rows"


def test_a_repeated_decline_is_counted_and_holds_for_its_own_alignment_and_shape(toy, asked):
    toy.alignment = 16
    memory = rows(1, 64)[0]
    for start in (1, 5, 9, 13):
        assert_sums(memory[start : start + 12].view(3, 4), 1)
        assert_sums(rows(4, 3).t(), 1)
    assert len(asked) == 2
    assert_sums(memory[16:28].view(3, 4), 1)
    assert native_core.stats()["declined"] == {"sum.dim_IntList": {"unaligned": 4, "unfit": 4}}
    assert native_core.stats()["accepted"] == {"sum.dim_IntList": {"rows": 1}}


def test_a_repeated_decline_is_forgotten_with_the_rest(toy):
    toy.alignment, x = 16, rows(1, 13)[0, 1:].view(3, 4)
    for _ in range(3):
        assert_sums(x, 1)
    toy.alignment = 4
    link.forget()
    assert_sums(x, 1)
    assert native_core.stats()["accepted"] == {"sum.dim_IntList": {"rows": 1}}


def test_switches_take_effect_at_once(toy):
    for _ in range(2):
        assert_sums(rows(), 1)
    with native_core.operations_disabled("sum"):
        for n in range(4, 9):
            assert_sums(rows(3, n), 1)
    assert toy.counts() == (1, 1)
    for _ in range(2):
        assert_sums(rows(), 1)
    assert toy.counts() == (2, 2)


def test_an_answer_overtaken_by_a_switch_is_dropped(toy):
    toy.during_plan = lambda: native_core.disable_operations("sum")
    for _ in range(3):
        assert_sums(rows(), 1)
    assert replays() == 0


def test_explain_and_the_check_see_every_call(toy, asked, monkeypatch):
    def calls():
        for _ in range(3):
            rows().sum(1), rows(1, 2).sum(1)

    calls()
    seen = [(record.kernel, record.reason) for record in native_core.explain(calls)]
    assert seen == [("rows", None), (None, "too small to gain")] * 3
    calls()
    monkeypatch.setattr(settings, "check", True)
    before = len(asked)
    calls()
    assert len(asked) == before + 6


def test_a_failed_replay_goes_to_the_router(toy):
    assert_sums(rows(), 1)
    toy.failures = 1
    assert_sums(rows(), 1)
    assert toy.counts() == (2, 0) and toy.failures == 0
    assert native_core.stats()["accepted"] == {"sum.dim_IntList": {"rows": 2}}


def test_one_failed_run_is_no_lasting_decline(toy):
    toy.failures = 1
    with pytest.warns(NativeOpsWarning, match="the launch failed"):
        assert_sums(rows(), 1)
    for _ in range(3):
        assert_sums(rows(), 1)
    assert toy.counts() == (2, 2)


@pytest.mark.parametrize("argument, words", [("seven", "cannot take"), (2**64, "too big")])
def test_a_launch_that_the_gate_cannot_make_stays_in_python(toy, argument, words):
    toy.extra = argument
    with pytest.warns(NativeOpsWarning, match=words):
        for _ in range(3):
            assert_sums(rows(), 1)
    assert toy.counts() == (3, 0)


def test_calls_of_every_listed_signature_are_declined_unboxed(decline, asked, registry):
    """Each typed kernel must pass on exactly what it was given."""
    reductions = pytest.importorskip("native_ops_reductions.ops")
    for symbol in (symbol for op in reductions.OPS for symbol in op.symbols):
        decline(symbol)
        table = torch._C._dispatch_dump(f"aten::{symbol}").splitlines()
        assert "unboxed" in next(line for line in table if "native-ops gate" in line), symbol

    def calls():
        x = torch.arange(12.0).view(3, 4).sin()
        for op in reductions.OPS:
            function = torch.linalg.vector_norm if "norm" in op.name else getattr(torch, op.name)
            yield (result := function(x, dim=1))
            if op.name not in ("var_mean", "std_mean", "count_nonzero"):
                out = result * 0 if torch.is_tensor(result) else tuple(r * 0 for r in result)
                yield function(x, dim=1, out=out if op.name not in ("any", "all") else out.bool())

    first, questions = list(calls()), len(asked)
    again = list(calls())
    assert len(asked) == questions > 0
    registry.uninstall()
    assert str(first) == str(again) == str(list(calls()))


def test_sorts_and_selections_are_declined_unboxed(decline):
    x = torch.arange(12.0).view(3, 4).sin()
    arguments = {
        ("sort", "sort.values"): ((0, True), {}),
        ("sort.stable", "sort.values_stable"): ((), {"stable": True, "dim": 0, "descending": True}),
        ("kthvalue.values",): ((3, 0, True), {}),
        ("median.dim_values",): ((0, True), {}),
        ("nanmedian.dim_values",): ((0, True), {}),
        ("median", "nanmedian"): ((), {}),
    }
    for symbols, (args, kwargs) in arguments.items():
        for symbol in symbols:
            op = find_op("aten", symbol)
            outs = {"values": x.new_empty(0), "indices": x.new_empty(0, dtype=torch.int64)}
            given = kwargs | outs if "values" in symbol.partition(".")[2] else kwargs
            expected = str(op(x, *args, **given))
            decline(symbol)
            assert "native-ops gate, typed" in torch._C._dispatch_dump(f"aten::{symbol}"), symbol
            assert [str(op(x, *args, **given)) for _ in range(2)] == [expected] * 2


def test_an_override_that_promises_nothing_sees_every_call(toy):
    seen = []
    slot = "mydsl", "aten", "sum.dim_IntList", "CPU"
    register_op_override(*slot, lambda *args: seen.append(args), print)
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
    assert replays() >= 2 and torch._C._is_cow_tensor(shared)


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
    assert replays()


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
        assert {route.layers for route in routes} == {0}
        assert "native_core.routing.router" not in sys.modules
        import start_cuda
        assert all(route.gate and route.layers == 1 for route in routes)
        typed = [r for r in routes if r.target.lib == "aten" and not r.overrides[0].op.long_lists]
        slots = {r.target.op: torch._C._dispatch_dump(r.target.qualified) for r in typed}
        assert not [op for op, slot in slots.items() if "native-ops gate, typed" not in slot]

        gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        with contextlib.suppress(RuntimeError):  # aten's, once we have declined
            torch.ops.aten.topk.default.redispatch(gpu, torch.ones(3).double(), 2)
        assert native_core.stats()["declined"] == {"topk": {"float64 is not supported": 1}}
    """
    python.code(source, NATIVE_OPS_CACHE_DIR=str(built))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")
def test_it_lies_beneath_torchs_own_overrides(built, python):
    python.plugin(
        "declining",
        """
        from native_core import active_registry
        from native_core.kit import table
        from native_core.plugin import Backend, Decline
        asked = []
        plan = lambda *args: asked.append(1) or Decline("no")
        def register():
            active_registry().backends["toy"] = type("Toy", (Backend,), {"name": "toy"})()
            table.register([table.Op("topk", {"toy": "declining:plan"})], "CPU")
        """,
        ops="register",
    )
    python.code(
        """
        import torch, declining, native_core
        from torch._native import registry
        from torch.backends import python_native
        registry.register_op_override("triton", "aten", "topk", "CPU", lambda *a: False, print)
        x, declined = torch.arange(9.0), lambda: native_core.stats()["declined"]["topk"]["no"]
        for off in (python_native.operations_disabled, native_core.operations_disabled) * 2:
            with off("topk"):
                assert x.topk(1).indices == 8
            declining.asked.clear()
            before = declined()
            assert [x.topk(1).indices for _ in range(3)] == [8] * 3
            assert declined() == before + 3 and len(declining.asked) <= 1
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
    content = files.library_path().read_bytes()
    reload(tmp_path)
    files.library_path().parent.mkdir(mode=0o700)
    files.library_path().write_bytes(content[:5000])
    assert "checksum" in reload(tmp_path)


def test_a_gate_is_built_again_only_for_an_op_that_it_lacks(built, reload, tmp_path, monkeypatch):
    shutil.copytree(built, tmp_path / "cache")
    reload(tmp_path / "cache")
    monkeypatch.setenv("CXX", "false")
    assert build.build(
        [Op("topk", {}, ["default", "values"]), Op("split", {}, ["Tensor"])]
    ).exists()
    with pytest.raises(build.BuildError):
        build.build([Op("tril", {})])
    assert isinstance(reload(tmp_path / "cache"), ctypes.CDLL)


def test_a_background_build_that_fails_is_tried_once(reload, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    monkeypatch.setenv("CXX", str(compiler))
    reload(tmp_path)
    assert build.start_in_background([]) is None  # and it may yet be installed

    compiler.write_text("#!/bin/sh\necho >> $0.runs; sleep 0.3; echo too old >&2; exit 1")
    compiler.chmod(0o700)
    for builder in [build.start_in_background([]), build.start_in_background([])]:
        builder.wait(60)
    log = files.failure_log(files.library_path())
    assert log.read_text() == "too old\n" and (tmp_path / "compiler.runs").read_text() == "\n"
    assert "did not compile" in reload(tmp_path)
    assert build.start_in_background([]) is None

    log.unlink()
    monkeypatch.setattr(build.sys, "frozen", True, raising=False)
    assert build.start_in_background([]) is None
