"""Kernels compile for each generation of GPU, with none present."""

import pytest
import torch

from native_core.kit.common import plans_of, specs_of
from native_cutedsl.device import H100

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_each_kind_of_kernel_with_each_option(arch, covering, assert_compiles):
    assert_compiles(covering("native_ops_norm", arch), arch)


def test_each_launch_has_a_short_name_of_its_own(assert_compiles):
    x = torch.empty(1, 1 << 24, device="meta")
    (plan,) = plans_of(lambda x: x.softmax(1), x, "cutedsl", H100, force=True)
    (cubin,) = assert_compiles(specs_of(plan), H100.arch)
    names = sorted(name.rpartition("_")[0] for name in cubin.kernels)
    steps = "combine", "summarise", "write"
    assert names == [f"native_ops_norm_rows_{step}_splits" for step in steps]
