"""Backends, ops and dispatch keys are switched by the names that users know."""

import sys
from importlib.metadata import entry_points

import pytest
import torch

import native_core as pn
from native_core.base import warn
from native_core.base.settings import Settings
from native_core.plugin import NativeOpsWarning, register_op_override
from native_core.routing import startup
from native_core.tools import doctor

pytestmark = pytest.mark.filterwarnings("error::native_core.plugin.NativeOpsWarning")

SOFTMAX = {"_softmax", "_safe_softmax", "_softmax_backward_data"}
MEAN_LOSS = {"loss_and_gradient", "scale_counted_rows_"}
FUSED_LOSS = {"cross_entropy_loss", "class_losses", "logit_gradient"} | MEAN_LOSS
LOG_SOFTMAX = {"_log_softmax", "_log_softmax_backward_data"} | FUSED_LOSS
PIXEL_LOSS = {"nll_loss2d_forward"}
LAYER = {"native_layer_norm", "native_layer_norm_backward"}
RMS = {"_fused_rms_norm", "_fused_rms_norm_backward"}
GROUP = {"native_group_norm", "native_group_norm_backward"}
SYNC = {f"batch_norm_{step}" for step in ("stats", "elemt", "backward_reduce", "backward_elemt")}
BATCH = {f"{by}_batch_norm{way}" for by in ("native", "cudnn") for way in ("", "_backward")}
NORMS = LAYER | RMS | GROUP | BATCH | SYNC
SELECTION = {"kthvalue", "median", "nanmedian", "quantile", "nanquantile"}
SCANS = {"cumsum", "cumsum_", "cumprod", "cumprod_", "logcumsumexp", "cummax", "cummin"}
MEANINGS = {
    "layer_norm LayerNorm LAYER_NORM layer-norm F.layer_norm nn.LayerNorm torch.nn.LayerNorm "
    "torch.layer_norm aten::layer_norm": LAYER,
    "native_layer_norm aten::native_layer_norm aten.native_layer_norm.default "
    "torch.ops.aten.native_layer_norm": {"native_layer_norm"},
    "rms_norm nn.RMSNorm": RMS,
    "group_norm GroupNorm": GROUP,
    "torch.nn.functional.softmax F.softmax torch.softmax torch.special.softmax": SOFTMAX,
    "softmax Softmax": SOFTMAX | LOG_SOFTMAX,
    "_softmax": {"_softmax"},
    "log_softmax nn.LogSoftmax": LOG_SOFTMAX,
    "F.cross_entropy CrossEntropyLoss": LOG_SOFTMAX | PIXEL_LOSS,
    "loss": FUSED_LOSS | PIXEL_LOSS,
    "F.silu nn.SiLU": {"silu", "silu_backward"},
    "masked_fill": {"masked_fill", "masked_fill_"},
    "AdamW torch.optim.AdamW": {"_fused_adamw_"},
    "clipping clip_grad_norm_": {"_foreach_norm", "_foreach_mul_"},
    "batch_norm F.batch_norm batchnorm": BATCH | SYNC,
    "nn.BatchNorm2d instance_norm InstanceNorm3d": BATCH,
    "nn.SyncBatchNorm": SYNC,
    "norms": NORMS,
    "norm": NORMS | {"linalg_vector_norm"},
    "native-ops-norm native_ops_norm": SOFTMAX | LOG_SOFTMAX | PIXEL_LOSS | NORMS,
    "torch.linalg.vector_norm linalg.vector_norm vector_norm torch.norm": {"linalg_vector_norm"},
    "sort torch.sort torch.sort() Tensor.sort argsort torch.msort sorting": {"sort"},
    "selection select": SELECTION,
    "TopK top-k top_k torch.Tensor.topk": {"topk"},
    "contiguous Tensor.to clone copy copy_": {"copy_"},
    "torch.cat concat": {"cat"},
    "mul torch.multiply": {"mul", "mul_"},
    "mul_ Tensor.mul_ mul_.Tensor": {"mul_"},
    "cumsum": {"cumsum", "cumsum_"},
    "scan Scans": SCANS,
    "torch.all": {"all"},
    "cuda CUDA cutedsl,flydsl CuTeDSL;FlyDSL native-cutedsl,native-flydsl": None,  # every op
}


