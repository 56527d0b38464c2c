"""Kernels compile for each generation of GPU, with none present."""

import pytest

from native_cutedsl.build import compile_spec
from native_ops_pointwise.spec import FlatSpec, Recipe, TilesSpec
from native_ops_pointwise.variants import KERNELS

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    "spec",
    [
        FlatSpec(Recipe("add", ("float64", "float64"), "float64", "float64"), 2, 4, 1),
        FlatSpec(Recipe("copy", ("float16", "float32"), "float32", "float32"), 1, 2, 4),
        FlatSpec(Recipe("mul", ("float16",), "float16", "float16"), 8, 4, 1),
        TilesSpec(Recipe("copy", ("int16",), "int16", "int16"), ("across", "along")),
        TilesSpec(Recipe("mul", ("float32", "float16"), "float32", "float32"), ("single",) * 3),
    ],
    ids=["vectors", "cat", "number", "transpose", "tiles"],
)
def test_each_kind_of_kernel(spec, arch):
    assert spec in KERNELS and compile_spec(spec, arch) is not None
