"""Kernels compile for each generation of GPU, with none present."""

import pytest

from native_core.kit.plan import Context
from native_cutedsl.build import compile_spec
from native_cutedsl.device import A100, B200, H100
from native_ops_scan.plan import variants
from native_ops_scan.spec import Recipe, ScanSpec

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
@pytest.mark.parametrize(
    "turn, device", list(enumerate([A100, H100, B200])), ids=["80", "90", "100"]
)
def test_a_share_of_the_kernels(op, turn, device):
    for spec in list(variants(Context(op, device)))[turn::11]:
        assert compile_spec(spec, device.arch) is not None


@pytest.mark.parametrize(
    "recipe", ["cumsum bool int64", "cumprod int32 float64", "cummin int64 int64"]
)
def test_other_dtypes(recipe):
    assert compile_spec(ScanSpec(Recipe(*recipe.split()), "across", True), "sm_90") is not None
