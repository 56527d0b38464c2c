import operator

import pytest
import torch
from cutlass import Int32, Int64, Uint32

from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.memory import load_input, store_global, wide
from native_cutedsl.ptx import popcount

THREADS = 64
SPREAD = 2**32 + 3  # makes both words of a 64-bit value matter
NETWORKS = (1, 32), (2, 32), (4, 8), (8, 1)  # keys a lane, and lanes a team


def collectives(source, target, n, k):
    x = get(load_input, source + wide(4 * block.thread()), Int32)
    results = [
        *warp.scan(x),
        *warp.scan(x, 8),
        *(warp.reduce(operation, x) for operation in ("add", "min", "max")),
        warp.reduce("max", Uint32(x)),
        warp.butterfly(Int64(x) * SPREAD, operator.add, 4),
        warp.broadcast(Int64(x) * SPREAD, 3, 16),
        popcount(warp.ballot(x > 0) & warp.lanes_below()),
        Int32(warp.any_lane(x == n)),
    ]
    for i, result in enumerate(results):
        put(store_global, target + wide(8 * (i * THREADS + block.thread())), [result], "int64")


def sort_teams(source, target, n, k):
    for i, (held, width) in enumerate(NETWORKS):
        first = wide(8 * held * block.thread())
        keys = [get(load_input, source + first + 8 * slot, Int64) for slot in range(held)]
        address = target + 64 * THREADS * i + first
        put(store_global, address, warp.sort_descending(keys, width), "int64")


@pytest.mark.compiles
@pytest.mark.parametrize("body", [collectives, sort_teams])
def test_compiles(probe, body):
    assert callable(probe(body).compile())


@pytest.mark.gpu
def test_collectives_stay_within_their_teams(probe):
    x = torch.randint(-1000, 1000, (THREADS,))
    x[40] = 5000

    def whole(values, width, join):
        return join(values.view(-1, width), 1).repeat_interleave(width)

    def before(values, width):
        return values.view(-1, width).cumsum(1).flatten() - values

    expected = [
        *(before(x, 32), whole(x, 32, torch.sum), before(x, 8), whole(x, 8, torch.sum)),
        *(whole(x, 32, join) for join in (torch.sum, torch.amin, torch.amax)),
        whole(x & 0xFFFFFFFF, 32, torch.amax),
        whole(x * SPREAD, 4, torch.sum),
        (x * SPREAD)[3::16].repeat_interleave(16),
        before((x > 0).long(), 32),
        whole((x == 5000).long(), 32, torch.amax),
    ]
    out = torch.zeros(len(expected), THREADS, dtype=torch.int64)
    out = probe(collectives).run(x.int(), out, 5000, threads=THREADS)
    torch.testing.assert_close(out, torch.stack(expected), rtol=0, atol=0)


@pytest.mark.gpu
def test_networks_sort(probe):
    kernel, count = probe(sort_teams), 8 * THREADS
    blank = torch.zeros(len(NETWORKS), count, dtype=torch.int64)
    spread, tied = torch.randint(-(2**62), 2**62, (count,)), torch.randint(-2, 2, (count,))
    for x in spread, tied, torch.arange(count):
        out = kernel.run(x, blank, threads=THREADS)
        for plane, (held, width) in zip(out, NETWORKS, strict=True):
            teams = x[: held * THREADS].view(-1, held * width)
            assert torch.equal(plane[: held * THREADS], teams.sort(descending=True)[0].flatten())


def test_butterfly_offsets():
    assert warp.butterfly_offsets(8) == [4, 2, 1]
    assert warp.butterfly_offsets(8, ascending=True) == [1, 2, 4]
    assert warp.butterfly_offsets(1) == []
    for width in (0, -4, 6):
        with pytest.raises(ValueError, match="power of two"):
            warp.butterfly_offsets(width)
