import pytest
import torch
from cutlass import Int32

from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import load_input, store_global, wide
from native_cutedsl.primitives.order import Order

THREADS = 256
DTYPES = "float32", "bfloat16", "float16", "int32", "int16", "int8", "uint8"
ORDERS = [Order(dtype, largest) for dtype in DTYPES for largest in (True, False)]


def describe_a_word(source, target, n, k):
    """For each element: its key, the bits of that, two flags, and the best key in its word."""
    place = block.index() * THREADS + block.thread()
    words = load_input(source + wide(4 * place), 4)
    for i, order in enumerate(ORDERS):
        values, best = order.values(words), order.key(order.best(words))
        for slot, value in enumerate(values):
            key = order.key(value)
            flags = Int32(order.is_shared(key)) + 2 * Int32(order.may_reach(value, values[0]))
            address = target + wide(64 * (i * n + place) + 16 * slot)
            store_global(address, [key, order.bits_of(key), flags, best])


@pytest.mark.compiles
def test_compiles(probe):
    assert callable(probe(describe_a_word).compile())


@pytest.mark.gpu
def test_keys_order_elements_as_a_stable_sort_does(probe, hard_bytes):
    n = len(hard_bytes) // 4
    out = torch.zeros(len(ORDERS), n, 4, 4, dtype=torch.int32)
    out = probe(describe_a_word).run(hard_bytes, out, n, blocks=n // THREADS, threads=THREADS)
    for order, plane in zip(ORDERS, out.long() & 0xFFFFFFFF, strict=True):
        x = hard_bytes.view(getattr(torch, order.dtype)).view(n, -1)
        keys, bits, flags, best = plane[:, : x.shape[1]].unbind(-1)
        expected = x.flatten().sort(stable=True, descending=order.largest).indices
        assert torch.equal(keys.flatten().sort(stable=True, descending=True).indices, expected)
        assert keys.max() < 1 << order.key_bits
        assert torch.equal(best[:, 0], keys.amax(1))

        shared = (x.isnan() | (x == 0)) & order.is_float
        reaches = (keys >= keys[:, :1]) | x.isnan() | x[:, :1].isnan()
        assert torch.equal(flags, shared + 2 * reaches), order
        restored = bits.contiguous().view(x.dtype)[:, :: 8 // order.itemsize]
        assert torch.equal(restored[~shared], x[~shared]), order


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_nothing_ranks_below_the_worst_word(order, hard_bytes):
    dtype = getattr(torch, order.dtype)
    worst = torch.tensor([order.worst_word], dtype=torch.uint32).view(dtype)
    x = torch.cat([hard_bytes.view(dtype), worst])
    last = x.sort(stable=True, descending=order.largest).indices[-len(worst) :]
    assert last.tolist() == list(range(len(x) - len(worst), len(x)))
