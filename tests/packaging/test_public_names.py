"""Each package's public names. Removing or renaming one needs a minor release."""

import inspect
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

pytestmark = pytest.mark.any_torch

PUBLIC = {
    "native_core": """
        BackendControl CallRecord activate all_dsls available_dsls cutedsl deregister_op_overrides
        disable_dispatch_keys disable_operations disabled enable_dispatch_keys enable_operations
        explain flydsl get_dsl_operations native_decomp_table operations_disabled
        reenable_op_overrides register_op_override set_dsl_order stats
        batch_invariant is_batch_invariant set_batch_invariant""",
    "native_core.plugin": """
        Backend Decline KernelUnavailable NativeOpsWarning Obstacle Workload
        installed_backends load_workloads record_compile register_op_override
        register_planned_override settings torch_platform warn_if_no_backend warn_once""",
    "native_cutedsl.launch": """
        CUstream DEFAULT_CARVEOUT compile_kernel fake_compact scalar_arguments stream""",
    "native_flydsl": "fits_int32_buffer_span is_supported_arch resolve_rocm_arch version_is_ok",
    "native_ops_topk": "CacheInfo clear_topk_cache topk_cache_info",
    "native_ops_reductions": "reduce",
    "native_ops_reductions.traits": """
        AMaxOps AMinMaxOps AMinOps AbsMaxOps AbsMinOps AllOps AnyOps ArgMaxOps ArgMinOps
        CountNonzeroOps LogSumExpOps MaxDimOps MeanOps MinDimOps NanSumOps NormOps ProdOps SumOps
        Trait VarMeanOps WelfordOps""",
}

# Modules that the manual names, and that may have more.
DOCUMENTED = {
    "native_core.kit.axes": "Axis along merged",
    "native_core.kit.common": "plans_of specs_of",
    "native_core.kit.conformance": "Conformance",
    "native_core.kit.integers": """
        ceil_div gcd greatest isqrt least power_above power_below round_up""",
    "native_core.kit.kernels": "Kernel KernelMemo",
    "native_core.kit.plan": """
        Allocate Context Copy Decline Launch Output Plan Scratch View contiguous_strides""",
    "native_core.kit.replaying": "in_both in_gate in_python",
    "native_core.kit.table": "Op register",
    "native_cutedsl.cache": """
        CacheInfo KernelCache KernelCache.clear KernelCache.info
        Spec precompile precompile_calls""",
    "native_cutedsl.device": "A100 B200 Device H100 OLDEST_CAPABILITY describe resolve",
    "native_cutedsl.ptx": """
        compute count_if divide emit join larger leading_zeros popcount reinterpret select smaller
        split""",
}
EMULATOR = "Emulator Fault Launch LdsRace OutOfBounds UninitialisedLds Unsupported"


@pytest.mark.parametrize("name", DOCUMENTED)
def test_documented_names(name):
    pytest.importorskip(name.partition(".")[0])
    for public in DOCUMENTED[name].split():
        resolve_name(f"{name}:{public}")


def test_the_emulators_names(python):
    """In a process of its own, since FlyDSL cannot join CuTeDSL in this one."""
    if not (find_spec("flydsl") and find_spec("ziglang")):
        pytest.skip("needs native-flydsl[testing]")
    done = python.code(
        "import native_flydsl.testing as t; print(*(n for n in t.__all__ if getattr(t, n)))"
    )
    assert done.stdout.split() == EMULATOR.split()


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    pytest.importorskip(name.partition(".")[0])
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [public for public in module.__all__ if not hasattr(module, public)] == []


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"native_ops_reductions.traits"}))
def test_the_reference_has_each_name_with_its_real_parameters(name):
    pytest.importorskip(name.partition(".")[0])
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    section = page.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    assert set(PUBLIC[name].split()) <= set(re.findall(r"`(\w+)", section))
    for public, written in re.findall(r"`(\w+)(\(.*?\))`", section):
        real = inspect.signature(getattr(import_module(name), public)).parameters.values()
        assert written == str(inspect.Signature([p.replace(annotation=p.empty) for p in real]))
