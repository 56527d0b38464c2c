import operator
import threading
import types
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import native_core
from native_core import explain, register_op_override
from native_core.plugin import (
    Backend,
    Decline,
    KernelUnavailable,
    NativeOpsWarning,
    Obstacle,
    record_compile,
    register_planned_override,
    warn_if_no_backend,
)
from native_core.routing.ledger import Tally

pytestmark = [pytest.mark.usefixtures("registry"), pytest.mark.filterwarnings("error::UserWarning")]

X = torch.tensor([[3.0, 1.0, 2.0], [0.0, 5.0, 4.0]])
TOP = torch.tensor([[3.0], [5.0]])
PLAN = types.SimpleNamespace(kernel="planned")


def planned(plan=lambda *a, **k: PLAN, run=lambda plan, x: x * 0, backend="mydsl"):
    register_planned_override(backend, "aten", "neg", "CPU", plan, run)


def backend_of(fn, *args):
    return explain(fn, *args)[-1].backend


def warns_once(match, fn):
    with pytest.warns(NativeOpsWarning, match=match) as caught:
        results = [fn() for _ in range(3)]
    assert len(caught) == 1
    return results[-1]


def test_a_match_runs_impl_and_anything_else_the_previous_kernel(override):
    override("neg", cond=lambda x: x.dim() == 2, impl=lambda x: torch.full_like(x, 42))
    assert (-X).unique().tolist() == [42]
    assert (-X[0]).tolist() == [-3, -1, -2]


def test_explain_has_one_record_per_call(override):
    override(cond=lambda x, k: k == 1)
    accepted, declined = explain(lambda x, fn: (fn(x, 1), fn(x, 2)), X, fn=torch.topk)
    assert accepted == native_core.CallRecord("topk", "mydsl", "kernel", None, "float32[2, 3], 1")
    assert (declined.backend, declined.kernel) == (None, None)
    assert declined.reason == "its condition is false"


def test_explain_nests_and_leaves_out_other_threads(override, registry):
    override()

    def work():
        other = threading.Thread(target=X.topk, args=(3,))
        other.start()
        other.join()
        assert len(explain(X.topk, 1)) == 1
        X.topk(2)

    assert [record.arguments[-1] for record in explain(work)] == ["1", "2"]
    with pytest.raises(ZeroDivisionError):
        explain(lambda: 1 / 0)
    assert not registry.ledger.listeners


def test_the_first_match_wins_in_the_chosen_order(override):
    override(backend="picky", cond=lambda x, k: k == 2)
    override(backend="second")
    override(backend="third")
    assert [backend_of(X.topk, k) for k in (1, 2)] == ["second", "picky"]
    native_core.set_dsl_order("third")
    assert [backend_of(X.topk, k) for k in (1, 2)] == ["third", "third"]
    with native_core.third.disabled():
        assert backend_of(X.topk, 2) == "picky"
    native_core.set_dsl_order()
    assert backend_of(X.topk, 1) == "second"


@pytest.mark.parametrize(
    ("lib", "op", "key"),
    [
        ("aten", "no_such_op", "CPU"),
        ("aten", "add.no_such_overload", "CPU"),
        ("aten", "add.int", "CPU"),
        ("aten", "add", "CPU"),
        ("aten", "not a name", "CPU"),
        ("", "", "CPU"),
        ("no_such_library", "topk", "CPU"),
        ("aten", "topk", "Meta"),
        ("aten", "topk", "CompositeImplicitAutograd"),
        ("aten", "topk", "CompositeExplicitAutograd"),
        ("aten", "topk", "CompositeExplicitAutogradNonFunctional"),
        ("aten", "topk", "GPU"),
        ("aten", "topk", ""),
        ("aten", "square", "CPU"),
    ],
)
def test_bad_registrations_raise_and_leave_nothing(registry, lib, op, key):
    with pytest.raises(ValueError):
        register_op_override("mydsl", lib, op, key, bool, bool)
    assert not registry.routes


def test_cond_must_be_callable():
    with pytest.raises(TypeError, match="cond must be callable"):
        register_op_override("mydsl", "aten", "topk", "CPU", None, bool)


def test_another_librarys_op_can_be_overridden(registry):
    with torch.library._scoped_library("native_ops_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        register_op_override(
            "mydsl", "native_ops_test", "twice", "CPU", lambda x: x.dim() == 2, lambda x: x + x
        )
        twice = torch.ops.native_ops_test.twice
        assert twice(X).equal(X * 2) and twice(X[0]).equal(X[0] * 2)
        records = explain(lambda: (twice(X), twice(X[0])))
        assert [(r.op, r.backend) for r in records] == [
            ("native_ops_test::twice", "mydsl"),
            ("native_ops_test::twice", None),
        ]
        assert native_core.get_dsl_operations("mydsl", "native_ops_test") == ["twice"]
        registry.uninstall()


DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.float, torch.cfloat]


@pytest.fixture
def arithmetic(override):
    for op in ("add.Tensor", "add_.Tensor", "mul.Tensor", "div.Tensor", "sub.Tensor"):
        override(op)
    for op in ("remainder.Tensor", "pow.Tensor_Tensor", "where.self", "copy_", "_to_copy"):
        override(op)


@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.sampled_from([(), (3,)]),
    number=st.sampled_from([True, 3, 300, 2**40, 1.5, 0.1, 1e5, 2j]),
    fn=st.sampled_from(
        [
            operator.add,
            operator.iadd,
            operator.mul,
            operator.truediv,
            operator.mod,
            lambda x, n: n - x,
            lambda x, n: n**x,
            lambda x, n: torch.add(n, x, alpha=2),
            lambda x, n: torch.where(x != 0, x, n),
            torch.ops.aten.add.Tensor,
        ]
    ),
)
def test_python_numbers_behave_as_in_aten(arithmetic, registry, dtype, shape, number, fn):
    def outcome():
        try:
            result = fn(torch.ones(shape, dtype=dtype), number)
        except RuntimeError as error:
            return str(error)
        return result.dtype, result.tolist()

    with native_core.disabled():
        registry.uninstall()
        expected = outcome()
    assert all(route.library for route in registry.routes.values())
    assert outcome() == expected


def test_adding_a_number_declines_and_keeps_its_gradient(override):
    calls = override("add.Tensor", cond=lambda a, b: b.dim() > 0)
    x = X.clone().requires_grad_()
    (x + 1.5).sum().backward()
    assert x.grad.equal(torch.ones(2, 3)) and not calls
    assert explain(lambda: x + 1.5)[0].reason == "a Python number stands for a tensor"


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.functionalize,
        lambda fn: lambda x: torch.func.jvp(fn, (x,), (x,))[0],
        lambda fn: make_fx(fn)(X),
    ],
)
def test_adding_a_number_works_under_transforms(override, transform):
    override("add.Tensor")
    result = transform(lambda x: x + 1.5)(X)
    assert result.tolist() == [[4.5, 2.5, 3.5], [1.5, 6.5, 5.5]]
    assert native_core.stats()["declined"]["add.Tensor"]["a Python number stands for a tensor"]


def test_invalid_arguments_get_atens_error(override):
    override(cond=lambda x, k: k <= x.shape[-1])
    with pytest.raises(RuntimeError, match="selected index k out of range"):
        X.topk(4)


def test_out_arguments_come_back_as_the_same_objects(override):
    calls = override("topk.values", cond=lambda x, k, **out: k == 1)
    for k in (1, 2):
        out = torch.empty(0), torch.empty(0, dtype=torch.int64)
        result = torch.topk(X, k, out=out)
        assert result[0] is out[0] and result[1] is out[1] and out[0].shape == (2, k)
    assert len(calls) == 1


def test_autograd_uses_atens_formula(override):
    calls = override()
    x = X.clone().requires_grad_()
    x.topk(1).values.sum().backward()
    assert calls and x.grad.tolist() == [[1, 0, 0], [0, 1, 0]]
    with torch.inference_mode():
        assert X.topk(1).values.equal(TOP) and len(calls) == 2


def test_torch_function_does_not_see_inside(override):
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    calls = override(cond=lambda x, k: x.dim() == 2)
    torch.topk(X.as_subclass(Spy), 1)
    with Mode():
        torch.ops.aten.topk.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), X, 1)
    assert seen == ["topk"] and len(calls) == 2


def test_lazy_negation_and_conjugation_never_reach_a_kernel(override):
    z = torch.tensor([[1 + 2j, 3 - 1j]])
    topk, clone, mm = override(), override("clone"), override("mm")
    assert z.conj().imag.topk(1).values.tolist() == [[1]]
    assert z.conj().imag.clone().tolist() == [[-2, 1]]
    assert torch.mm(z, z.mH).tolist() == [[15]]
    tensors = [a for args, _ in topk + clone + mm for a in args if isinstance(a, torch.Tensor)]
    assert topk and not any(t.is_neg() or t.is_conj() for t in tensors)


def test_sparse_tensors_do_not_arrive(override):
    calls = override("neg")
    assert (-X.to_sparse()).to_dense().equal(X * -1)
    assert all(args[0].layout == torch.strided for args, _ in calls)


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
def test_names_are_never_silently_dropped(override):
    calls = override("neg", impl=lambda x: torch.zeros(x.shape))
    with warnings.catch_warnings(action="ignore"):
        named = X.refine_names("a", "b")
    with pytest.raises(RuntimeError, match="[Nn]amed tensors"):
        torch.neg(named)
    assert not calls


