"""Kernels compile for each generation of GPU, with none present."""

import pytest

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_each_kind_of_kernel_with_each_option(arch, covering, assert_compiles):
    assert_compiles(covering("native_ops_optim", arch), arch)
