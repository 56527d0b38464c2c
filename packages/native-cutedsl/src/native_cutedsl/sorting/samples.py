"""Splitters, which cut a row's rank keys into buckets of about the same size, whatever the data.

They are drawn from a sorted sample. Rank keys are distinct, so a run of ties is cut like any other.
Bucket b has the keys from splitter b up to, but without, splitter b + 1. A poor sample costs time,
and cannot change a result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Where,
    Words,
    await_copies,
    load_global,
    load_shared,
    start_cached_copy,
    wide,
)
from native_cutedsl.primitives.sizes import KEY_BYTES
from native_cutedsl.primitives.sort import WriteRanked, store_key
from native_cutedsl.ptx import compute, count_if, join, leading_zeros
from native_cutedsl.sorting.refining import RefiningSorter
from native_cutedsl.sorting.spec import SAMPLE_THREADS
from native_cutedsl.sorting.teams import Row, load_element

RankKey = Callable[[Words, Int32], Uint64]
"""`rank_key(element, index)`"""

_UNROLL = 4


def _sampled_index(number: Int32, length: Int32, sample_bits: Int32) -> Int32:
    """One index in each of the row's equal parts. A hash chooses it, since data may be periodic."""
    noise = Uint32(number) * Uint32(0x9E3779B1)
    noise = (noise ^ noise >> 15) * Uint32(0x85EBCA77)
    start = Int32(wide(number) * wide(length) >> wide(sample_bits))
    return start + compute("mul.hi.u32", Int32, noise, length >> sample_bits)


def draw_sample(row: Row, dtype: str, rank_key: RankKey, sample_bits: Int32) -> RefiningSorter:
    """Put `2 ** sample_bits` of a longer row's rank keys into shared memory. One barrier."""
    sorter = RefiningSorter.at_start(SAMPLE_THREADS, Int32(1) << sample_bits)
    sorter.histogram.clear()

    def draw(first: list[Int32], nothing: Fields) -> Fields:
        numbers = [first[0] + k * SAMPLE_THREADS for k in range(_UNROLL)]
        wanted = [number < sorter.count for number in numbers]
        indices = [_sampled_index(number, row.length, sample_bits) for number in numbers]
        elements = list(map(partial(load_element, row, dtype), indices, wanted))
        for number, index, element, where in zip(numbers, indices, elements, wanted, strict=True):
            store_key(sorter.keys, number, rank_key(element, index), where)
        return nothing

    sweep(Walk(block.thread(), sorter.count, Int32(_UNROLL * SAMPLE_THREADS)), draw, ())
    block.sync()
    return sorter


def sort_sample(sorter: RefiningSorter, first: Int32, last: Int32, write: WriteRanked) -> None:
    """`write` gets the keys at the positions from `first` to `last` in rising order, and maybe
    more."""
    top = sorter.count - 1

    def rising(rank: Int32, key: Uint64, where: Boolean) -> None:
        write(top - rank, key, where)

    replace(sorter, skip=top - last).write_best(sorter.count - first, *sorter.bounds(), rising)


def load_splitter(splitters: Int64, number: Int32, where: Where = None) -> Uint64:
    return join(*load_global(splitters + KEY_BYTES * wide(number), KEY_BYTES, where))


def plant_tree(tree: Int32, splitters: Int64, bucket_bits: Int32, threads: int) -> None:
    """Copy the splitters to `KEY_BYTES << bucket_bits` bytes of shared memory. A barrier follows.

    They lie level by level, as in a heap, which spreads a warp's probes over the banks.
    """
    buckets = Int32(1) << bucket_bits

    def plant(numbers: list[Int32], nothing: Fields) -> Fields:
        (number,) = numbers
        node = (buckets + number) >> (32 - leading_zeros(number & -number))
        source = splitters + KEY_BYTES * wide(number)
        start_cached_copy(tree + KEY_BYTES * node, source, size=KEY_BYTES)
        return nothing

    sweep(Walk(block.thread() + 1, buckets, Int32(threads)), plant, ())
    await_copies()
    block.sync()


@cute.jit
def buckets_of(keys: list[Uint64], tree: Int32, bucket_bits: Int32) -> list[Int32]:
    """Search the tree for all of `keys` at once."""
    nodes = [tree + KEY_BYTES] * len(keys)
    for _ in cutlass.range(bucket_bits, unroll=1):
        nodes = _descend(nodes, keys, tree)
    return [node - (tree + (KEY_BYTES << bucket_bits)) >> 3 for node in nodes]


def _descend(nodes: list[Int32], keys: list[Uint64], tree: Int32) -> list[Int32]:
    """A node is known by its address, so that a step takes five instructions."""
    splitters = [join(*load_shared(node, KEY_BYTES)) for node in nodes]
    return [
        count_if(2 * node - tree, key >= splitter, KEY_BYTES)
        for node, key, splitter in zip(nodes, keys, splitters, strict=True)
    ]
