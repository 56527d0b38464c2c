import math
from functools import partial

import pytest
import torch
from cutlass import cute

from native_cutedsl.primitives import block, logsumexp
from native_cutedsl.primitives.elements import NUMBERS, get, put
from native_cutedsl.primitives.memory import load_input, store_global, wide

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def read(source, number, first, count):
    size = number.width // 8
    return [get(load_input, source + wide((first + i) * size), number) for i in range(count)]


@cute.jit
def last_of_softmax(dtype, source, target, n, k):
    """A thread takes a row of `n`: tiles of five, and one element."""
    number, start = NUMBERS[dtype], block.thread() * n
    acc = logsumexp.empty(number)
    for first in range(start, start + n - 1, 5):
        acc = logsumexp.combine(acc, logsumexp.tile(read(source, number, first, 5)))
    last = read(source, number, start + n - 1, 1)
    acc = logsumexp.combine(logsumexp.single(last[0]), acc)
    results = logsumexp.result(acc), logsumexp.exponentials(last, acc[0])[0] / acc[1]
    put(store_global, target + wide(16 * block.thread()), results, "float64")


@pytest.mark.compiles
def test_compiles(probe, dtype):
    assert callable(probe(partial(last_of_softmax, dtype)).compile())


@pytest.mark.gpu
def test_nothing_overflows_and_masked_tiles_add_nothing(probe, dtype):
    n = 101
    x = torch.randn(8, n, dtype=getattr(torch, dtype))
    x[1] += 1e4
    x[2] -= 1e7
    x[3, :40], x[3, 50:-1] = -math.inf, -math.inf
    x[4] = torch.linspace(-900, 900, n)
    x[5] = -math.inf
    x[6, 3], x[6, 70] = math.inf, math.inf
    x[7, 12] = math.nan
    out = torch.zeros(8, 2, dtype=torch.float64)
    result, share = probe(partial(last_of_softmax, dtype)).run(x, out, n, threads=8).T
    eps = torch.finfo(x.dtype).eps
    expected = x.double().logsumexp(1)
    torch.testing.assert_close(result, expected, rtol=8 * eps, atol=0, equal_nan=True)
    torch.testing.assert_close(share[:5], x[:5].double().softmax(1)[:, -1], rtol=64 * eps, atol=0)
