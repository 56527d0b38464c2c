"""Kernels compile for each generation of GPU, with none present."""

import struct

import pytest

from native_ops_pointwise.spec import FlatSpec, Recipe

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_each_kind_of_kernel_with_each_option(arch, covering, assert_compiles):
    assert_compiles(covering("native_ops_pointwise", arch), arch)


def test_the_compilers_erf_is_the_one_that_the_plan_assumes(assert_compiles):
    """It changes from one polynomial to another at this number, as CUDA 13.2's does."""
    spec = FlatSpec(Recipe("gelu", ("float32",), "float32", "float32"), 4, 4, 1)
    (cubin,) = assert_compiles([spec], "sm_90")
    assert struct.pack("<f", 1.00375843) in b"".join(cubin.sections.values())
