import types

import pytest
import torch

import native_core
from native_core.plugin import register_planned_override, settings

X = torch.tensor([3.0, float("nan"), 2.0])


@pytest.fixture(autouse=True)
def checking(registry, monkeypatch):
    monkeypatch.setattr(settings, "check", True)


def test_a_right_result_passes_and_a_wrong_one_raises(override):
    override("neg", impl=lambda x: x * -1 if len(x) == 3 else x)
    assert (-X)[0] == -3
    with pytest.raises(AssertionError, match=r"mydsl kernel kernel .* neg\(float32\[1\]\)"):
        torch.neg(X[:1])


def test_an_in_place_op_is_applied_once(override):
    calls = override("add_.Tensor")
    x = torch.ones(2)
    assert x.add_(x) is x and x.tolist() == [2, 2] and len(calls) == 1
    assert x.add_(1.5).tolist() == [3.5, 3.5]


def test_an_ops_own_check_sees_the_arguments_as_they_were(override):
    seen = []

    def run(plan, x, *, out):
        return out.copy_(x * -1)

    def check(result, reference, x, *, out):
        seen.extend([result.tolist(), x.tolist(), reference(x, out=out).tolist(), x.abs().tolist()])

    nested = override("abs")
    plan = types.SimpleNamespace(kernel="k")
    register_planned_override("m", "aten", "neg.out", "CPU", lambda *a, **k: plan, run, check=check)
    x = torch.tensor([1.0])
    torch.neg(x, out=x)
    assert seen == [[-1], [1], [-1], [1]] and x.tolist() == [-1]
    assert not nested and list(native_core.stats()["accepted"]) == ["neg.out"]
