"""The batch-invariant mode's switches, and what it does to routing. The ops lie at the CPU key."""

import warnings

import pytest
import torch
import toy_ops

import native_core
from native_core.kit.replaying import in_both
from native_core.plugin import Decline, NativeOpsWarning, settings
from native_core.runtime import compiling
from native_core.tools.report.collect import Report

SMALL = torch.ones(1, 2)


@pytest.fixture
def seen(simulate, monkeypatch):
    """The context of each plan and the compile policy of each launch. Only `cumsum` is covered."""
    log, plan = [], toy_ops.plan_cumsum

    def noting(at, *args, **kwargs):
        log.append(at)
        return plan(at, *args, **kwargs)

    def execute(spec, arguments):
        log.append(compiling.policy())
        return getattr(toy_ops, spec.name)(*arguments)

    monkeypatch.setattr(toy_ops, "plan_cumsum", noting)
    simulate([op._replace(invariant=op.name == "cumsum") for op in toy_ops.OPS], execute)
    return log


def kernels(call):
    return [record.kernel for record in native_core.explain(call)]


def test_blocks_nest_and_restore_the_switch(registry):
    assert not native_core.is_batch_invariant()
    with native_core.batch_invariant():
        with native_core.batch_invariant():
            native_core.set_batch_invariant(False)
            assert not native_core.is_batch_invariant()
        assert native_core.is_batch_invariant()
    assert not native_core.is_batch_invariant()
    native_core.set_batch_invariant()
    with native_core.batch_invariant():
        pass
    assert native_core.is_batch_invariant()


@pytest.mark.parametrize("value", ["0", "1"])
def test_the_variable(python, value):
    code = "import native_core; print(int(native_core.is_batch_invariant()))"
    assert python.code(code, NATIVE_OPS_BATCH_INVARIANT=value).stdout.strip() == value


def test_small_calls_run_on_our_kernels_only_while_it_is_on(seen):
    SMALL.cumsum(1), SMALL.cumsum(1)  # which the gate now declines by itself
    with native_core.batch_invariant():
        assert in_both(lambda: SMALL.cumsum(1)).tolist() == [[1, 2]]
        assert seen[0].invariant and seen[0].force
        assert kernels(lambda: SMALL.clone().cumsum_(1)) == [None]
    seen.clear()
    assert SMALL.cumsum(1).tolist() == [[1, 2]] and not seen


def test_no_plan_is_remembered_across_the_switch(seen):
    x = torch.ones(4, 4)
    kernels(lambda: x.cumsum(1))
    with native_core.batch_invariant():
        kernels(lambda: x.cumsum(1))
    assert [at.invariant for at in seen if not isinstance(at, str)] == [False, True]


def test_an_out_tensor_of_any_layout_is_taken(seen):
    with native_core.batch_invariant():
        out = torch.empty(1, 4)[:, ::2]
        assert in_both(lambda: torch.cumsum(SMALL, 1, out=out)).tolist() == [[1, 2]]


@pytest.mark.parametrize("asked, applied", [("background", "allow"), ("never", "never")])
def test_a_call_waits_for_its_kernel(seen, monkeypatch, asked, applied):
    monkeypatch.setattr(settings, "compile", asked)
    with native_core.batch_invariant():
        SMALL.cumsum(1)
        assert seen[-1] == applied and compiling.policy() == asked


def test_a_declined_call_warns_once_and_is_reported(seen, registry):
    report = Report(registry)
    with native_core.batch_invariant(), report.watching():
        with pytest.warns(NativeOpsWarning, match="not batch-invariant") as heard:
            assert SMALL.cumsum(0).tolist() == SMALL.cumsum(0).tolist() == [[1, 1]]
        torch.ones(3).neg()
    assert len(heard) == 1 and "cumsum" in str(heard[0].message)
    assert report.document()["not_invariant"] == 2 and report.calls.total() == 3


def test_invalid_and_trivial_calls_do_not_warn(seen, monkeypatch):
    from native_core.kit.plan import Trivial

    with native_core.batch_invariant(), warnings.catch_warnings(action="error"):
        with pytest.raises(IndexError):
            SMALL.cumsum(5)
        monkeypatch.setattr(toy_ops, "plan_cumsum", lambda *a, **k: Decline(Trivial("one each")))
        assert torch.cumsum(SMALL, 0, out=torch.empty(0)).tolist() == [[1, 1]]


def test_another_librarys_override_still_wins(seen):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl("cumsum", lambda x, dim, dtype=None: x + 6, "CPU")
        with native_core.batch_invariant():
            assert SMALL.cumsum(1).tolist() == [[7, 7]]
