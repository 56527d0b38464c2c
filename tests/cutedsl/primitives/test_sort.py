from functools import partial

import numpy as np
import pytest
import torch
from cutlass import cute

from native_cutedsl.primitives import block
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.memory import add_global, load_input, shared_base, store_global, wide
from native_cutedsl.primitives.sizes import KEY_BYTES, histogram_end
from native_cutedsl.primitives.sort import Sorter, store_key
from native_cutedsl.ptx import join, split

pytestmark = pytest.mark.parametrize("threads", [32, 256])


def record(target, rank, key, where):
    """A rank's 16 bytes hold its key, and how often it was written."""
    store_global(target + wide(16 * rank), split(key), where)
    add_global(target + wide(16 * rank + 8), 1, where)


@cute.jit
def sort_a_row(threads, source, target, n, k):
    histogram, keys = Histogram(threads), shared_base() + histogram_end(threads)
    histogram.clear()
    first = n * block.index()
    for place in range(block.thread(), n, threads):
        store_key(keys, place, join(*load_input(source + wide(8 * (first + place)), 8)))
    block.sync()
    sorter = Sorter(histogram, keys, keys + KEY_BYTES * n, n)
    bottom, top = sorter.bounds()
    sorter.write_best(k, bottom, top, partial(record, target + wide(16 * first)))


@pytest.mark.compiles
def test_compiles(probe, threads):
    assert callable(probe(partial(sort_a_row, threads)).compile())


@pytest.mark.gpu
def test_each_of_the_best_is_written_once(probe, hard_rank_keys, threads):
    """Few keys are compared in pairs, spread ones ranked in bins, and crowded ones merged."""
    kernel = probe(partial(sort_a_row, threads))
    for n, k in (1, 1), (48, 48), (47, 5), (65, 65), (1000, 1000), (2501, 300), (2501, 2501):
        keys, smem = hard_rank_keys(n), histogram_end(threads) + 2 * KEY_BYTES * n
        source, out = torch.from_numpy(keys.view(np.int64)), torch.zeros(len(keys), n, 2).long()
        out = kernel.run(source, out, n, k, blocks=len(keys), threads=threads, smem=smem)
        out = out.numpy().view(np.uint64)
        np.testing.assert_array_equal(out[:, :k, 0], np.sort(keys)[:, ::-1][:, :k])
        assert out[..., 1].tolist() == [[1] * k + [0] * (n - k)] * len(keys)
