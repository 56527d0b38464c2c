"""What the launches of `bracket` share: a search's scratch, and reading the keys listed there.

A *search* is for one result: one rank of a row, or two neighbouring ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from native_cutedsl.primitives import warp
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import key_of, words_of
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import Words, load_global, wide
from native_cutedsl.primitives.sizes import KEY_BYTES, Level
from native_cutedsl.ptx import compute, join, leading_zeros, select, split
from native_cutedsl.sorting.samples import load_splitter
from native_cutedsl.sorting.spec import Rows
from native_cutedsl.sorting.teams import Row, load_element
from native_ops_sort.kernels.ranks import Job, Targets, target_ranks
from native_ops_sort.spec import (
    BRACKET_BUCKETS,
    BRACKET_HEADER_BYTES,
    BRACKET_THREADS,
    WARP_TILE,
    BracketGrid,
    Mode,
)

# A search's header, in bytes. The tallies count the keys below the bracket and the NaNs, and then
# hold the first NaN's inverted index.
TOTALS = 0
TALLIES = TOTALS + 4 * BRACKET_BUCKETS
SPLITTERS = TALLIES + 16

_UNROLL = 4


class BracketJob(NamedTuple):
    common: Job
    scratch: Any
    rows: Rows
    grid: BracketGrid
    levels: tuple[Level, ...]
    first_row: Any
    """The launch takes `rows.count` of the call's rows, from this one on."""
    first_query: Any
    queries: Any
    """The launch answers this many of the request's queries."""
    stage: Any
    """An int64 is found by its high word in stage 0, and then by its low word."""


class Search(NamedTuple):
    row: Row
    query: Int32
    scratch: Int64
    """Its header, the finalists, and then for each block its offsets and its warps' lists."""
    high_word: Uint32
    """What stage 0 has found."""
    stage: Int32


def high_word_address(scratch: Int64) -> Int64:
    return scratch + BRACKET_HEADER_BYTES - 4


def finalists(search: Search) -> Int64:
    return search.scratch + BRACKET_HEADER_BYTES


def block_area(job: BracketJob, search: Search, split_index: Int32) -> Int64:
    """For each bucket, how many of its keys earlier blocks have. The warps' lists follow."""
    after_finalists = finalists(search) + KEY_BYTES * wide(job.grid.finalists)
    return after_finalists + wide(split_index) * wide(job.grid.block_bytes)


def warp_list(job: BracketJob, search: Search, split_index: Int32, own: Int32) -> Int64:
    """The address of a warp's candidates. Their number lies in the 8 bytes before."""
    lists = block_area(job, search, split_index) + 4 * BRACKET_BUCKETS + KEY_BYTES
    return lists + KEY_BYTES * wide(own * (job.grid.candidates + 1))


def rank_key(search: Search, dtype: str, element: Words, index: Int32, offset: int = 0) -> Uint64:
    """For the element at `index + offset`. It rises with the element's rank, and is neither 0 nor
    the largest `Uint64`.

    For an int64, two bits at the top say whether its high word is below, at or above the one found.
    """
    shift, words = leading_zeros(search.row.length), words_of(key_of(element, dtype))
    if dtype != "int64":
        low = (index << shift) + 1
        return join(
            compute("mad.lo.s32", Int32, 1 << shift, offset, low) if offset else low, words[0]
        )
    (low, high), index = words, index + offset
    side = Uint32(high >= search.high_word) + Uint32(high > search.high_word)
    word = select(search.stage == 0, high, select(side == 1, low, 0))
    return (
        join(word << 30 | Uint32(index << shift - 2), side * Uint32(search.stage << 30) | word >> 2)
        + 1
    )


def index_of(search: Search, dtype: str, key: Uint64) -> Int32:
    low = split(key - 1)[0] << (2 if dtype == "int64" else 0)
    return Int32(low >> Uint32(leading_zeros(search.row.length)))


