from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from cutlass import Int32, Int64, cute

from native_cutedsl.device import describe
from native_cutedsl.launch import CUstream, compile_kernel, scalar_arguments
from native_cutedsl.primitives.memory import add_global, store_global, wide
from native_cutedsl.primitives.merge import GridSort
from native_cutedsl.primitives.sizes import RUN_KEYS
from native_cutedsl.ptx import split


class Buffers(NamedTuple):
    keys: Int64
    out: Int64
    pitch: Int64


def keys_of(buffers, row):
    return buffers.keys + wide(row) * buffers.pitch


def writer_of(buffers, row):
    return partial(record, buffers.out + wide(row) * buffers.pitch)


def record(target, rank, key, where):
    """A rank's 16 bytes hold its key, and how often it was written."""
    store_global(target + wide(16 * rank), split(key), where)
    add_global(target + wide(16 * rank + 8), 1, where)


@cute.jit
def sort_rows(keys: Int64, out: Int64, rows: Int32, n: Int32, stream: CUstream):
    sort = GridSort(keys_of, writer_of, overlap=False)
    sort.launch(Buffers(keys, out, wide(16 * n)), rows, n, stream)


def compiled(arch):
    return compile_kernel(sort_rows, *scalar_arguments(sort_rows), arch=arch)


@pytest.mark.compiles
def test_compiles():
    assert callable(compiled("sm_80"))


@pytest.mark.gpu
def test_any_number_of_runs_is_sorted(hard_rank_keys):
    sort = compiled(describe(0).arch)
    for n in 1, RUN_KEYS, RUN_KEYS + 1, 2 * RUN_KEYS, 3 * RUN_KEYS - 5, 8 * RUN_KEYS + 3:
        keys = hard_rank_keys(n)
        room = torch.from_numpy(np.hstack([keys, np.zeros_like(keys)]).view(np.int64)).cuda()
        out = torch.zeros(len(keys), n, 2, dtype=torch.int64).cuda()
        sort(room.data_ptr(), out.data_ptr(), len(keys), n, torch.cuda.current_stream().cuda_stream)
        out = out.cpu().numpy().view(np.uint64)
        np.testing.assert_array_equal(out[..., 0], np.sort(keys)[:, ::-1])
        assert (out[..., 1] == 1).all()
