"""Each package's public names. Removing or renaming one needs a minor release."""

from importlib import import_module

import pytest

PUBLIC = {
    "native_core": """
        BackendControl CallRecord activate all_dsls available_dsls cutedsl deregister_op_overrides
        disable_dispatch_keys disable_operations disabled enable_dispatch_keys enable_operations
        explain flydsl get_dsl_operations native_decomp_table operations_disabled
        reenable_op_overrides register_op_override set_dsl_order stats""",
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
        Trait VarMeanOps WelfordOps butterfly_offsets""",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    pytest.importorskip(name.partition(".")[0])
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [public for public in module.__all__ if not hasattr(module, public)] == []
