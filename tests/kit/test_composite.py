"""`Op.composite`: an op that is made of other ops, and has no kernel of its own."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import toy_ops
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import native_core
from native_core.gate import link
from native_core.kit import table
from native_core.kit.common import aten_calls, plans_of
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import in_both, in_gate, in_python
from native_core.plugin import Workload, register_planned_override, settings
from native_core.tools import doctor

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")

aten = torch.ops.aten
X = torch.randn(3, 9, generator=torch.Generator().manual_seed(0))
Q = torch.tensor(0.3)
MODES = [nullcontext, torch.no_grad, torch.inference_mode]
DERIVATIVE = "it needs a derivative, which only the ops that it is made of have"


def quantile(x=X, q=Q, **options):
    return torch.quantile(x, q, 1, **options)


@pytest.fixture(autouse=True)
def slots_are_free(free_slots):
    """Before the conformance suite's own fixtures."""


@pytest.fixture
def install(simulate):
    """Registers the ops when called, and gives the kernels that they launch."""
    launched = []

    def execute(spec, arguments):
        launched.append(spec.name)
        return getattr(toy_ops, spec.name)(*arguments)

    return lambda *others: simulate([*toy_ops.COMPOSITES, *others], execute) and launched


@pytest.fixture
def launched(install):
    return install()


@pytest.fixture(params=["gate", "python"])
def compare(request, install, monkeypatch):
    """Asserts that `call` shows what it shows in stock torch, and gives the kernels that it ran."""
    if request.param == "python":
        monkeypatch.setattr(link, "library", lambda: "it is not built yet")

    def compare(call):
        expected, launched = outcome(call), install(toy_ops.op("negative", composite=True))
        for _ in range(2):
            # Recordings that the gate could misapply, and plans that Python could.
            for mode in MODES:
                with mode():
                    quantile(), quantile(q=0.3), quantile(out=torch.empty(3)), X.negative()
            assert len(launched) >= 12
            launched.clear()
            assert outcome(call) == expected
        return launched

    return compare


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # of modules, as they are first used
        warnings.simplefilter("ignore", FutureWarning)
        try:
            result = call()
        except (RuntimeError, IndexError) as error:
            result = type(error), str(error)
    return repr(result), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("op", [torch.quantile, torch.nanquantile])
@pytest.mark.parametrize("q", [0.3, Q], ids=["scalar", "tensor"])
def test_plain_calls_are_ours(install, mode, op, q):
    expected = op(X, q, 1)
    install()
    with mode():
        x = X.clone().requires_grad_(mode is torch.no_grad)
        for call in partial(op, x, q, 1), lambda: op(x, q, 1, out=torch.empty(0)):
            result = in_both(call)
            torch.testing.assert_close(result, expected)
            assert not result.requires_grad
            assert result.is_inference() == (mode is torch.inference_mode)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: quantile(X[:1, :3]), "too small to gain"),
        (lambda: quantile(interpolation="lower"), "not a linear quantile of each row"),
        (lambda: quantile(X.clone().requires_grad_()), DERIVATIVE),
    ],
)
def test_the_gate_repeats_declines(launched, registry, call, reason):
    for _ in range(3):
        call()
    assert native_core.stats()["declined"] == {"quantile": {reason: 3}}
    assert registry.ledger.declined["quantile"].by_gate() == 2
    assert [record.reason for record in native_core.explain(call)] == [reason]
    in_gate(quantile)


def backward(index):
    inputs = [X.clone(), Q.clone()]
    inputs[index].requires_grad_()
    result = quantile(*inputs)
    return result, torch.autograd.grad(result.sum(), inputs[index])


def forward(index, mode=nullcontext):
    inputs = [X, Q]
    with forward_ad.dual_level(), mode():
        inputs[index] = forward_ad.make_dual(inputs[index], torch.ones_like(inputs[index]))
        return tuple(forward_ad.unpack_dual(quantile(*inputs)))


def watched(mode):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with mode(), Watch():
        return quantile(), seen


def faked():
    with FakeTensorMode() as mode:
        return quantile(mode.from_tensor(X), 0.3)


def under(mode, call):
    with mode():
        return call()


