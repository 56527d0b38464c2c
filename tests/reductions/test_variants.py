"""The list of kernels is small, and has every one that a plan can choose."""

import math
import random
from functools import cache

import pytest

from native_core.kit.common import listed_specs, specs_of
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, View, contiguous_strides
from native_cutedsl.device import H100, PREBUILT
from native_ops_reductions.ops import OPS
from native_ops_reductions.plan.reduction import reduction

DTYPES = [dtype for dtype in ITEMSIZE if dtype != "float64"]
ORDERS = 0, 1, 2, 2, 2, 3, 4, 0.5, -1, math.inf, -math.inf

every_arch = pytest.mark.parametrize("device", PREBUILT.values(), ids=PREBUILT)


@cache
def listed(device):
    return listed_specs(OPS, "cutedsl", device)


def random_view(rng, dtype):
    """Of up to 2**35 elements: aligned or not, with gaps, steps or repeats, in any order."""
    weights = [rng.random() ** 2 for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4, 5]))]
    bits = rng.uniform(2, 28) if rng.random() < 0.85 else rng.uniform(28, 35)
    shape = [int(2 ** (bits * weight / sum(weights))) + 1 for weight in weights]
    shape[-1] += -shape[-1] % rng.choice([1, 2, 4, 16, 16])
    gaps = [rng.choice([1, 2, 16]) * (rng.random() < 0.15) for _ in shape]
    stored = [size + gap for size, gap in zip(shape, gaps, strict=True)]
    step = 1 + (rng.random() < 0.1)
    strides = [step * stride * (rng.random() > 0.03) for stride in contiguous_strides(stored)]
    axes = list(zip(shape, strides, strict=True))
    if rng.random() < 0.2:
        rng.shuffle(axes)
    align = max(rng.choice([1, 2, 4, 8, *[16] * 12]), ITEMSIZE[dtype])
    return View(*zip(*axes, strict=True), dtype, align)


def random_plan(rng, device):
    op, x = rng.choice(OPS).name, random_view(rng, rng.choice(DTYPES + DTYPES[-3:]))
    rank = len(x.shape)
    dims = tuple(rng.sample(range(rank), rng.choice([1, rng.randint(1, rank)])))
    number = rng.choice(ORDERS) if "norm" in op else rng.choice([None, 0])
    under_autocast = op in ("sum", "mean") or ("norm" in op and number == 2)
    is_half = x.dtype in ("float16", "bfloat16")
    dtype = "float32" if under_autocast and is_half and rng.random() < 0.4 else None
    invariant = rng.random() < 0.3
    device = device._replace(sms=rng.choice([device.sms, rng.randint(1, 256)]))
    at = Context(op, device, force=invariant or rng.random() < 0.7, invariant=invariant)
    return reduction(at, x, rng.choice([dims] * 5 + [None]), dtype=dtype, correction=number)


@every_arch
def test_the_list_is_small(device):
    assert len(listed(device)) <= 1900


@pytest.mark.any_torch
@every_arch
def test_random_calls_find_their_kernels_listed(device):
    rng = random.Random(device.arch)
    chosen = {spec for _ in range(5000) for spec in specs_of(random_plan(rng, device))}
    assert chosen - listed(device) == set()
    assert len(chosen) > len(listed(device)) / 3


@pytest.mark.parametrize(
    "ops, dtype",
    [
        ("sum mean", "float32"),
        ("var std var_mean std_mean", "bfloat16"),
        ("max argmax", "float16"),
        ("amax amin aminmax", "int32"),
        ("any all count_nonzero sum amax amin", "bool"),
    ],
)
def test_related_ops_share_a_kernel_and_differ_in_its_arguments(ops, dtype):
    x = View((64, 4096), (4096, 1), dtype)
    plans = [reduction(Context(op, H100, force=True), x, 1) for op in ops.split()]
    assert len({spec for plan in plans for spec in specs_of(plan)}) == 1
    distinct = {repr(plan.launches[0].arguments) for plan in plans}
    assert len(distinct) == (3 if dtype == "bool" else len(plans))
