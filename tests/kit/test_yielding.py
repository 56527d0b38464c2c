"""`Op.yields_to`: an op steps aside while another library overrides a related one."""

from functools import partial

import pytest
import torch
import toy_ops

import native_core
from native_core.commands.bench.baseline import bypassed
from native_core.kit.replaying import accepted, in_gate, replays

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")

OPS = [toy_ops.op("cumsum", yields_to=["mean.dim", "neg"]), toy_ops.op("neg")]
scan = partial(torch.cumsum, torch.ones(2, 4), 1)


@pytest.fixture
def launches(simulate):
    """Registers the ops when called, and gives the kernels that they launch."""
    launched = []

    def execute(spec, arguments):
        launched.append(spec.name)
        return getattr(toy_ops, spec.name)(*arguments)

    return lambda: simulate(OPS, execute) and launched


def assert_declined(launched, op):
    launched.clear()
    before = replays()
    for _ in range(3):
        assert scan().tolist() == [[1, 2, 3, 4]] * 2
    assert not launched and replays() == before
    assert native_core.stats()["declined"]["cumsum"] == {f"another library overrides {op}": 3}


@pytest.mark.parametrize("op", ["mean.dim", "neg"], ids=["not ours", "ours too"])
def test_one_that_comes_after_the_gate_has_an_answer(launches, op):
    launched = launches()
    in_gate(scan)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, print, "CPU")
        assert_declined(launched, op)
    in_gate(scan)


@pytest.mark.parametrize("op", ["mean.dim", "neg"])
def test_one_that_comes_first(launches, op):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, print, "CPU")
        assert_declined(launches(), op)
    in_gate(scan)


def test_a_bypass_is_not_another_library(launches):
    launches()
    with bypassed():
        scan()
    assert accepted() == 0
    with bypassed(sham=True):
        scan()
    assert accepted() == 1


def test_an_override_for_another_device_does_not_count(launches):
    launches()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mean.dim", print, "XLA")
        in_gate(scan)
