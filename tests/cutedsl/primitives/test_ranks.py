import math
from functools import partial

import pytest
import torch
from cutlass import Int64, const_expr, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import warp
from native_cutedsl.primitives.memory import store_global, wide
from native_cutedsl.primitives.ranks import RankedRow
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.ptx import split

pytestmark = pytest.mark.parametrize(
    "dtype, largest, step", [("bfloat16", True, 1), ("float32", False, 2)]
)


def record(row, target, rank_keys, first, valid):
    """An element's 16 bytes hold its rank key, and the bits and the index got back from it."""
    for i, rank_key in enumerate(rank_keys):
        key, index = row.key_and_index(rank_key)
        words = [*split(rank_key), row.bits(key, index, valid), index]
        store_global(target + wide(16 * (first + i)), words, valid)


@cute.jit
def rank_a_row(dtype, largest, step, source, target, n, k):
    stride = Int64(step * ITEMSIZE[dtype]) if const_expr(step > 1) else None
    row = RankedRow.of(RowWalk.at(source + ITEMSIZE[dtype], n, dtype, stride), largest)
    for vector in range(warp.lane(), row.vectors, warp.SIZE):
        keys, first = row.keys(row.load_vector(vector)), row.first_index(vector)
        record(row, target, row.rank_keys(keys, first), first, vector < row.vectors)
    key, index, exists = row.load_ragged(warp.lane())
    record(row, target, [row.rank_key(key, index)], index, exists)


@pytest.mark.compiles
def test_compiles(probe, dtype, largest, step):
    assert callable(probe(partial(rank_a_row, dtype, largest, step)).compile())


@pytest.mark.gpu
def test_rank_keys_sort_stably_and_give_back_the_element(probe, dtype, largest, step):
    kernel = probe(partial(rank_a_row, dtype, largest, step))
    integer = torch.int16 if dtype == "bfloat16" else torch.int32
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, 1.5, -1.5], dtype=getattr(torch, dtype))
    nans = torch.tensor([-1, -3, torch.iinfo(integer).max - 2], dtype=integer)
    patterns = torch.cat([special.view(integer), nans])
    for n in 1, 5, 1023, 1024, 1027:
        memory = patterns[torch.randint(len(patterns), (1 + n * step,))]
        bits = memory[1::step]
        out = kernel.run(memory, torch.zeros(n, 4, dtype=torch.int32), n)
        rank_keys = out.view(torch.int64)[:, 0]
        assert len(rank_keys.unique()) == n and rank_keys.all()
        order = (rank_keys ^ -(2**63)).argsort(descending=True)  # as unsigned numbers
        assert torch.equal(order, bits.view(special.dtype).sort(stable=True, descending=largest)[1])
        assert torch.equal(out[:, 2].to(integer), bits)
        assert out[:, 3].tolist() == list(range(n))
