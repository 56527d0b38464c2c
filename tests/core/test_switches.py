import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import native_core as pn
from native_core.plugin import NativeOpsWarning

X = torch.tensor([3.0, 1.0, 2.0])
CALLS = {
    "topk": lambda: X.topk(1),
    "topk.values": lambda: torch.topk(X, 1, out=(X.new_empty(0), torch.empty(0).long())),
    "neg": lambda: -X,
}
OWNERS = {"topk": "a", "topk.values": "a", "neg": "b"}


@pytest.fixture(autouse=True)
def overrides(override):
    for op, backend in OWNERS.items():
        override(op, backend)


def running():
    return {op for op, call in CALLS.items() if any(r.kernel for r in pn.explain(call))}


def test_a_backends_switch():
    pn.a.disable()
    assert not pn.a.enabled and pn.a.available and running() == {"neg"}
    assert pn.explain(CALLS["topk"])[0].reason == "a is disabled"
    pn.a.enabled = True
    assert running() == set(CALLS)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("topk", {"neg"}),
        ("aten::topk", {"neg"}),
        ("topk.values", {"topk", "neg"}),
        ("topk.default", {"topk.values", "neg"}),
    ],
)
def test_an_ops_name_covers_its_overloads(name, left):
    with pn.operations_disabled(name):
        assert running() == left
    assert running() == set(CALLS)


def test_the_later_of_an_op_and_its_overload_decides():
    pn.disable_operations("topk")
    pn.enable_operations("topk.values")
    assert running() == {"topk.values", "neg"}
    pn.disable_operations("topk.values")
    pn.enable_operations("topk")
    assert running() == set(CALLS)


def test_filters_compose_and_take_a_string_or_a_list():
    pn.deregister_op_overrides(disable_dsl_names="a", disable_op_symbols=["topk", "neg"])
    pn.disable_dispatch_keys("CPU")
    pn.reenable_op_overrides(enable_dsl_names=["a"], enable_op_symbols="neg")
    assert running() == set()
    assert pn.explain(CALLS["neg"])[0].reason == "the CPU dispatch key is disabled"
    pn.enable_dispatch_keys("CPU")
    assert running() == {"neg"}
    with pytest.raises(TypeError, match="op names as strings"):
        pn.disable_operations(torch.topk)


def test_a_filter_applies_to_later_registrations(override):
    with pytest.warns(NativeOpsWarning, match="'late' matches no backend"):
        pn.deregister_op_overrides(disable_dsl_names="late")
    calls = override("abs", "late")
    X.abs()
    pn.late.enable()
    X.abs()
    assert len(calls) == 1


def test_blocks_nest_and_restore_the_earlier_state():
    with pytest.raises(ZeroDivisionError), pn.a.disabled():
        with pn.a.disabled():
            pn.a.enable()
            assert "topk" in running()
        assert not pn.a.enabled
        raise ZeroDivisionError
    assert pn.a.enabled
    pn.a.disable()
    with pn.disabled():
        assert running() == set()
    assert running() == {"neg"}


SWITCHES = [("a", "dsl_names"), ("b", "dsl_names"), ("topk", "op_symbols"), ("neg", "op_symbols")]


@given(st.lists(st.tuples(st.sampled_from(["on", "off", "with", "exit"]), st.integers(0, 3))))
def test_any_sequence_agrees_with_saving_and_restoring_flags(steps):
    on = dict.fromkeys("a b topk neg".split(), True)
    pn.reenable_op_overrides(enable_dsl_names=["a", "b"], enable_op_symbols=["topk", "neg"])
    blocks = []
    with contextlib.ExitStack() as everything:
        for action, index in steps:
            name, kind = SWITCHES[index]
            if action == "with":
                is_op = kind == "op_symbols"
                block = everything.enter_context(contextlib.ExitStack())
                block.callback(on.__setitem__, name, on[name])
                block.enter_context(
                    pn.operations_disabled(name) if is_op else getattr(pn, name).disabled()
                )
                blocks.append(block)
                on[name] = False
            elif action == "on":
                pn.reenable_op_overrides(**{f"enable_{kind}": name})
                on[name] = True
            elif action == "off":
                pn.deregister_op_overrides(**{f"disable_{kind}": name})
                on[name] = False
            elif blocks:
                blocks.pop().close()
            assert running() == {op for op in CALLS if on[OWNERS[op]] and on[op.split(".")[0]]}


def test_blocks_of_two_threads_may_end_out_of_order():
    theirs = pn.a.disabled()
    with ThreadPoolExecutor(1) as other:
        with pn.a.disabled():
            assert other.submit(running).result() == {"neg"}
            other.submit(theirs.__enter__).result()
        assert running() == {"neg"}
        other.submit(theirs.__exit__, None, None, None).result()
    assert running() == set(CALLS)


def test_calls_stay_right_while_other_threads_toggle():
    done = threading.Event()

    def toggle():
        while not done.is_set():
            with pn.a.disabled(), pn.operations_disabled("topk"):
                X.topk(1)

    def call():
        return all(X.topk(2).indices.tolist() == [0, 2] for _ in range(200))

    with ThreadPoolExecutor(10) as pool:
        togglers = [pool.submit(toggle) for _ in range(2)]
        try:
            assert all(future.result() for future in [pool.submit(call) for _ in range(8)])
        finally:
            done.set()
        for toggler in togglers:
            toggler.result()
    assert running() == set(CALLS)


def test_listings():
    assert pn.all_dsls == ["a", "b", "cutedsl", "flydsl"]
    assert pn.available_dsls == ["a", "b"]
    assert pn.get_dsl_operations("a") == ["topk", "topk.values"]
    with pytest.warns(NativeOpsWarning, match="'unknown' matches no backend"):
        assert pn.get_dsl_operations("unknown") == []
    assert not hasattr(pn, "unknown")


def test_public_names():
    assert all(hasattr(pn, name) for name in pn.__all__)
    assert set(pn.__all__) == set(
        """BackendControl CallRecord activate all_dsls available_dsls cutedsl flydsl disabled
        deregister_op_overrides reenable_op_overrides register_op_override set_dsl_order
        disable_dispatch_keys enable_dispatch_keys disable_operations enable_operations
        operations_disabled get_dsl_operations native_decomp_table explain stats
        batch_invariant is_batch_invariant set_batch_invariant""".split()
    )
