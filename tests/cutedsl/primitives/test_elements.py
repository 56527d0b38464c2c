import math

import pytest
import torch
from cutlass import Float32, Int32

from native_core.kit.dtypes import FLOATS, ITEMSIZE, widened
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.memory import load_input, store_global, wide

THREADS = 256


def widen_a_vector(source, target, n, k):
    vector = block.index() * THREADS + block.thread()
    words = load_input(source + wide(16 * vector), 16)
    for i, (dtype, size) in enumerate(ITEMSIZE.items()):
        address = target + wide(64 * (i * n + vector))
        put(store_global, address, unpack(words, dtype, 16 // size), widened(dtype))


def narrow_to_a_vector(source, target, n, k):
    first = source + wide(64 * block.thread())
    for i, (dtype, size) in enumerate(ITEMSIZE.items()):
        number = Float32 if dtype in FLOATS else Int32
        values = [get(load_input, first + 4 * at, number) for at in range(16 // size)]
        put(store_global, target + wide(16 * (i * THREADS + block.thread())), values, dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())


@pytest.mark.compiles
@pytest.mark.parametrize("body", [widen_a_vector, narrow_to_a_vector])
def test_compiles(probe, body):
    assert callable(probe(body).compile())


@pytest.mark.gpu
def test_every_dtype_widens_exactly(probe, hard_bytes):
    n = len(hard_bytes) // 16
    out = torch.zeros(len(ITEMSIZE), n, 64, dtype=torch.uint8)
    out = probe(widen_a_vector).run(hard_bytes, out, n, blocks=n // THREADS, threads=THREADS)
    for plane, (dtype, size) in zip(out, ITEMSIZE.items(), strict=True):
        x = hard_bytes != 0 if dtype == "bool" else hard_bytes.view(getattr(torch, dtype))
        number = getattr(torch, widened(dtype))
        assert_same(plane.view(number)[:, : 16 // size].flatten(), x.to(number))


@pytest.mark.gpu
def test_every_dtype_rounds_and_wraps_as_torch_does(probe):
    halfway = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65520.0, 2**-25, 3 * 2**-25]
    special = torch.tensor([*halfway, 0.0, -0.0, math.inf, -math.inf, math.nan, 3.4e38, 1e-40])
    x = torch.randn(THREADS, 16) * 10.0 ** torch.randint(-8, 8, (THREADS, 16))
    x[::2] = special[torch.randint(len(special), (THREADS // 2, 16))]
    out = torch.zeros(len(ITEMSIZE), THREADS, 16, dtype=torch.uint8)
    out = probe(narrow_to_a_vector).run(x, out, threads=THREADS)
    for plane, (dtype, size) in zip(out, ITEMSIZE.items(), strict=True):
        values = x if dtype in FLOATS else x.view(torch.int32)
        expected = values[:, : 16 // size].to(getattr(torch, dtype))
        assert_same(plane.view(expected.dtype), expected)
