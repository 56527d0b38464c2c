"""The accumulator mixes types and widths: a maximum, a 64-bit sum and a count."""

import math
from functools import partial

import pytest
import torch
from cutlass import Float32, Int32, Int64

from native_cutedsl.primitives import block, cluster, warp
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.joins import Joiner, Slots, tree
from native_cutedsl.primitives.memory import load_input, shared_base, store_global, wide
from native_cutedsl.primitives.order import maximum

JOINER = Joiner(
    (Float32, Int64, Int32),
    lambda: (-math.inf, 0, 0),
    lambda a, b: (maximum(a[0], b[0]), a[1] + b[1], a[2] + b[2]),
)
THREADS, SLOTS = 128, 256
SMEM = SLOTS * JOINER.nbytes


def read(source, place):
    """A thread's two accumulators."""
    at = [source + wide(32 * place + 16 * i) for i in range(2)]
    return [(get(load_input, a, Float32), get(load_input, a + 8, Int64), Int32(1)) for a in at]


def write(target, place, accs):
    put(store_global, target + wide(48 * place), [x for acc in accs for x in acc], "float64")


def over_lanes(source, target, n, k):
    write(target, block.thread(), JOINER.over_lanes(read(source, block.thread()), n))


def over_slices(source, target, n, k):
    accs, slots = read(source, block.thread()), Slots(shared_base(), SLOTS)
    write(target, block.thread(), JOINER.over_slices(accs, n, THREADS, slots))


def over_block(source, target, n, k):
    a, b = JOINER.over_lanes(read(source, block.thread()), warp.SIZE)
    a = JOINER.over_block(a, n, Slots(shared_base(), SLOTS // 2))
    b = JOINER.over_block(b, n, Slots(shared_base() + SMEM // 2, SLOTS // 2), everywhere=True)
    write(target, block.thread(), [a, b])


def over_cluster(source, target, n, k):
    place = cluster.rank() * n * warp.SIZE + block.thread()
    cluster.announce()
    a, b = JOINER.over_lanes(read(source, place), warp.SIZE)
    a = JOINER.over_cluster(a, n, k, Slots(shared_base(), SLOTS // 2))
    cluster.announce()
    b = JOINER.over_cluster(b, n, k, Slots(shared_base() + SMEM // 2, SLOTS // 2), everywhere=True)
    write(target, place, [a, b])


def launch(kernel, count, n, k=0, nan=False, **shape):
    """The fields that `count` threads held, and those that they wrote, as [thread, acc, field]."""
    peaks, terms = -1 - torch.rand(count, 2), torch.randint(-(2**40), 2**40, (count, 2))
    if nan:
        peaks[-1] = math.nan
    source = torch.stack([peaks.view(torch.int32).long(), terms], -1)
    held = torch.stack([peaks.double(), terms.double(), torch.ones(count, 2).double()], -1)
    return held, kernel.run(source, torch.zeros_like(held), n, k, smem=SMEM, **shape)


def assert_joined(actual, held):
    """`actual` holds the join along the first dim of `held`."""
    joined = torch.cat([held[..., :1].amax(0), held[..., 1:].sum(0)], -1)
    torch.testing.assert_close(actual, joined.expand_as(actual), rtol=0, atol=0, equal_nan=True)


def test_a_tree_keeps_the_order_and_is_shallow():
    assert tree(lambda a, b: f"({a}{b})", "abcde") == "(((ab)c)(de))"


@pytest.mark.compiles
@pytest.mark.parametrize("body", [over_lanes, over_slices, over_block, over_cluster])
def test_compiles(probe, body):
    assert callable(probe(body, clustered=body is over_cluster).compile())


@pytest.mark.gpu
def test_every_lane_gets_the_join_of_its_team(probe):
    kernel = probe(over_lanes)
    for lanes, team in (1, 1), (2, 2), (5, 8), (32, 32), (128, 32):
        held, out = launch(kernel, THREADS, lanes, nan=True, threads=THREADS)
        for actual, fields in zip(out.split(team), held.split(team), strict=True):
            assert_joined(actual, fields)


@pytest.mark.gpu
def test_the_first_slice_gets_the_join_of_each_column(probe):
    kernel = probe(over_slices)
    for width in 1, 8, 64, THREADS:
        held, out = launch(kernel, THREADS, width, nan=width > 1, threads=THREADS)
        assert_joined(out[:width], held.unflatten(0, (-1, width)))


@pytest.mark.gpu
def test_a_block_joins_for_its_first_thread_or_for_all(probe):
    kernel = probe(over_block)
    for warps, nan in (1, False), (3, False), (3, True), (8, False):
        held, out = launch(kernel, 32 * warps, warps, nan=nan, threads=32 * warps)
        assert_joined(out[0, 0], held[:, 0])
        assert_joined(out[:, 1], held[:, 1])


@pytest.mark.gpu
def test_a_cluster_joins_for_its_first_thread_or_for_all(probe):
    run = partial(launch, probe(over_cluster, clustered=True))
    for warps, blocks, nan in (1, 2, False), (3, 4, True), (5, 8, False):
        held, out = run(32 * warps * blocks, warps, blocks, nan, threads=32 * warps, cluster=blocks)
        assert_joined(out[0, 0], held[:, 0])
        assert_joined(out[:, 1], held[:, 1])
