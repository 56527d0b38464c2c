"""The C++ gate, at the CPU key. A ctypes callback stands in for a compiled kernel."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

import native_core
from native_core.commands import doctor
from native_core.commands.bench.baseline import bypassed
from native_core.gate import build, files, link
from native_core.plugin import (
    Decline,
    KernelUnavailable,
    NativeOpsWarning,
    register_planned_override,
    settings,
)
from native_core.replay import INPUT, Replay, buffer
from native_core.torch_private.dispatcher import find_op


class Argument(ctypes.Structure):
    _fields_ = [("type", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_int64)]


@pytest.fixture
def toy(gate, registry):
    """Overrides `sum` of contiguous float32 rows. It counts what reaches Python and the kernel."""
    toy = SimpleNamespace(plans=0, launches=0, failing=False, fault={}, during_plan=lambda: None)
    toy.alignment = 4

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
        if x.data_ptr() % toy.alignment:
            return Decline("unaligned")
        return SimpleNamespace(kernel="rows", shape=list(x.shape))

    def replay(plan):
        address = ctypes.cast(launch, ctypes.c_void_p).value
        arguments = [INPUT, buffer(0), plan.shape, 1.0, buffer(1), 7]
        buffers = [(plan.shape[:1], torch.float32), ([64], torch.uint8)]
        return Replay(address, arguments, buffers)._replace(**toy.fault)

    def run(plan, x, *_):
        if toy.failing and not toy.launches:
            raise KernelUnavailable("not now")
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


def test_a_bypassed_gate_sees_no_call_and_forgets_nothing(toy):
    assert_sums(rows(), 1)
    with bypassed():
        assert_sums(rows(), 1)
        assert_sums(rows(1, 2), 1)
    assert native_core.stats()["declined"] == {}
    assert (toy.plans, toy.launches) == (1, 0)
    assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (1, 1)


def test_a_sham_bypass_leaves_the_gate_on(toy):
    assert_sums(rows(), 1)
    with bypassed(sham=True):
        assert_sums(rows(), 1)
    assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (1, 2)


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


def test_a_repeated_decline_is_counted_and_holds_for_its_own_alignment_and_shape(toy):
    toy.alignment = 16
    memory = rows(1, 64)[0]
    for start in (1, 5, 9, 13):
        assert_sums(memory[start : start + 12].view(3, 4), 1)
        assert_sums(rows(4, 3).t(), 1)
    assert toy.plans == 2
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


def test_one_failed_run_is_no_lasting_decline(toy):
    toy.failing = True
    with pytest.warns(NativeOpsWarning, match="not now"):
        assert_sums(rows(), 1)
    toy.failing, toy.launches = False, 0
    for _ in range(3):
        assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (2, 2)


@pytest.mark.parametrize(
    "fault, words",
    [
        ({"buffers": []}, "first buffers"),
        ({"buffers": [([2], torch.float32), ([64], torch.uint8)]}, "first buffers"),
        ({"buffers": [([3], torch.float16), ([64], torch.uint8)]}, "first buffers"),
        ({"buffers": [([3], torch.float32)]}, "buffer that it does not have"),
        ({"arguments": [buffer(-1)]}, "no address"),
        ({"arguments": ["seven"]}, "cannot take"),
        ({"arguments": [2**64]}, "64 bits"),
        ({"launch": 0}, "null"),
    ],
)
def test_a_faulty_record_is_refused(toy, fault, words):
    toy.fault = fault
    with pytest.warns(NativeOpsWarning, match=words):
        for _ in range(3):
            assert_sums(rows(), 1)
    assert (toy.plans, toy.launches) == (3, 0)


def test_a_record_cannot_stand_for_an_op_in_place(gate, registry):
    def replay(plan):
        return Replay(1, [INPUT], [([4], torch.float32)])

    plan = SimpleNamespace(kernel="times")
    register_planned_override(
        "toy", "aten", "neg_", "CPU", lambda x: plan, lambda _, x: x.mul_(-1), replay=replay
    )
    sibling = torch.ones(4)
    with pytest.warns(NativeOpsWarning, match="writes to an argument"):
        for _ in range(3):
            x = sibling._lazy_clone()
            assert x.neg_() is x and x.eq(-1).all() and sibling.eq(1).all()


def test_a_record_is_not_trusted_with_a_second_tensor(gate, registry):
    def plan(x, y):
        return Decline("negative") if y[0] < 0 else SimpleNamespace(kernel="first")

    register_planned_override("toy", "aten", "dot", "CPU", plan, lambda _, x, y: y[0], replay=print)
    assert [torch.ones(2).dot(torch.full([2], y)) for y in (-1.0, 1.0, -1.0)] == [-2, 1, -2]


def test_small_calls_of_every_listed_signature_are_declined_unboxed(gate, registry):
    """Each typed kernel must pass on exactly what it was given."""
    reductions = pytest.importorskip("native_ops_reductions.ops")
    small, plans = Decline("small", below=100), []
    symbols = [symbol for op in reductions.OPS for symbol in op.symbols]
    for symbol in symbols:
        plan = lambda *_, **__: plans.append(1) or small  # noqa: E731
        register_planned_override("toy", "aten", symbol, "CPU", plan, print, replay=print)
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

    first, asked = list(calls()), len(plans)
    again = list(calls())
    assert len(plans) == asked
    registry.uninstall()
    assert str(first) == str(again) == str(list(calls()))


def test_sorts_and_selections_are_declined_unboxed(gate, registry):
    x = torch.arange(12.0).view(3, 4).sin()
    arguments = {
        ("sort", "sort.values"): ((0, True), {}),
        ("sort.stable", "sort.values_stable"): ((), {"stable": True, "dim": 0, "descending": True}),
        ("kthvalue", "kthvalue.values"): ((3, 0, True), {}),
        ("median.dim", "median.dim_values"): ((0, True), {}),
        ("nanmedian.dim", "nanmedian.dim_values"): ((0, True), {}),
        ("median", "nanmedian"): ((), {}),
    }
    for symbols, (args, kwargs) in arguments.items():
        for symbol in symbols:
            op = find_op("aten", symbol)
            outs = {"values": x.new_empty(0), "indices": x.new_empty(0, dtype=torch.int64)}
            given = kwargs | outs if "values" in symbol.partition(".")[2] else kwargs
            expected = str(op(x, *args, **given))
            plan = lambda *_, **__: Decline("never")  # noqa: E731
            register_planned_override("toy", "aten", symbol, "CPU", plan, print, replay=print)
            assert "native-ops gate, typed" in torch._C._dispatch_dump(f"aten::{symbol}"), symbol
            assert [str(op(x, *args, **given)) for _ in range(2)] == [expected] * 2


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
        assert {route.layers for route in routes} == {0}
        assert "native_core.routing.router" not in sys.modules
        import start_cuda
        assert all(route.gate and route.layers == 1 for route in routes)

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
    content = files.library_path().read_bytes()
    reload(tmp_path)
    files.library_path().parent.mkdir(mode=0o700)
    files.library_path().write_bytes(content[:5000])
    assert "checksum" in reload(tmp_path)


def test_a_background_build_that_fails_is_tried_once(reload, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    monkeypatch.setenv("CXX", str(compiler))
    reload(tmp_path)
    assert build.start_in_background() is None  # and it may yet be installed

    compiler.write_text("#!/bin/sh\necho >> $0.runs; sleep 0.3; echo too old >&2; exit 1")
    compiler.chmod(0o700)
    for builder in [build.start_in_background(), build.start_in_background()]:
        builder.wait(60)
    log = files.failure_log(files.library_path())
    assert log.read_text() == "too old\n" and (tmp_path / "compiler.runs").read_text() == "\n"
    assert "did not compile" in reload(tmp_path)
    assert build.start_in_background() is None

    log.unlink()
    monkeypatch.setattr(build.sys, "frozen", True, raising=False)
    assert build.start_in_background() is None