@pytest.fixture
def start(monkeypatch):
    """Loads the installed packages into a new registry, whose routers stay out of torch."""
    if len(entry_points(group=startup.OPS)) < 6 or not torch.version.cuda:
        pytest.skip("needs every op package, and a CUDA build of torch")
    monkeypatch.setattr("native_core.routing.registry.Registry._refresh", lambda *_: None)
    monkeypatch.setattr("native_core.torch_private.cuda.when_started", lambda _: None)
    monkeypatch.setattr("native_core.export.opaque_ops.install_namespace", lambda: None)
    monkeypatch.setattr(warn, "_issued", {})

    def start(disable=""):
        monkeypatch.setattr(startup, "_registry", None)
        monkeypatch.setattr(startup, "settings", Settings({"NATIVE_OPS_DISABLE": disable}))
        startup.active_registry()

    return start


def every_op():
    return {target.op.partition(".")[0] for target in startup.active_registry().routes}


def off():
    """The ops that have no overload left on."""
    registry = startup.active_registry()
    on = (target for target, route in registry.routes.items() if registry.enabled_overrides(route))
    return every_op() - {target.op.partition(".")[0] for target in on}


@pytest.mark.parametrize("names, ops", MEANINGS.items(), ids=[n.split()[0] for n in MEANINGS])
def test_a_name_switches_exactly_its_ops(start, names, ops):
    for name in names.split():
        start(disable=name)
        assert off() == (ops or every_op()) and not warn._issued, name
    start()
    for name in names.split() if ops else ():
        with pn.operations_disabled(name):
            assert off() == ops, name
        assert not off()


def test_every_family_of_the_benchmarks_and_every_op_package_has_a_switch(start):
    start()
    for entry in entry_points(group=startup.WORKLOADS):
        with pn.operations_disabled(entry.name):
            assert off()
    for entry in entry_points(group=startup.OPS):
        with pn.operations_disabled(entry.dist.name):
            assert off() == {op.name for op in sys.modules[entry.module].OPS}
    with pn.operations_disabled("reductions"):
        assert off() == {op.name for op in sys.modules["native_ops_reductions.ops"].OPS}


def test_every_public_function_in_a_table_exists(start):
    start()
    scope = {"torch": torch, "F": torch.nn.functional, "nn": torch.nn, "Tensor": torch.Tensor}
    functions = {a for op in startup.active_registry().ops for a in op.aliases if "." in a}
    assert len(functions) > 10 and all(callable(eval(name, scope)) for name in functions)


@pytest.mark.parametrize(
    "value",
    [
        "topk sort",
        "topk; sort",
        '"topk,sort"',
        "'topk', 'sort'",
        "['topk', 'sort']",
        "topk\nsort\r",
    ],
)
def test_a_list_may_be_written_in_any_usual_way(start, value):
    start(disable=value)
    assert off() == {"topk", "sort"}
    pn.enable_operations(value)
    assert not off()


@pytest.mark.parametrize("value", ["1", "true", "YES", "on", "All", '"all"', "*"])
def test_yes_disables_everything(start, value):
    start(disable=value)
    assert off() == every_op()


@pytest.mark.parametrize("value", ["0", "False", "no", "off", "none", '""'])
def test_no_disables_nothing(start, value):
    start(disable=value)
    assert not off() and not warn._issued


def test_another_spelling_switches_back_on(start):
    start(disable="norms cuda CuTeDSL")
    pn.enable_dispatch_keys("CUDA")
    pn.cutedsl.enable()
    pn.enable_operations("nn.RMSNorm", "native_group_norm")
    assert off() == LAYER | BATCH | SYNC | {"native_group_norm_backward"}


def test_in_a_block_another_spelling_lasts_until_the_block_ends(start):
    start(disable="layer_norm")
    with pn.operations_disabled("norms"):
        pn.enable_operations("F.layer_norm", "_fused_rms_norm")
        pn.disable_operations("native-ops-sort")  # which the block does not cover
        assert off() == GROUP | BATCH | SYNC | {"_fused_rms_norm_backward", "sort"} | SELECTION
    assert off() == LAYER | {"sort"} | SELECTION


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("sofmax", "softmax"),
        ("F.layernrom", "layer_norm"),
        ("reduction", "reductions"),
        ("cutdsl", "cutedsl"),
        ("topk.value", "topk.values"),
    ],
)
def test_a_misspelling_in_the_variable_gets_the_nearest_name(start, typed, meant):
    with pytest.warns(NativeOpsWarning, match=f"'{typed}' matches no .*did you mean '{meant}'"):
        start(disable=f"sort,{typed}")
    assert off() == {"sort"}
    assert f"did you mean '{meant}'" in "\n".join(doctor.examine())