LEFT_ALONE = {
    "a bad q": lambda: quantile(q=1.5),
    "a bad dim": lambda: torch.quantile(X, 0.3, 2),
    "a resized out": lambda: quantile(out=torch.empty(5)),
    "backward in x": partial(backward, 0),
    "backward in q": partial(backward, 1),
    "an out that requires grad": lambda: quantile(out=torch.empty(3, requires_grad=True)),
    "forward in x": partial(forward, 0),
    "forward in q": partial(forward, 1),
    "forward under no_grad": partial(forward, 0, torch.no_grad),
    "grad": lambda: func.grad(lambda x: quantile(x).sum())(X),
    "grad of another tensor": lambda: func.grad(lambda y: (y * quantile()).sum())(Q),
    "jvp": lambda: func.jvp(quantile, (X,), (X,)),
    "vmap of grad": lambda: func.vmap(func.grad(lambda x: quantile(x).sum()))(X[None]),
    "a mode": partial(watched, nullcontext),
    "a mode in inference mode": partial(watched, torch.inference_mode),
    "a subclass": lambda: quantile(TwoTensor(X, X + 1)),
    "a fake tensor": faked,
    "a fake tensor in inference mode": partial(under, torch.inference_mode, faked),
    "another device": lambda: quantile(X.to("meta"), 0.3),
    "a negated view": lambda: quantile(X._neg_view()),
    "a negated out": lambda: quantile(out=torch.empty(3)._neg_view()),
    "autocast": lambda: under(partial(torch.autocast, "cpu"), lambda: quantile(out=torch.empty(3))),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_the_composite_keeps(compare, name):
    assert not compare(LEFT_ALONE[name])


@pytest.mark.skipif(not hasattr(X, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("compare", ["gate"], indirect=True)
def test_the_composite_keeps_named_tensors(compare):
    assert not compare(partial(quantile, X.refine_names("rows", "columns")))


# Each of these deals with the op as a whole, and then makes plain calls of it.
PASSED_ON = {
    "vmap": lambda: func.vmap(quantile)(torch.stack([X, -X])),
    "functionalize": lambda: func.functionalize(quantile)(X),
    "autocast": lambda: under(partial(torch.autocast, "cpu"), lambda: quantile(X.bfloat16())),
    "a negated view": lambda: under(torch.inference_mode, lambda: quantile(X._neg_view())),
}
if trace := getattr(torch.jit, "trace", None):
    PASSED_ON["jit.trace"] = lambda: trace(lambda x: quantile(x, 0.3), X, check_trace=False).code


@pytest.mark.parametrize("name", PASSED_ON)
def test_calls_that_torch_passes_on(compare, name):
    assert compare(PASSED_ON[name])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [3, 0])
def test_the_version_of_out(compare, mode, size):
    def version():
        out = torch.empty(size, requires_grad=mode is torch.no_grad)
        under(mode, partial(quantile, out=out))
        return out, out._version

    assert compare(version)


def test_an_inference_tensor_as_out(compare):
    compare(lambda: quantile(out=under(torch.inference_mode, partial(torch.empty, 3))))


class Model(torch.nn.Module):
    def forward(self, x, q):
        if torch.__version__ < "2.16":  # which cannot trace a quantile on the CPU
            return x.negative()
        return x.negative(), quantile(x, q), torch.nanquantile(x, 0.3, 1)


def exported(table):
    program = torch.export.export(Model(), (X, Q))
    return (program.run_decompositions(table()) if table else program).graph_module.code


def compiled():
    from torch._dynamo.testing import AotEagerAndRecordGraphs

    torch.compiler.reset()
    backend = AotEagerAndRecordGraphs()
    results = torch.compile(Model(), backend=backend, fullgraph=True)(X, Q)
    return results, [module.code for module in backend.graphs + backend.fw_graphs]


def traced(**options):
    return make_fx(Model(), **options)(X, Q).code


GRAPHS = {
    "export": partial(exported, None),
    "export, decomposed": partial(exported, torch.export.default_decompositions),
    "export, with our table": partial(exported, native_core.native_decomp_table),
    "compile": compiled,
    "pre_dispatch, real": partial(traced, pre_dispatch=True),
    "pre_dispatch": partial(traced, tracing_mode="fake", pre_dispatch=True),
    **{mode: partial(traced, tracing_mode=mode) for mode in ("real", "fake", "symbolic")},
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_are_stocks(compare, name, mode):
    graph = partial(under, mode, GRAPHS[name])
    assert "aten.neg" in str(graph())
    assert not compare(graph)


def test_switches(launched):
    in_gate(quantile)
    launched.clear()
    for off in native_core.disabled, partial(native_core.operations_disabled, "quantile"):
        under(off, quantile)
    native_core.disable_dispatch_keys("CPU")
    quantile()
    assert not launched
    native_core.enable_dispatch_keys("CPU")
    in_gate(quantile)


def test_reports(launched):
    symbols = sorted(symbol for op in toy_ops.COMPOSITES for symbol in op.symbols)
    assert native_core.get_dsl_operations("toy") == symbols
    assert "    nanquantile, quantile (CPU): on, with toy" in doctor.examine()
    in_gate(quantile)
    assert native_core.stats()["accepted"] == {"quantile": {"rows": 2}}


def test_the_check_compares_with_atens_kernels(launched, monkeypatch):
    wrong = lambda x, **_: (x * 0, x.long() * 0)  # noqa: E731
    native_core.register_op_override("toy", "aten", "sort.stable", "CPU", lambda *_, **k: 1, wrong)
    monkeypatch.setattr(settings, "check", True)
    in_python(quantile)
    monkeypatch.setattr("toy_ops.row_quantiles", lambda x, out, *_: toy_ops.array(out, 3).fill(9))
    with pytest.raises(AssertionError, match="wrong result"):
        quantile()


def test_uninstall(install, registry):
    stock, launched = torch._C._dispatch_dump("aten::quantile"), install()
    registry.uninstall()
    quantile()
    assert not launched and torch._C._dispatch_dump("aten::quantile") == stock
    registry.refresh()
    in_gate(quantile)


@contextmanager
def stranger(key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("quantile", lambda *_: torch.tensor(7), key)
        yield


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU", "CompositeImplicitAutograd"])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_stranger_gets_the_calls(install, registry, key, comes_first):
    if not comes_first:
        install()
        in_gate(quantile)
    with stranger(key):
        if comes_first:
            install()
        assert quantile() == 7
        off = "    quantile.default (CPU): off, because another library overrides it"
        assert off in doctor.examine()
    registry.refresh()
    in_gate(quantile)
    assert quantile(X.clone().requires_grad_()).requires_grad


def test_only_the_table_can_ask_for_it(launched, simulate):
    with pytest.raises(ValueError, match="gets its gradient"):
        native_core.register_op_override("toy", "aten", "quantile", "CPU", print, print)
    with pytest.raises(ValueError, match="gets its gradient"):
        register_planned_override("toy", "aten", "quantile", "CPU", print, print)
    with pytest.raises(ValueError, match="gets its gradient"):
        simulate([toy_ops.op("square")], print)


def test_an_op_that_has_gained_a_kernel_is_overridden_there(install):
    install(toy_ops.op("neg", composite=True))
    in_both(X.neg)


def test_a_cpu_build_is_left_alone(launched, registry, monkeypatch):
    monkeypatch.setattr(table, "torch_platform", lambda: "cpu")
    table.register(toy_ops.COMPOSITES)
    assert {target.key for target in registry.routes} == {"CPU"}


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("op", [torch.quantile, torch.Tensor.quantile, aten.quantile.scalar])
def test_planning_sees_the_op_whole(launched, device, op):
    x, call = X.to(device), lambda x: op(x, 0.3, 1)
    assert [found.op for found in aten_calls(call, x)] == [aten.quantile.scalar]
    assert [plan.kernel for plan in plans_of(call, x, "toy", None)] == ["rows"]
    assert not plans_of(call, x.clone().requires_grad_(), "toy", None)


@pytest.mark.usefixtures("launched")
class TestConformance(Conformance):
    ops, device = toy_ops.COMPOSITES, "cpu"
    samples = (
        Workload("scalar", (3, 9), "float32", "x.quantile(0.3, 1)"),
        Workload("tensor", (3, 9), "float32", "x.nanquantile(q, 1)", setup="q = like().sigmoid()"),
    )
    errors = (Workload("", (3, 9), "float32", "x.quantile(-1.0, 1)"),)
