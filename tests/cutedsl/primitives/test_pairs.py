import math

import pytest
import torch
from cutlass import Float32, cute

from native_cutedsl.primitives import block, pairs
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.joins import tree
from native_cutedsl.primitives.memory import load_input, store_global, wide


@cute.jit
def sum_and_product(source, target, n, k):
    """A thread takes a row of seven."""
    row = [get(load_input, source + wide(28 * block.thread() + 4 * i), Float32) for i in range(7)]
    total = pairs.total(row)
    product = tree(pairs.multiply, [(value, Float32(0)) for value in row])
    results = *total, *product, pairs.rounded(total), pairs.rounded(product), row[0], row[0]
    put(store_global, target + wide(32 * block.thread()), results, "float32")


@pytest.mark.compiles
def test_compiles(probe):
    assert callable(probe(sum_and_product).compile())


@pytest.mark.gpu
def test_rounding_errors_are_kept(probe):
    x = torch.randn(32, 7)
    x[0, 2], x[1, 6], x[2] = math.inf, math.nan, torch.tensor([-0.0, 1, 2, 3, 4, 5, 6])
    out = probe(sum_and_product).run(x, torch.zeros(32, 8))
    exact = torch.stack([x.double().sum(1), x.double().prod(1)], 1)
    found = out[:, :4].double().view(32, 2, 2).sum(2)
    torch.testing.assert_close(found[2:], exact[2:], rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(out[:, 4:6], exact.float(), rtol=1.2e-7, atol=0, equal_nan=True)
    assert out[2, 5].signbit()
