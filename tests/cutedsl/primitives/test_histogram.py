from functools import partial

import numpy as np
import pytest
import torch
from cutlass import Boolean, Uint64, cute

from native_cutedsl.primitives import block
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.memory import load_input, store_global, wide
from native_cutedsl.primitives.sizes import histogram_end
from native_cutedsl.ptx import join, split

THREADS, SLACK = 128, 40


@cute.jit
def sweep(keys, n, visit):
    for place in range(block.thread(), n, THREADS):
        visit([join(*load_input(keys + wide(8 * place), 8))], [Boolean(True)])


def find_two_bars(source, target, n, k):
    """An exact one, and then a loose one from a guess that is mostly too high."""
    histogram, keys = Histogram(THREADS), partial(sweep, source + wide(8 * n * block.index()), n)
    histogram.clear()
    block.sync()
    floor, top = Uint64(1), join(-1, -1)
    exact = histogram.find_bar(keys, k, k, floor, floor, top)
    loose = histogram.find_bar(keys, k, k + SLACK, floor, join(0, 0xF0000000), top)
    address = target + wide(16 * block.index())
    store_global(address, split(exact) + split(loose), block.thread() == THREADS - 1)


@pytest.mark.compiles
def test_compiles(probe):
    assert callable(probe(find_two_bars).compile())


@pytest.mark.gpu
def test_the_right_number_of_keys_reach_a_bar(probe, hard_rank_keys):
    kernel, shape = probe(find_two_bars), {"threads": THREADS, "smem": histogram_end(THREADS)}
    for n, k in (1, 1), (100, 100), (16385, 1), (16385, 2048), (16385, 16384):
        keys = hard_rank_keys(n)
        source, out = torch.from_numpy(keys.view(np.int64)), torch.zeros(len(keys), 2).long()
        bars = kernel.run(source, out, n, k, blocks=len(keys), **shape).numpy().view(np.uint64)
        exact, loose = ((keys >= bar[:, None]).sum(1) for bar in bars.T)
        assert exact.tolist() == [k] * len(keys)
        assert k <= loose.min() and loose.max() <= k + SLACK