def test_a_copy_on_write_input_stays_shared(override):
    override(cond=lambda x, k: False)
    lazy = X.clone()._lazy_clone()
    explain(lazy.topk, 1)
    assert torch._C._is_cow_tensor(lazy)


def test_an_impl_may_call_its_own_op(override):
    override("neg", impl=lambda x: -x * 2)
    assert (-X).equal(X * -2)


def test_the_initialiser_runs_once_before_the_first_match(override):
    started = []
    calls = override(
        cond=lambda x, k: k == 1, try_initialize_runtime=lambda: not started.append(len(calls))
    )
    X.topk(2)
    assert not started
    threads = [threading.Thread(target=X.topk, args=(1,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert started == [0] and len(calls) == 4


def test_a_failed_initialiser_passes_the_call_on(override):
    override(backend="unready", try_initialize_runtime=lambda: False)
    assert explain(X.topk, 1)[0].reason == "its runtime did not initialise"
    override(backend="broken", try_initialize_runtime=lambda: 1 / 0)
    override(backend="ready")
    assert warns_once("ZeroDivisionError", lambda: backend_of(X.topk, 1)) == "ready"


def test_a_plan_is_made_once_and_handed_to_run():
    plans = []
    planned(lambda x: plans.append(x) or PLAN, lambda plan, x: x + (plan is PLAN))
    assert (-X).equal(X + 1) and len(plans) == 1
    assert explain(torch.neg, X)[0].kernel == "planned"


def test_a_plan_that_raises_warns_once_and_falls_back():
    sizes = iter(range(3))
    planned(lambda x: {}[next(sizes)])
    assert warns_once("mydsl raised KeyError", lambda: -X).equal(X * -1)


def test_an_unavailable_kernel_warns_once_and_falls_back():
    def run(plan, x):
        raise KernelUnavailable("the compile failed")

    planned(run=run)
    assert warns_once("the compile failed", lambda: -X).equal(X * -1)
    assert native_core.stats()["declined"] == {"neg": {"the compile failed": 3}}
    assert native_core.stats()["accepted"] == {}


def test_other_errors_from_a_kernel_propagate():
    def run(plan, x):
        raise torch.OutOfMemoryError("full")

    planned(run=run)
    with pytest.raises(torch.OutOfMemoryError):
        torch.neg(X)


class Stuck(Backend):
    name = "stuck"
    asked = 0

    def obstacle(self):
        self.asked += 1
        return Obstacle("its compiler is too old", "pip install -U it")


def test_an_obstacle_is_found_lazily_and_warns_once_with_its_fix(registry):
    registry.backends["stuck"] = backend = Stuck()
    planned(backend="stuck")
    assert backend.asked == 0
    assert warns_once("too old.*pip install -U it", lambda: -X).equal(X * -1)
    assert explain(torch.neg, X)[0].reason == "its compiler is too old"
    assert "stuck" in native_core.all_dsls and "stuck" not in native_core.available_dsls


@pytest.mark.parametrize("name", ["cutedsl", "flydsl", "stuck"])
def test_an_absent_or_foreign_backend_is_inert(registry, name):
    registry.backends["stuck"] = foreign = Stuck()
    foreign.platform = "cuda" if torch.version.hip else "rocm"
    planned(backend=name)
    control = getattr(native_core, name)
    assert explain(torch.neg, X) == [] and (-X).equal(X * -1)
    assert (control.available, control.version, control.enabled) == (False, None, True)
    assert native_core.native_decomp_table(overrides_only=True) == {}


def test_the_bare_install_warns_at_the_first_call():
    with warnings.catch_warnings(action="error"):
        warn_if_no_backend("aten", "topk", "CPU", lambda: "install a backend")
    assert warns_once("install a backend", lambda: X.topk(1)).values.equal(TOP)
    assert explain(X.topk, 1)[0].reason == "no backend is installed"
    assert native_core.all_dsls == ["cutedsl", "flydsl"]


def test_stats_count_calls_and_compiles():
    planned(lambda x: PLAN if x.dim() == 2 else Decline("too small"))
    for x in (X, X, X[0]):
        torch.neg(x)
    record_compile("planned", 0.5)
    record_compile("planned", 0.25)
    assert native_core.stats() == {
        "accepted": {"neg": {"planned": 2}},
        "declined": {"neg": {"too small": 1}},
        "compile_seconds": {"planned": 0.75},
    }


def test_reasons_that_quote_sizes_cannot_grow_the_counts_for_ever():
    planned(lambda x: Decline(f"{len(x)} is too small"))
    for n in range(1000):
        torch.neg(torch.empty(n))
    counts = native_core.stats()["declined"]["neg"]
    assert len(counts) == Tally.LIMIT + 1 and sum(counts.values()) == 1000