class KeyList(NamedTuple):
    """`count` keys at `address`. If they did not fit there, they are read from the row again: from
    `first` on, a tile in every `pitch` elements."""

    address: Int64
    count: Int32
    did_fit: Boolean
    first: Int32
    pitch: Int32


def warp_keys(
    job: BracketJob, search: Search, split_index: Int32, own: Int32, count: Int32
) -> KeyList:
    warps = BRACKET_THREADS // warp.SIZE
    first, pitch = (split_index * warps + own) * WARP_TILE, job.grid.splits * warps * WARP_TILE
    did_fit, address = count <= job.grid.candidates, warp_list(job, search, split_index, own)
    return KeyList(
        address, select(did_fit, count, job.grid.tiles * WARP_TILE), did_fit, first, pitch
    )


def sweep_keys(
    search: Search,
    dtype: str,
    keys: KeyList,
    lane: Int32,
    lanes: int,
    visit: Callable[[list[Uint64], list[Boolean], Fields], Fields],
    state: Fields,
) -> Fields:
    def in_list(first: list[Int32], state: Fields) -> Fields:
        address, left = keys.address + KEY_BYTES * wide(first[0]), keys.count - first[0]
        offsets = range(0, _UNROLL * lanes, lanes)
        loads = [load_global(address + KEY_BYTES * at, KEY_BYTES, at < left) for at in offsets]
        return visit([join(*words) for words in loads], [at < left for at in offsets], state)

    def in_row(first: list[Int32], state: Fields) -> Fields:
        positions = [first[0] + k * lanes for k in range(_UNROLL)]
        tile_bits = WARP_TILE.bit_length() - 1
        indices = [
            keys.first + (p >> tile_bits) * keys.pitch + (p & WARP_TILE - 1) for p in positions
        ]
        exist = [index < search.row.length for index in indices]
        elements = list(map(partial(load_element, search.row, dtype), indices, exist))
        return visit(list(map(partial(rank_key, search, dtype), elements, indices)), exist, state)

    for read, applies in (in_list, keys.did_fit), (in_row, ~keys.did_fit):
        state = sweep(
            Walk(lane, select(applies, keys.count, 0), Int32(_UNROLL * lanes)), read, state
        )
    return state


class Bucket(NamedTuple):
    """The keys from `bottom` up to, but without, `top`: those of the bucket that has the rank, or
    all of the row's if the bracket has missed it or the finalists do not fit."""

    targets: Targets
    first_nan: Int32
    """The index of the element that is sought, if that is the row's first NaN. Else -1."""
    is_listed: Boolean
    number: Int32
    bottom: Uint64
    top: Uint64
    count: Int32
    rank: Int32
    """Among these keys."""


def find_bucket(job: BracketJob, search: Search, mode: Mode) -> Bucket:
    """Each warp does this by itself, from the totals of all blocks."""
    n, each = search.row.length, BRACKET_BUCKETS // warp.SIZE
    counts = list(map(Int32, load_global(search.scratch + TOTALS + 16 * wide(warp.lane()), 16)))
    below, nans, first_nan, _ = map(Int32, load_global(search.scratch + TALLIES, 16))
    targets = target_ranks(job.common, mode, n, nans, search.query)
    rank = targets.ranks[0]

    own = [Int32(0)] * 3
    starts = accumulate(counts, initial=below + warp.scan(sum(counts))[0])
    for k, (count, start) in enumerate(zip(counts, starts, strict=False)):
        here, found = Uint32(rank - start) < Uint32(count), (each * warp.lane() + k, count, start)
        own = [select(here, new, old) for new, old in zip(found, own, strict=True)]
    number, count, start = (warp.reduce("max", value) for value in own)

    is_listed = (count > 0) & (count <= job.grid.finalists)
    bottom, top = (load_splitter(search.scratch + SPLITTERS, number + k, is_listed) for k in (0, 1))
    return Bucket(
        targets,
        select(rank == n - nans, ~first_nan, -1),
        is_listed,
        number,
        bottom,
        select(is_listed, top, 2**64 - 1),
        select(is_listed, count, n),
        select(is_listed, rank - start, rank),
    )