X = torch.tensor([3.0, 1.0, 2.0])


def backend_of_topk():
    return pn.explain(X.topk, 1)[0].backend


@pytest.mark.parametrize(
    "call, hint",
    [
        (lambda: pn.disable_operations("tpok"), "did you mean 'topk'"),
        (lambda: pn.enable_operations("torch.tpok"), "did you mean 'topk'"),
        (lambda: pn.operations_disabled("tpok"), "did you mean 'topk'"),
        (lambda: pn.disable_dispatch_keys("cdua"), "did you mean 'CUDA'"),
        (lambda: pn.enable_dispatch_keys("cdua"), "did you mean 'CUDA'"),
        (lambda: pn.deregister_op_overrides(disable_dsl_names="mydls"), "did you mean 'mydsl'"),
        (lambda: pn.reenable_op_overrides(enable_dsl_names=["mydls"]), "did you mean 'mydsl'"),
        (lambda: pn.set_dsl_order("mydls"), "did you mean 'mydsl'"),
        (lambda: pn.get_dsl_operations("mydls"), "did you mean 'mydsl'"),
        (lambda: pn.disable_operations("cpu"), "disable_dispatch_keys"),
        (lambda: pn.disable_operations("mydsl"), "The backend of that name"),
    ],
)
def test_every_control_says_when_a_name_matches_nothing(override, call, hint):
    override()
    with pytest.warns(NativeOpsWarning, match=f"matches no .*{hint}"):
        call()
    assert backend_of_topk() == "mydsl"


def test_a_name_that_matched_nothing_applies_to_a_later_plugin(override):
    with pytest.warns(NativeOpsWarning, match="applies to a plug-in that registers that name"):
        pn.disable_operations("torch.TopK")
    override()
    assert backend_of_topk() is None


def test_the_variable_waits_for_a_plugin_that_loads_late(python):
    source = """
        import torch
        from native_core import register_op_override

        def register():
            register_op_override("eager", "aten", "abs", "CPU", lambda x: True, torch.zeros_like)
    """
    python.plugin("eager", source, ops="register")
    program = "import eager, torch, native_core as n; n.activate(); print(torch.ones(()).abs())"
    done = python.code(program, NATIVE_OPS_DISABLE="torch.abs,eagre")
    assert done.stdout == "tensor(1.)\n" and "torch.abs" not in done.stderr
    assert "did you mean 'eager'" in done.stderr


def test_backends_and_keys_in_any_case(override):
    override(backend="first")
    override(backend="MyDSL")
    pn.set_dsl_order("mydsl")
    assert backend_of_topk() == "MyDSL" and pn.get_dsl_operations("MYDSL", "ATen") == ["topk"]
    pn.deregister_op_overrides(disable_dsl_names="MYDSL")
    assert backend_of_topk() == "first" and not pn.MyDSL.enabled
    pn.MyDSL.enable()
    pn.disable_dispatch_keys("cpu")
    assert backend_of_topk() is None
    pn.enable_dispatch_keys("Cpu")
    assert backend_of_topk() == "MyDSL"


@pytest.fixture
def another_library(registry):
    with torch.library._scoped_library("names_test", "DEF") as library:
        library.define("topk(Tensor x) -> Tensor")
        library.impl("topk", torch.clone, "CPU")
        yield
        registry.uninstall()  # before the op goes


def test_an_op_of_another_library(another_library, override):
    register_op_override("mydsl", "names_test", "topk", "CPU", torch.is_tensor, torch.neg)
    override()
    for name in "names_test::topk", "torch.ops.names_test.topk", "names_test.topk.default":
        with pn.operations_disabled(name):
            assert torch.ops.names_test.topk(X).equal(X) and backend_of_topk()
    with pn.operations_disabled("torch.topk"):
        assert torch.ops.names_test.topk(X).equal(-X) and not backend_of_topk()


def test_a_flag_may_be_given_as_text(override):
    override()
    pn.mydsl.enabled = "false"
    pn.set_batch_invariant("0")
    assert not pn.mydsl.enabled and not pn.is_batch_invariant()
    with pytest.raises(ValueError, match="expected true or false, not 'perhaps'"):
        pn.set_batch_invariant("perhaps")
