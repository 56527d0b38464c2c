"""Other overrides of the same op: a stranger's, and from 2.13 torch's own."""

import contextlib
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import native_core
from native_core.kit.table import Op
from native_core.plugin import Backend, NativeOpsWarning, Obstacle
from native_core.routing import registry as registry_module
from native_core.routing.override import CondImpl, Override
from native_core.tools import doctor

pytestmark = [
    pytest.mark.usefixtures("registry"),
    pytest.mark.filterwarnings("ignore:Warning only once for all operators"),
]

X = torch.tensor([3.0, 1.0, 2.0])


@contextlib.contextmanager
def stranger(op, chain=False, **options):
    """Overrides an op as a batch-invariant mode does, and yields the calls that it gets."""
    calls = []
    previous = torch.library.get_kernel(f"aten::{op}", "CPU")

    def kernel(keyset, *args, **kwargs):
        calls.append(args)
        return previous.call_boxed(keyset, *args, **kwargs) if chain else torch.tensor(42.0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CPU", with_keyset=True, **options)
        yield calls


# One op with a CPU kernel of its own, and one with only a composite kernel.
@pytest.mark.parametrize(("op", "call"), [("mean.dim", X.mean), ("logsumexp", X.logsumexp)])
class TestStranger:
    def test_wins_when_it_comes_second(self, override, op, call):
        ours = override(op)
        with stranger(op):
            with native_core.mydsl.disabled():
                pass
            assert call(0) == 42 and not ours
        assert call(0) != 42 and ours

    def test_wins_when_it_comes_first(self, override, op, call):
        with stranger(op):
            ours = override(op)
            native_core.activate()
            assert call(0) == 42 and not ours
            assert "another library overrides it" in "\n".join(doctor.examine())
        assert call(0) != 42
        native_core.activate()
        assert call(0) != 42 and ours

    def test_may_chain_to_us_across_our_switches(self, override, op, call):
        expected = call(0)
        ours = override(op)
        with stranger(op, chain=True) as theirs:
            with native_core.mydsl.disabled():
                assert call(0) == expected and not ours
            assert call(0) == expected and len(ours) == 1 and theirs


@pytest.fixture
def pn():
    if torch.__version__ < "2.13":  # 2.12 has the switches, but no overrides and no conditions
        pytest.skip("needs torch 2.13")
    return importlib.import_module("torch.backends.python_native")


@pytest.fixture
def torchs(pn, registry):
    """`torchs()` gives torch's registry a CPU top-k for k = 1, and returns the calls it gets."""
    theirs = importlib.import_module("torch._native.registry")
    calls = []

    def impl(x, k):
        calls.append(x)
        return x.max(0, keepdim=True)

    def register():
        theirs.register_op_override("cutedsl", "aten", "topk", "CPU", lambda x, k: k == 1, impl)
        pn.enable_operations("topk")
        return calls

    yield register
    pn.cutedsl.enable()
    pn.enable_dispatch_keys("CPU")
    registry.uninstall()
    with pn.operations_disabled("topk"):
        theirs.reorder_graphs_from_user_function(lambda op, key, g: [] if key == "CPU" else g)
    pn.enable_operations("topk")


def who_runs(ours, theirs):
    before = len(ours), len(theirs)
    assert X.topk(1).indices.tolist() == [0]
    return {(1, 0): "ours", (0, 1): "torch", (0, 0): "aten"}[
        len(ours) - before[0], len(theirs) - before[1]
    ]


@pytest.mark.parametrize("late", [False, True])
def test_we_get_torchs_calls_while_enabled(pn, torchs, override, late):
    if late:
        theirs, ours = torchs(), override(supersedes=True)
    else:
        ours, theirs = override(supersedes=True), torchs()
        native_core.activate()
    assert who_runs(ours, theirs) == "ours"
    with native_core.mydsl.disabled():
        assert who_runs(ours, theirs) == "torch"
    with pn.operations_disabled("topk"):
        assert who_runs(ours, theirs) == "ours"
        with native_core.mydsl.disabled():
            assert who_runs(ours, theirs) == "aten"
    assert who_runs(ours, theirs) == "ours"


def test_any_sequence_of_both_sets_of_switches(pn, torchs, override):
    theirs, ours = torchs(), override(supersedes=True)
    switches = {
        "our backend": (native_core.mydsl.disable, native_core.mydsl.enable),
        "their backend": (pn.cutedsl.disable, pn.cutedsl.enable),
    }
    for whose, m in (("our", native_core), ("their", pn)):
        switches[f"{whose} op"] = (
            lambda m=m: m.disable_operations("topk"),
            lambda m=m: m.enable_operations("topk"),
        )
        switches[f"{whose} key"] = (
            lambda m=m: m.disable_dispatch_keys("CPU"),
            lambda m=m: m.enable_dispatch_keys("CPU"),
        )
    on = dict.fromkeys(switches, True)

    @settings(max_examples=30)
    @given(st.lists(st.tuples(st.sampled_from(sorted(switches)), st.booleans()), max_size=12))
    def check(steps):
        for name, value in steps:
            switches[name][value]()
            on[name] = value
            off = {name.split()[0] for name in on if not on[name]}
            expected = "ours" if "our" not in off else "torch" if "their" not in off else "aten"
            assert who_runs(ours, theirs) == expected
            assert X.topk(2).indices.tolist() == [0, 2]

    check()


def test_torch_gets_its_calls_back_when_our_backend_cannot_run(torchs, override, registry):
    class Stuck(Backend):
        def obstacle(self):
            return Obstacle("too old", "upgrade")

    registry.backends["mydsl"] = Stuck()
    theirs, ours = torchs(), override(supersedes=True)
    with pytest.warns(NativeOpsWarning, match="too old"):
        assert who_runs(ours, theirs) == "aten"
    assert who_runs(ours, theirs) == "torch"


def test_on_rocm_torch_keeps_its_calls_unless_we_are_forced(request, torchs, override, monkeypatch):
    monkeypatch.setattr(registry_module, "torch_platform", lambda: "rocm")
    theirs, ours = torchs(), override(supersedes=True)
    assert who_runs(ours, theirs) == "torch"
    assert native_core.explain(X.topk, 2)[0].backend == "mydsl"
    request.getfixturevalue("force")
    native_core.activate()
    assert who_runs(ours, theirs) == "ours"


def test_a_stranger_on_top_of_both_is_left_alone(torchs, override):
    theirs, ours = torchs(), override(supersedes=True)
    with native_core.mydsl.disabled():
        with stranger("topk", chain=True, allow_override=True) as calls:
            native_core.mydsl.enable()
            assert who_runs(ours, theirs) == "torch" and calls


def test_falling_back_under_a_dispatch_mode_does_not_recurse(torchs, override):
    torchs()
    ours = override(cond=lambda x, k: k == 1, supersedes=True)
    for state in (contextlib.nullcontext(), native_core.mydsl.disabled()):
        with state, TorchDispatchMode(), no_dispatch():
            assert X.topk(2).indices.tolist() == [0, 2]
    with TorchDispatchMode(), no_dispatch():
        X.topk(1)
    assert len(ours) == 1


def test_calls_survive_the_hand_over_in_another_thread(torchs, override):
    torchs()
    override(supersedes=True)
    done = threading.Event()

    def call():
        while not done.is_set():
            assert X.topk(1).indices.tolist() == [0] and X.topk(2).indices.tolist() == [0, 2]

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call) for _ in range(4)]
        try:
            for _ in range(30):
                with native_core.mydsl.disabled():
                    X.topk(1)
        finally:
            done.set()
        for caller in callers:
            caller.result()


