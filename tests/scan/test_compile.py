"""Kernels compile for each generation of GPU, with none present."""

from itertools import product

import pytest

from native_core.kit.plan import Context
from native_cutedsl.build import compile_spec
from native_cutedsl.device import A100, B200, H100
from native_ops_scan.spec import Recipe, ScanSpec
from native_ops_scan.variants import variants

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
@pytest.mark.parametrize(
    "turn, device", list(enumerate([A100, H100, B200])), ids=["80", "90", "100"]
)
def test_a_share_of_the_kernels(op, turn, device):
    """One for each of two accesses, so that between them the GPUs cover every walk."""
    walks = list(product(("single", "along", "across"), (False, True)))
    for number, walk in list(enumerate(walks))[turn::3]:
        specs = [s for s in variants(Context(op, device)) if (s.access, s.chained) == walk]
        spec = specs[number % len(specs)]
        assert compile_spec(spec, device.arch) is not None


@pytest.mark.parametrize(
    "recipe", ["cumsum bool int64", "cumprod float64 float64", "cummin int64 int64"]
)
def test_other_dtypes(recipe):
    assert compile_spec(ScanSpec(Recipe(*recipe.split()), "single", True), "sm_90") is not None
