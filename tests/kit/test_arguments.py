"""Sizes that come from an argument, lists of optional tensors, and torch's deterministic mode."""

import ctypes
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import toy_ops
from toy_ops import Toy, array

import native_core
from native_core.kit.plan import Allocate, Decline, Launch, Output, Plan
from native_core.kit.replaying import in_both, in_gate, in_python, replays

upsample = torch.ops.aten.upsample_nearest1d


def is_typed(symbol):
    return "native-ops gate, typed" in torch._C._dispatch_dump(f"aten::{symbol}")


@pytest.fixture
def offer(simulate, monkeypatch):
    def offer(name, plan, kernel, *overloads, **options):
        monkeypatch.setattr(toy_ops, f"plan_{name.strip('_')}", plan, raising=False)
        simulate([toy_ops.op(name, *overloads, **options)], lambda spec, values: kernel(*values))

    return offer


@pytest.fixture
def resizing(offer):
    def plan(at, x, size, scale):
        launch = Launch(Toy("repeat"), [x, Output(0), x.shape[2], size[0]])
        return Plan("nearest", [Allocate((1, 1, *size), x.dtype)], [launch])

    def repeat(x, out, n, size):
        array(out, size)[:] = array(x, n)[[i * n // size for i in range(size)]]

    offer("upsample_nearest1d", plan, repeat, ("default", "out"), copies_from=64)
    return torch.arange(2.0).view(1, 1, 2)


def test_one_recording_serves_every_output_size(resizing):
    for size in range(2, 42, 2):
        assert upsample(resizing, [size]).tolist() == [[[0] * (size // 2) + [1] * (size // 2)]]
    assert replays() == 19 and is_typed("upsample_nearest1d")


def test_a_negative_size_gets_atens_error(resizing):
    in_gate(partial(upsample, resizing, [4]))
    with pytest.raises(RuntimeError, match="sizes should be greater than 0"):
        upsample(resizing, [-4])


def test_a_large_result_of_a_small_input_is_worth_a_copy(resizing):
    for size, kernel in (62, None), (64, "nearest"):
        out = torch.empty(1, 1, size, 2)[..., 0]
        (record,) = native_core.explain(upsample.out, resizing, [size], out=out)
        assert record.kernel == kernel and out.sum() == size // 2


def test_a_list_of_optional_tensors(offer):
    def plan(at, x, indices):
        if len(indices) != 2 or indices[0] is not None:
            return Decline("not columns")
        columns = indices[1]
        launch = Launch(Toy("take"), [x, columns, Output(0), *x.shape, columns.numel])
        return Plan("columns", [Allocate((x.shape[0], columns.numel), x.dtype)], [launch])

    def take(x, columns, out, rows, n, count):
        chosen = array(columns, count, kind=ctypes.c_int64)
        array(out, rows, count)[:] = array(x, rows, n)[:, chosen]

    x = torch.rand(9, 9)
    offer("index", plan, take, ["Tensor"])
    for count in range(1, 6):
        i = torch.randperm(9)[:count]
        assert x[:, i].equal(x.index_select(1, i)) and x[i].equal(x.index_select(0, i))
        assert x[i, i].equal(x.diagonal().index_select(0, i))
    assert replays() == 4 and is_typed("index.Tensor")
    assert native_core.stats()["declined"] == {"index.Tensor": {"not columns": 10}}


def test_an_op_on_a_list_that_returns_nothing(offer):
    def plan(at, tensors):
        return Plan("each", [], [Launch(Toy("scale"), [x, x, x.numel, -1.0]) for x in tensors])

    def negated():
        torch._foreach_neg_(tensors := [torch.ones(2), torch.ones(3)])
        return tensors

    offer("_foreach_neg_", plan, toy_ops.scale)
    assert [x.sum() for x in in_both(negated)] == [-2, -3] and is_typed("_foreach_neg_")


@contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("warn_only", [False, True])
def test_no_answer_outlives_a_change_of_deterministic_mode(offer, warn_only):
    def plan(at, x):
        return toy_ops.plan_negative(at, x) if at.deterministic else Decline("aten is quicker")

    offer("neg", plan, toy_ops.clear_and_negate)
    x = torch.ones(2, 2)
    for _ in range(2):
        x.neg(), x.neg()
        with deterministic(warn_only=warn_only):
            assert in_gate(x.neg).sum() == -4
    assert native_core.stats()["declined"] == {"neg": {"aten is quicker": 4}}
    assert native_core.explain(x.neg)[0].kernel is None
    with deterministic(warn_only=warn_only):
        assert in_python(x.neg).sum() == -4
