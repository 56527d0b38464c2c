"""Plans and the check, which need no GPU."""

import random

import pytest
import torch
from planning import plan_of

from native_core.kit.common import specs_of
from native_core.kit.plan import Copy
from native_cutedsl.device import A100, H100, Device
from native_ops_scan import check as checks
from native_ops_scan.spec import MAX_THREADS, Grid


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_each_route_reaches_its_kernel(route):
    x, dim = route.arrange(meta(route.rows, route.length))
    assert plan_of(lambda x: x.cumsum(dim), x, force=True).kernel == route.kernel


@pytest.mark.parametrize(
    "call, x, reason",
    [
        (lambda x: x.cumsum(0), meta(30, 30), "too small"),
        (lambda x: x.cumsum(1), meta(4096, 1), "nothing"),
        (lambda x: x.cummax(0), meta(2**31), "too long"),
        (lambda x: x.cumsum(0), meta(4, 2**20), "near the memory floor"),
        (lambda x: x.cumsum(0), meta(10, 419_424, dtype=torch.bfloat16), "near the memory floor"),
        (lambda x: x.cumsum(1), meta(10, 151), "too small"),
        (lambda x: x.cumsum(1), meta(3, 3001), "too small"),
        (lambda x: x.logcumsumexp(0), meta(9, 1325, dtype=torch.float64), "arithmetic"),
        (lambda x: x.cumsum(0, dtype=torch.int64), meta(4096), "not accumulated"),
        (lambda x: x.cumsum(0), meta(4096, dtype=torch.complex64), "not supported"),
    ],
)
def test_declines(call, x, reason):
    assert reason in plan_of(call, x).reason


@pytest.mark.parametrize("device", [A100, H100, Device("sm_89", 89, 128, 99 * 1024)])
def test_any_call_fits_the_gpu(device):
    rng = random.Random(0)
    for _ in range(300):
        shape = [int(2 ** rng.uniform(1, bits)) for bits in rng.sample([6, 14, 19], 2)]
        op, dim = rng.choice(["cumsum", "cumprod", "cummax"]), rng.randrange(2)
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool])
        x = meta(*shape, 2, dtype=dtype)[..., : rng.choice([1, 2])].transpose(0, dim)
        plan = plan_of(lambda x: getattr(x, op)(dim), x, device=device, force=True)  # noqa: B023
        (spec,), sizes = specs_of(plan), plan.launches[-1].arguments[-1]
        threads, _, _, depth_bits = sizes[len(Grid._fields) :][:4]
        assert 32 <= threads <= MAX_THREADS and spec.recipe.smem(threads) <= device.smem
        assert not spec.chained or depth_bits > spec.recipe.run_bits


def test_a_rare_cast_is_made_by_a_copy():
    x = meta(4096, 512, dtype=torch.int16)
    copy, launch = plan_of(lambda x: x.t().cumsum(1), x).launches
    assert isinstance(copy, Copy) and launch.arguments[0] == copy.target
    assert (launch.spec.recipe.source, launch.spec.access) == ("int64", "along")
    assert "near the memory floor" in plan_of(lambda x: x.view(-1).cumsum(0), x).reason
    assert len(plan_of(lambda x: x.cumsum(1), x.bool()).launches) == 1


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_check_judges_each_row_by_itself(name, dtype):
    x = (1 + torch.randn(3, 500) / 100).to(dtype)
    x[0, 0] = 1e4
    right, check = getattr(x.double(), name)(1).to(dtype), getattr(checks, name)
    check(right, None, x, 1)
    for factor in 1 + max(100 * torch.finfo(dtype).eps, 1e-9), torch.nan:
        wrong = right.clone()
        wrong[1, -1] *= factor
        with pytest.raises(AssertionError, match="too far"):
            check(wrong, None, x, 1)
