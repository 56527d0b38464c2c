import math
from functools import partial

import pytest
import torch
from cutlass import cute

from native_cutedsl.primitives import block, welford
from native_cutedsl.primitives.elements import NUMBERS, get, put
from native_cutedsl.primitives.memory import load_input, store_global, wide

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def read(source, number, first, count):
    size = number.width // 8
    return [get(load_input, source + wide((first + i) * size), number) for i in range(count)]


@cute.jit
def moments(dtype, source, target, n, k):
    """A thread takes a row of `n`: tiles of eight, a tile of three, and one element."""
    number, start = NUMBERS[dtype], block.thread() * n
    acc = welford.combine(welford.empty(number), welford.empty(number))
    for first in range(start, start + n - 4, 8):
        acc = welford.combine(acc, welford.tile(read(source, number, first, 8)))
    *three, last = read(source, number, start + n - 4, 4)
    acc = welford.combine(welford.single(last), welford.combine(acc, welford.tile(three)))
    acc = welford.combine(acc, welford.empty(number))
    results = acc[0], welford.variance(acc, acc[2] - 1), acc[2], welford.variance(acc, number(-1))
    put(store_global, target + wide(32 * block.thread()), results, "float64")


@pytest.mark.compiles
def test_compiles(probe, dtype):
    assert callable(probe(partial(moments, dtype)).compile())


@pytest.mark.gpu
def test_a_large_mean_does_not_cancel_the_variance(probe, dtype):
    kernel = probe(partial(moments, dtype))
    for n in 4, 404:
        x = torch.randn(6, n, dtype=getattr(torch, dtype))
        x[1] = 2281.25 + 0.25 * (torch.arange(n) % 3 == 0)
        x[2] = 100 + 0.01 * x[2]
        x[3] = 0.1
        x[4, -1], x[5, 1] = math.inf, math.nan
        out = kernel.run(x, torch.zeros(6, 4, dtype=torch.float64), n, threads=6)
        mean, variance, count, overcorrected = out.T

        exact_variance, exact_mean = torch.var_mean(x[:3].double(), 1)
        # A mean cannot be better than its rounding, which then enters each distance.
        rounding = 16 * torch.finfo(x.dtype).eps * x[:3].double().abs().amax(1)
        assert ((mean[:3] - exact_mean).abs() <= rounding).all()
        assert ((variance[:3] - exact_variance).abs() <= rounding * exact_variance.sqrt()).all()
        assert (mean[3], variance[3]) == (x[3, 0].double(), 0)
        assert variance[4:].isnan().all()
        assert count.tolist() == [n] * 6
        assert overcorrected[:3].tolist() == [math.inf] * 3
