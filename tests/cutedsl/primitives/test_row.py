from functools import partial

import pytest
import torch
from cutlass import Int32, Int64, const_expr, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.memory import (
    add_global,
    load_shared,
    shared_base,
    store_global,
    wide,
)
from native_cutedsl.primitives.row import RowWalk, stage
from native_cutedsl.ptx import count_if

ROWS = 16  # row b starts at element b, so every alignment occurs
LENGTHS = 0, 1, 3, 15, 16, 17, 30, 47, 2100
MARGIN = 32
# The dtype, the type of the length, and the elements from one to the next.
WALKS = [("int8", Int32, 1), ("bfloat16", Int64, 1), ("float64", Int32, 3)]


def record(target, values, first, valid, state):
    """An element's 16 bytes hold its value and its visits. `state` counts a lane's elements."""
    (seen,) = state
    for i, value in enumerate(values):
        address = target + 16 * Int64(first + i)
        put(store_global, address, [value], "float64", valid)
        add_global(address + 8, 1, valid)
        seen = count_if(seen, valid)
    return [seen]


@cute.jit
def walk(dtype, length, step, source, target, n, k):
    size, lane = ITEMSIZE[dtype], warp.lane()
    stride = Int64(step * size) if const_expr(step > 1) else None
    row = RowWalk.at(source + wide(block.index() * size), length(n), dtype, stride)
    plane = target + wide(16 * block.index() * (n + MARGIN))
    visit, state = partial(record, plane), [Int32(0)]
    for first in range(0, row.vectors, 2 * warp.SIZE):
        vectors, loads = [first + lane, first + warp.SIZE + lane], (row.vectors - first + 31) >> 5
        state = row.visit_vectors(vectors, loads, row.values, visit, state)
    index = row.ragged_index(lane)
    value = row.value(row.load_element(index, index < row.n))
    state = visit([value], index, lane < row.ragged_count(), state)
    add_global(plane + wide(16 * (n + MARGIN) - 8), state[0])


@cute.jit
def copy_through_a_stage(source, target, n, k):
    staged = stage(source + wide(block.index()), n, shared_base() + 16, 64)
    for at in range(block.thread(), n, 64):
        words = load_shared(staged + at, 1)
        store_global(target + wide(block.index() * (n + MARGIN) + at), words, nbytes=1)


@pytest.mark.compiles
@pytest.mark.parametrize("body", [*(partial(walk, *case) for case in WALKS), copy_through_a_stage])
def test_compiles(probe, body):
    assert callable(probe(body).compile())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, length, step", WALKS)
def test_each_element_is_visited_once_with_its_index(probe, dtype, length, step):
    kernel = probe(partial(walk, dtype, length, step))
    for n in LENGTHS:
        x = (torch.rand(ROWS + n * step, dtype=torch.float64) * 250 - 125).to(getattr(torch, dtype))
        out = kernel.run(x, torch.zeros(ROWS, n + MARGIN, 2, dtype=torch.int64), n, blocks=ROWS)
        values, visits = out.view(torch.float64)[:, :n, 0], out[..., 1]
        assert torch.equal(values, x.as_strided((ROWS, n), (1, step)).double()), n
        assert visits.tolist() == [[1] * n + [0] * (MARGIN - 1) + [n]] * ROWS, n


@pytest.mark.gpu
def test_a_stage_holds_any_stretch_of_bytes(probe):
    kernel = probe(copy_through_a_stage)
    for n in LENGTHS:
        x = torch.randint(1, 256, (ROWS + n,), dtype=torch.uint8)
        out = torch.zeros(ROWS, n + MARGIN, dtype=torch.uint8)
        out = kernel.run(x, out, n, blocks=ROWS, threads=64, smem=16 + n + 15)
        assert torch.equal(out[:, :n], x.as_strided((ROWS, n), (1, 1))), n
