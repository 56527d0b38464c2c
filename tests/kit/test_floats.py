"""One recording serves every value of a `float` or a `Scalar`, and passes it on unchanged."""

import math
import struct
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from native_core.kit.plan import Allocate, Launch, Plan
from native_core.kit.replaying import replays
from native_core.kit.table import Op
from native_core.observe import explain
from native_core.routing.startup import active_registry
from native_core.runtime import planner

X = torch.empty(512, 4096)
ODD_FLOATS = [0.0, -0.0, math.nan, math.inf, -math.inf, 5e-324, 1.0, -1e308]


def exactly(number):
    return struct.pack("d", number) if isinstance(number, float) else number


@pytest.fixture
def launch_with(simulate, monkeypatch):
    """`launch_with(f)(a)` passes a Scalar to a plan that launches with `f(a)`, and gives that."""
    launched = []

    def of(function):
        def plan(at, x, number):
            return Plan("k", [Allocate(x.shape, x.dtype)], [Launch((), [function(number)])])

        monkeypatch.setitem(sys.modules, "scalar_plan", SimpleNamespace(plan=plan))
        op = Op("clamp_min", {"toy": "scalar_plan:plan"})
        simulate([op], lambda spec, arguments: launched.extend(arguments))
        return lambda number: (X[0].clamp_min(number), launched.pop())[1]

    return of


def test_every_float_arrives_with_its_own_bits(launch_with):
    call = launch_with(lambda number: number)
    for number in ODD_FLOATS:
        assert exactly(call(number)) == exactly(number)
    assert replays() == len(ODD_FLOATS) - 1


def test_an_int_a_float_and_a_bool_are_told_apart(launch_with):
    call = launch_with(lambda n: 100 * isinstance(n, bool) + 10 * isinstance(n, int) + n)
    numbers = [1, 1.0, True, 0, 0.0, False, 2, 2.0, True]
    expected = [11, 1.0, 111, 10, 0.0, 110, 12, 2.0, 111]
    assert [exactly(call(number)) for number in numbers] == list(map(exactly, expected))
    assert replays() == len(numbers) - 4  # an int, a float, and each bool


@pytest.mark.parametrize(
    "function",
    [
        lambda n: math.copysign(1, n),
        lambda n: int(math.isnan(n)),
        lambda n: (n == 0) + 2 * (n != n) + 4 * (0 <= n <= 1) + 8 * (not n < 1) + 16 * bool(n),
    ],
    ids=["a pinned sign", "a pinned NaN", "guards"],
)
def test_a_plan_that_looks_at_a_float_gets_pythons_answer(launch_with, function):
    call = launch_with(function)
    for number in ODD_FLOATS * 2:
        assert exactly(call(number)) == exactly(function(number)), number
    assert replays() >= len(ODD_FLOATS)


@pytest.fixture
def installed_plans(simulate, force):
    """The installed ops at the CPU key, planned for an H100. Gives the floats of their launches."""
    device = pytest.importorskip("native_cutedsl.device").H100
    tables = (f"native_ops_{family}.ops" for family in ("norm", "sort", "reductions"))
    names = "norm", "quantile", "var", "std", "var_mean"
    ops = [op for t in tables for op in pytest.importorskip(t).OPS if op.name.endswith(names)]
    # The RMS norm has no kernel at the CPU key, so there it is a composite.
    ops = [op._replace(composite=op.composite or "rms" in op.name) for op in ops]
    floats = []

    def execute(spec, arguments):
        floats.extend(argument for argument in arguments if isinstance(argument, float))

    simulate(ops, execute, "cutedsl", device)
    return floats


CALLS = {
    "layer_norm": lambda eps: torch.layer_norm(X, [4096], eps=eps),
    "rms_norm": lambda eps: torch.ops.aten._fused_rms_norm(X, [4096], None, eps),
    "group_norm": lambda eps: torch.group_norm(X.view(8, 64, 4096), 32, eps=eps),
    "quantile": lambda q: X.quantile(q, 1),
    "nanquantile": lambda q: X.nanquantile(q, 1, interpolation="nearest"),
    "var": lambda correction: X.var(1, correction=correction),
    "std": lambda correction: X.std(0, correction=correction),
    "var_mean": lambda correction: torch.var_mean(X, 1, correction=correction),
    "vector_norm": lambda order: torch.linalg.vector_norm(X, order, 1),
}


@pytest.mark.parametrize("name", list(CALLS))
def test_the_installed_plans_need_one_recording(free_slots, installed_plans, name):
    for step in range(1, 21):
        installed_plans.clear()
        CALLS[name](step / 32)
        assert step / 32 in installed_plans
    assert replays() == 19


def test_a_value_that_a_plan_refuses_still_gets_atens_answer(free_slots, installed_plans):
    for _ in range(2):
        X.quantile(0.5, 1), X.var(1, correction=0.5)
        for q in 1.5, math.nan:
            with pytest.raises(RuntimeError, match="range"):
                X.quantile(q, 1)
        with pytest.warns(UserWarning, match="degrees of freedom"):
            X.var(1, correction=4096.0)
    assert replays() == 2


def test_python_alone_remembers_a_bounded_number_of_plans(free_slots, installed_plans, monkeypatch):
    monkeypatch.setattr(planner, "_REMEMBERED_PLANS", 8)
    for step in range(1, 41):
        assert explain(partial(CALLS["layer_norm"], step / 64))[0].kernel
    routes = {target.op: route for target, route in active_registry().routes.items()}
    assert 0 < len(routes["native_layer_norm"].overrides[0].planner()._remembered) <= 8
