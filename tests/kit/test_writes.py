"""`Op.writes`: an op that updates an argument, though its schema does not say so."""

from types import SimpleNamespace

import pytest
import torch
import toy_ops
from toy_ops import Toy, array

import native_core
from native_core.kit.plan import Allocate, Launch, Output, Plan
from native_core.kit.replaying import in_gate, in_python
from native_core.plugin import NativeOpsWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*the launch failed")
both = pytest.mark.parametrize("earlier", [0, 2], ids=["in Python", "in the gate"])

X = torch.arange(12.0).view(4, 3)
ONCE = (0.5 * X.mean(0)).tolist()


@pytest.fixture
def norm(simulate, monkeypatch):
    """A batch norm that only keeps its running mean, in the launch that `order` calls "update"."""
    norm = SimpleNamespace(order=["copy", "update"], failing=set(), writes=["running_mean"])

    def plan(at, x, weight, bias, mean, variance, training, momentum, eps):
        arguments = {"copy": [x, Output(0), x.numel], "update": [x, mean, *x.shape, momentum]}
        launches = [Launch(Toy(name), arguments[name]) for name in norm.order[: 1 + training]]
        outputs = [Allocate(shape, x.dtype) for shape in (x.shape, x.shape[1:], x.shape[1:])]
        return Plan("rows", outputs, launches, read_only=not training)

    def update(x, mean, rows, n, momentum):
        array(mean, n)[:] += momentum * (array(x, rows, n).mean(0) - array(mean, n))

    def execute(spec, arguments):
        if spec.name in norm.failing:
            return True
        update(*arguments) if spec.name == "update" else toy_ops.scale(*arguments, 1)

    monkeypatch.setattr(toy_ops, "plan_native_batch_norm", plan, raising=False)
    simulate([toy_ops.op("native_batch_norm", writes=norm.writes)], execute)
    return norm


def step(mean, training=True):
    torch.native_batch_norm(X, None, None, mean, torch.ones(3), training, 0.5, 1e-5)
    return mean


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_a_copy_on_write_sibling_is_left_alone(norm, run):
    sibling = torch.zeros(3)
    assert run(lambda: step(sibling._lazy_clone())).tolist() == ONCE
    assert not sibling.any()


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_a_call_that_only_reads_it_leaves_it_shared(norm, run):
    sibling = torch.zeros(3)
    assert torch._C._is_cow_tensor(run(lambda: step(sibling._lazy_clone(), training=False)))


@both
@pytest.mark.parametrize("failing", ["copy", "update"])
def test_after_a_failed_launch_aten_makes_the_one_update(norm, earlier, failing):
    for _ in range(earlier):
        step(torch.zeros(3))
    norm.failing.add(failing)
    assert step(torch.zeros(3)).tolist() == ONCE


@both
def test_a_failure_after_the_update_raises_and_does_not_repeat_it(norm, earlier):
    norm.order.reverse()
    for _ in range(earlier):
        step(torch.zeros(3))
    norm.failing.add("copy")
    with pytest.raises(RuntimeError, match="had overwritten the input"):
        step(mean := torch.zeros(3))
    assert mean.tolist() == ONCE


@both
@pytest.mark.parametrize("failing", ["summarise", "combine", "write"])
def test_whichever_launch_of_our_batch_norm_fails_aten_takes_over(
    simulate, force, earlier, failing
):
    ops, device = map(pytest.importorskip, ["native_ops_norm.ops", "native_cutedsl.device"])
    mean, broken, updating = torch.zeros(3), [], set()

    def execute(spec, arguments):
        stage = getattr(spec, "stage", "combine")
        updating.update([stage] * (mean.data_ptr() in arguments))
        return stage in broken

    table = [op for op in ops.OPS if op.name == "native_batch_norm"]
    simulate(table, execute, "cutedsl", device.H100)
    for _ in range(earlier):
        step(mean)
    broken.append(failing)
    assert step(mean).tolist() == ONCE
    assert updating == ({"write"} if earlier or failing == "write" else set())


def test_one_that_overlaps_an_input_is_left_to_aten(norm):
    in_gate(lambda: step(torch.zeros(3)))
    x = X.clone()
    torch.native_batch_norm(x, None, None, x[0], torch.ones(3), True, 0.5, 1e-5)
    (reason,) = native_core.stats()["declined"]["native_batch_norm"]
    assert "shares storage" in reason


def test_an_exported_program_does_not_hide_the_write(norm):
    op = torch.ops.aten.native_batch_norm.default
    decompose = native_core.native_decomp_table(overrides_only=True)[op]
    with torch.profiler.profile() as profile:
        decompose(X, None, None, torch.zeros(3), torch.ones(3), True, 0.5, 1e-5)
    assert not [event for event in profile.events() if event.name.startswith("_native_ops::")]


def test_a_misspelt_name_warns_and_falls_back(norm):
    norm.writes[:] = ["runing_mean"]
    with pytest.warns(NativeOpsWarning, match="cannot write `runing_mean`"):
        assert step(torch.zeros(3)).tolist() == ONCE
