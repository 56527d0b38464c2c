from functools import partial

import pytest
import torch
from cutlass import Int32

from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get
from native_cutedsl.primitives.memory import load_input, shared_base, store_global, wide

pytestmark = pytest.mark.parametrize("threads", [32, 160])


def collectives(threads, source, target, n, k):
    x = get(load_input, source + wide(4 * block.thread()), Int32)
    scratch = shared_base() + block.SCRATCH_BYTES
    results = [
        *block.scan(x, threads, shared_base()),
        *block.reduce(["add", "min", "max"], [x, -x, x], threads, scratch),
        Int32(block.sync_any(x == n)),
        Int32(block.sync_any(x == k)),
    ]
    for i, result in enumerate(results):
        store_global(target + wide(4 * (i * threads + block.thread())), [result])


@pytest.mark.compiles
def test_compiles(probe, threads):
    assert callable(probe(partial(collectives, threads)).compile())


@pytest.mark.gpu
def test_every_thread_gets_the_results(probe, threads):
    x = -1 - torch.randperm(threads)  # all negative, so a lane with no warp must not count as 0
    out = torch.zeros(7, threads, dtype=torch.int32)
    kernel, smem = probe(partial(collectives, threads)), 4 * block.SCRATCH_BYTES
    out = kernel.run(x.int(), out, int(x[-1]), 0, threads=threads, smem=smem)
    assert out[0].tolist() == (x.cumsum(0) - x).tolist()
    assert out[1:].T.tolist() == [[int(x.sum()), int(x.sum()), 1, -1, 1, 0]] * threads
