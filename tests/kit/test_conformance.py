"""The conformance suite passes on sound ops of every kind, and fails on faulty ones."""

import pytest
import torch
import toy_ops

from native_core.kit import conformance
from native_core.kit.conformance import Conformance
from native_core.plugin import Workload

NORM = (
    "g = like(*x.shape); n = x.shape[1:]; w, b = like(2, *n); "
    "_, m, r = aten.native_layer_norm(x, n, w, b, 1e-5)"
)


def sample(name, call, setup="", shape=(3, 8)):
    return Workload(name, shape, "float32", call, setup=setup)


@pytest.mark.usefixtures("toy")
class TestToys(Conformance):
    ops = [op for op in toy_ops.OPS if op.name != "neg_"]  # which is always declined
    device = "cpu"
    samples = (
        sample("two launches", "x.cumsum(1)"),
        sample("strided output", "x.neg()", "x = x.t()"),
        sample("list", "torch.cat([x, y, x])", "y = like(5)", shape=(7,)),
        sample("all", "aten.native_layer_norm_backward(g, x, n, m, r, w, b, [True] * 3)", NORM),
        sample(
            "absent",
            "aten.native_layer_norm_backward(g, x, n, m, r, None, b, [True, False, True])",
            NORM,
        ),
    )
    errors = (
        sample("", "x.cumsum(2)"),
        sample("", "x.cumsum(1, dtype=torch.float64)"),
        sample("", "x[:1].expand(3, -1).cumsum_(1)"),
        sample("", "torch.neg(x.view(-1)[:16].view(2, 8), out=x.view(-1)[4:20].view(2, 8))"),
        sample("", "torch.cat([x[0], x[1]], out=x.view(-1)[:16])"),
    )
    opinfo = ("neg",)


@pytest.fixture
def suite(toy, force):
    suite = Conformance()
    suite.ops, suite.device = toy.ops, "cpu"
    return suite


def test_a_pinned_size_is_found(suite, monkeypatch):
    plan = toy_ops.plan_cumsum
    monkeypatch.setattr(
        "toy_ops.plan_cumsum", lambda at, x, *a, **k: hash(x.shape[1]) and plan(at, x, *a, **k)
    )
    with pytest.raises(AssertionError, match="pins the size of dim 1"):
        suite.test_the_gate_follows_new_data_and_sizes(sample("", "x.cumsum(1)"))


def test_wrong_values_are_found(suite, monkeypatch):
    monkeypatch.setattr("toy_ops.scan", lambda *_: None)
    with pytest.raises(AssertionError, match="wrong result"):
        suite.test_results_are_atens(sample("", "x.cumsum(1)"), monkeypatch)


def test_a_fallback_is_found(suite, monkeypatch):
    with pytest.raises(AssertionError, match="not along the rows"):
        suite.test_results_are_atens(sample("", "x.cumsum(0)"), monkeypatch)


def test_a_wrong_layout_is_found(suite, monkeypatch):
    plan = toy_ops.plan_neg

    def contiguous(at, x):
        found = plan(at, x)
        return found._replace(outputs=[found.outputs[0]._replace(strides=None)])

    monkeypatch.setattr("toy_ops.plan_neg", contiguous)
    with pytest.raises(AssertionError):
        suite.test_results_are_atens(sample("", "x.neg()", "x = x.fill_(1).t()"), monkeypatch)
    assert torch.ones(3, 8).t().neg().is_contiguous()


@pytest.mark.parametrize("kind", conformance._OUTS)
def test_each_out_has_room_for_a_kernel_that_ignores_its_strides(kind):
    out = conformance._OUTS[kind](torch.ones(5, 7))
    assert out.untyped_storage().nbytes() >= (out.storage_offset() + out.numel()) * out.itemsize
