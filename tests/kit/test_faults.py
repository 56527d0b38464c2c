"""Failed launches, missing kernels and faulty plans."""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_ops

import native_core
from native_core.gate import link
from native_core.kit import table
from native_core.kit.plan import Allocate, Copy, Launch, Output, Plan, Scratch
from native_core.kit.replaying import in_gate, in_python, replays
from native_core.plugin import NativeOpsWarning, settings

pytestmark = pytest.mark.filterwarnings("ignore:.*the launch failed")

SUMS = [[1, 2, 3, 4]] * 2


def scan():
    assert torch.ones(2, 4).cumsum(1).tolist() == SUMS


@pytest.mark.parametrize("earlier", [0, 2], ids=["in Python", "in the gate"])
@pytest.mark.parametrize("kernel", ["scale", "scan"])
def test_one_failed_launch_is_no_lasting_decline(toy, earlier, kernel):
    for _ in range(earlier):
        scan()
    toy.failing.add(kernel)
    scan()
    toy.failing.clear()
    in_gate(scan)
    assert native_core.stats()["declined"] == {"cumsum": {"the launch failed": 1}}


def test_a_launch_that_always_fails_is_given_up(toy):
    toy.failing.add("scale")
    for _ in range(10):
        scan()
    assert len(toy.launches) == 3


@pytest.mark.parametrize("earlier", [0, 2], ids=["in Python", "in the gate"])
def test_no_fallback_sees_a_half_overwritten_input(toy, earlier):
    for _ in range(earlier):
        torch.ones(2, 4).cumsum_(1)
    toy.failing.add("scan")
    with pytest.raises(RuntimeError, match="had overwritten the input"):
        torch.ones(2, 4).cumsum_(1)
    toy.failing.add("scale")
    assert torch.ones(2, 4).cumsum_(1).tolist() == SUMS


def test_a_kernel_that_does_not_compile_is_declined_in_the_gate(toy, monkeypatch):
    monkeypatch.setattr(toy.backend.memo, "_load", lambda *_: 1 / 0)
    out = torch.empty(0)
    with pytest.warns(NativeOpsWarning, match="could not compile"):
        for rows in range(2, 9):
            assert torch.cumsum(torch.ones(rows, 4), 1, out=out.resize_(0))[0].tolist() == SUMS[0]
    assert len(toy.plans) <= 2


def test_a_kernel_that_only_python_can_launch_is_not_recorded_again(toy):
    scan()
    for kernel in toy.backend.memo._kernels.values():
        kernel.address = 0
    link.forget()
    toy.plans.clear()
    for _ in range(5):
        scan()
    assert len(toy.plans) == 2 and replays() == 0  # one recording, and one for Python's memo


def test_scratch_that_does_not_fit_frees_the_results_and_falls_back(toy, monkeypatch):
    allocate, made, tracebacks = torch.Tensor.new_empty, [], []

    def second_fails(*args, **kwargs):
        if made:
            tracebacks.append(error := torch.OutOfMemoryError())
            raise error
        made.append(weakref.ref(result := allocate(*args, **kwargs)))
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", second_fails)
    with pytest.warns(NativeOpsWarning, match="no memory"):
        assert torch.ones(4, 2).t().cumsum(1).tolist() == SUMS
    assert tracebacks and made[0]() is None


@pytest.mark.parametrize(
    "plan, words",
    [
        (lambda x, new: Plan("k", [], []), "raised"),
        (lambda x, new: Plan("k", [new, new], []), "raised"),
        (lambda x, new: Plan("k", [x], []), "must be a new tensor"),
        (lambda x, new: Plan("k", [new], [Copy(x, Output(0))]), "only reads"),
        (lambda x, new: Plan("k", [new], [Launch((), [Scratch(0)])]), "raised"),
        (lambda x, new: Plan("k", [new], [Launch((), [x._replace(slot=7)])]), "does not have"),
    ],
)
def test_a_plan_that_defies_the_schema_warns_and_falls_back(toy, monkeypatch, plan, words):
    monkeypatch.setattr(
        "toy_ops.plan_cumsum", lambda at, x, *a, **k: plan(x, Allocate(x.shape, x.dtype))
    )
    with pytest.warns(NativeOpsWarning, match=words):
        for _ in range(3):
            scan()
    assert not toy.launches


def test_a_plan_that_cannot_bear_traced_numbers_is_pinned(toy, monkeypatch):
    plan = toy_ops.plan_cumsum

    def picky(at, x, *args, **kwargs):
        assert np.array(x.shape).dtype == np.int64 and type(x.shape[0]) is int
        return plan(at, x, *args, **kwargs)

    monkeypatch.setattr("toy_ops.plan_cumsum", picky)
    for rows in 2, 3, 2, 3:
        assert torch.ones(rows, 4).cumsum(1)[-1].tolist() == SUMS[0]
    assert (len(toy.plans), replays()) == (2, 2)


def test_without_the_gate_plans_are_remembered_by_layout(toy):
    x = torch.rand(9)
    first, second = x[:8].view(2, 4), torch.rand(2, 4)
    calls = [first, second, x[1:].view(2, 4), first.view(4, 2).t(), first.view(4, 2), second]
    for number, view in zip([1, 1, 2, 3, 4, 4], calls, strict=True):
        result = in_python(partial(view.cumsum, 1))
        torch.testing.assert_close(result, view.double().cumsum(1).float())
        assert len(toy.plans) == number


def test_a_change_of_settings_is_seen_at_once(toy, monkeypatch):
    for _ in range(2):
        torch.ones(1, 2).cumsum(1)
    assert not toy.launches
    monkeypatch.setattr(settings, "force", True)
    torch.ones(1, 2).cumsum(1)
    assert toy.launches


def test_threads_call_at_many_sizes_while_another_toggles(toy, race):
    def call():
        for n in range(1, 200):
            out = torch.empty(0)
            assert torch.cumsum(torch.ones(2, n), 1, out=out)[1, -1] == n

    race(call, native_core.disabled)
    assert replays()


def test_a_cpu_build_skips_an_op_that_it_only_has_as_a_composite(registry, monkeypatch):
    registry.backends["toy"] = SimpleNamespace(name="toy", platform="none")
    ops = [toy_ops.op("rms_norm"), toy_ops.op("neg")]  # which stands for `_fused_rms_norm` there
    monkeypatch.setattr(table, "torch_platform", lambda: "cpu")
    table.register(ops)
    assert [target.op for target in registry.routes] == ["neg"]
    monkeypatch.setattr(table, "torch_platform", lambda: "cuda")
    with pytest.raises(ValueError, match="gets its gradient"):
        table.register(ops)
