"""Kernels compile for each generation of GPU, with none present."""

import pytest
import torch

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, View
from native_cutedsl.device import A100, B200, H100
from native_ops_reductions.ops import OPS
from native_ops_reductions.plan.reduction import reduction

pytestmark = pytest.mark.compiles

NAMES = [op.name for op in OPS]


@pytest.fixture
def assert_plan_compiles(assert_compiles, assert_fits_its_kernel):
    def check(op, x, dim, device, number=None):
        plan = reduction(Context(op, device, True), View.of(x), dim, correction=number)
        assert_fits_its_kernel(plan.launches[0])
        assert_compiles([plan.launches[0].spec], device.arch)

    return check


@pytest.mark.parametrize(
    "device, op", [(A100, "logsumexp"), (H100, "amax"), (B200, "sum")], ids=["80", "90", "100"]
)
def test_every_kernel(assert_plan_compiles, route, device, op):
    data = torch.empty(route.outputs, route.count, dtype=torch.bfloat16, device="meta")
    assert_plan_compiles(op, *route.arrange(data), device)


@pytest.mark.parametrize("op", NAMES)
def test_every_op(assert_plan_compiles, op):
    assert_plan_compiles(op, torch.empty(64, 4096, device="meta"), 1, A100, number=2.5)


@pytest.mark.parametrize("name", ITEMSIZE)
def test_every_dtype(assert_plan_compiles, name):
    x = torch.empty(64, 4096, dtype=getattr(torch, name), device="meta")
    assert_plan_compiles("max", x, 0, H100)