# Torch registers its CuTeDSL overrides only with the few versions of the DSL that it lists.
ANY_CUTEDSL = {"TORCH_NATIVE_SKIP_VERSION_CHECK": "1"}


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_the_installed_topk_takes_over_from_torchs_real_override(pn, python, autoload):
    """At the CUDA key, where without a GPU only the dispatcher's table can be read."""
    pytest.importorskip("native_ops_topk")
    source = """
        import torch, native_core
        from native_core.torch_private.dispatcher import count_overrides
        from native_core.base.target import Target

        def routers():
            return [count_overrides(Target("aten", op, "CUDA")) for op in ("topk", "topk.values")]

        pn = torch.backends.python_native
        if torch._is_device_backend_autoload_enabled():
            assert "topk" in pn.get_dsl_operations("cutedsl")
            import start_cuda
        else:
            native_core.activate()
        assert "topk" not in pn.get_dsl_operations("cutedsl")
        with native_core.cutedsl.disabled():
            assert "topk" in pn.get_dsl_operations("cutedsl")
            assert routers() == [2, 2]
            with pn.cutedsl.disabled():
                assert routers() == [1, 1]
        assert routers() == [1, 1]
        pn.cutedsl.disable(), pn.cutedsl.enable()
        assert routers() == [1, 1] and "topk" not in pn.get_dsl_operations("cutedsl")
    """
    python.code(source, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, NATIVE_OPS_GATE="0", **ANY_CUTEDSL)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs torch 2.14")
def test_a_router_that_waits_for_cuda_goes_beneath_torchs_real_override(pn, python):
    """Torch's fixed-order sum is there for its bits, so it has to keep its calls."""
    pytest.importorskip("native_ops_reductions")
    source = """
        import torch

        def owners():
            dump = torch._C._dispatch_dump("aten::sum.dim_IntList").splitlines()
            kernels = [line for line in dump if line.startswith(("CUDA:", "CUDA (inactive):"))]
            return ["ours" if "native_core" in line else "torch" for line in kernels[:-1]]

        assert owners() == ["torch"]
        import start_cuda
        assert owners() == ["torch", "ours"]
        with torch.backends.python_native.cutedsl.disabled():
            assert owners() == ["ours"]
        assert owners() == ["torch", "ours"]
    """
    routers_alone = {"NATIVE_OPS_GATE": "0", "NATIVE_OPS_FORCE": "1"}
    python.code(source, PYTORCH_SUM_INNER_TREE="1", **routers_alone, **ANY_CUTEDSL)


@pytest.mark.parametrize("warn_always", [False, True])
def test_torchs_override_warning_does_not_leak_from_a_composite(python, built, warn_always):
    """Its slot is empty, so the first kernel to replace one is the gate's."""
    source = f"""
        import torch
        from native_core.routing import startup
        from native_core import plugin
        from native_core.kit import table

        torch.set_warn_always({warn_always})
        startup._registry.backends["mine"] = type("Mine", (plugin.Backend,), dict(name="mine"))()
        table.register([table.Op("logsumexp", dict(mine="builtins:print"))], "CPU")
        assert [bool(route.gate) for route in startup._registry.routes.values()][-1]
        assert torch.is_warn_always_enabled() == {warn_always}
    """
    done = python.code(source, NATIVE_OPS_CACHE_DIR=str(built), TORCH_DISABLE_NATIVE_JIT="1")
    assert "Warning only once" not in done.stderr


def test_a_stranger_is_not_warned_of_a_slot_that_stock_torch_leaves_empty(python):
    source = """
        import torch, native_core

        native_core.register_op_override("mine", "aten", "logsumexp", "CPU", bool, print)
        torch.library.Library("aten", "IMPL").impl("logsumexp", print, "CPU")
    """
    assert "Warning only once" not in python.code(source, TORCH_DISABLE_NATIVE_JIT="1").stderr


def test_the_batch_invariant_mode_takes_torchs_calls_while_it_is_on(registry, torchs):
    theirs, ours = torchs(), []
    own = CondImpl(lambda x, k: True, lambda x, k: ours.append(x) or x.max(0, keepdim=True), None)
    registry.add(
        "aten",
        "topk",
        "CPU",
        Override("mydsl", own.plan, CondImpl.run, op=Op("", {}, invariant=True)),
    )
    assert who_runs(ours, theirs) == "torch"
    with native_core.batch_invariant():
        assert who_runs(ours, theirs) == "ours"
    assert who_runs(ours, theirs) == "torch"
