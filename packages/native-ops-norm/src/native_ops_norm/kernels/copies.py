"""Moving a run of elements between global and shared memory in 16-byte accesses, at any alignment.

A copy group of `lanes` threads moves one run, and `lane` is this thread's position in it.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64, Uint32, cute

from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import (
    Words,
    load_global,
    load_input,
    load_shared,
    start_copy,
    start_word_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import compute, larger, select, smaller


@cute.jit
def fetch_aligned(source: Int64, nbytes: Int32, target: Int32, lane: Int32, lanes: Int32) -> Int32:
    at = 16 * lane
    while at < nbytes:
        start_copy(target + at, source + wide(at))
        at += 16 * lanes
    return target


@cute.jit
def fetch(
    source: Int64,
    nbytes: Int32,
    target: Int32,
    lane: Int32,
    lanes: Int32,
    limit: Int64,
    itemsize: int,
) -> Int32:
    """Start the copy, and give the run's address in shared memory, which has the same alignment.

    It copies the whole vectors that the run touches, for which `target` has room. The first starts
    in the same allocation. If the last would pass the tensor's `limit`, it goes element by element.
    """
    skew = Int32(source) & 15
    aligned, end = source - wide(skew), select(nbytes > 0, skew + nbytes, 0)
    whole = select(nbytes > 0, Int32(smaller(limit - aligned, wide(end + 15))) & -16, 0)
    fetch_aligned(aligned, whole, target, lane, lanes)
    at = larger(whole, skew) + itemsize * lane
    while at < end:
        store_shared(target + at, load_input(aligned + wide(at), itemsize), nbytes=itemsize)
        at += itemsize * lanes
    return target + skew


@cute.jit
def start_cut_copy(
    shared: Int32, source: Int64, nbytes: Int32, limit: Int64, itemsize: int
) -> None:
    """Copy the first `nbytes` of an aligned vector, if any. One that would pass the tensor's
    `limit` goes element by element."""
    is_inside = source + 16 <= limit
    start_copy(shared, source, nbytes, is_inside & (nbytes > 0))
    at = select(is_inside, nbytes, 0)
    while at < nbytes:
        store_shared(shared + at, load_global(source + wide(at), itemsize), nbytes=itemsize)
        at += itemsize


def gather(
    source: Int64,
    nbytes: Int32,
    target: Int32,
    lane: Int32,
    lanes: Int32,
    rows: Level,
    itemsize: int,
    width: int,
) -> Int32:
    """As `fetch`, element by element, and to `target` itself whatever the source's alignment.

    The source has rows of `rows.size` elements, which start `rows.first` bytes apart. A thread
    takes `width` neighbours together, of which a row has a whole number.
    """
    count, step = nbytes >> itemsize.bit_length() - 1, width * lanes
    # With more loads in flight, the whole kernel needs more registers.
    unroll = 4 if width == 1 else 1

    def load(index: Int32) -> Words:
        row, column = split_by(rows, index)
        address = source + wide(row) * rows.first + wide(column * itemsize)
        items = [
            load_input(address + k * itemsize, itemsize, index < count)[0] for k in range(width)
        ]
        if itemsize == 2 and width > 1:
            return [low | high << 16 for low, high in zip(items[::2], items[1::2], strict=True)]
        return items

    def copy(first: list[Int32], nothing: Fields) -> Fields:
        indices = [first[0] + k * step for k in range(unroll)]
        for index, words in zip(indices, list(map(load, indices)), strict=True):
            store_shared(target + index * itemsize, words, index < count, width * itemsize)
        return nothing

    sweep(Walk(width * lane, count, unroll * step), copy, ())
    return target


def fetch_strided(
    source: Int64, stride: Int64, target: Int32, columns: Walk, itemsize: int
) -> None:
    """Start copying this thread's `columns` of a row whose elements are `stride` bytes apart."""
    unroll = 8

    def copy(first: list[Int32], nothing: Fields) -> Fields:
        start, at = source + wide(first[0]) * stride, target + first[0] * itemsize
        jump, steps = wide(columns.step) * stride, [k * columns.step for k in range(unroll)]
        moves = [
            (at + step * itemsize, start + k * jump, first[0] + step < columns.stop)
            for k, step in enumerate(steps)
        ]
        if itemsize == 4:
            for move in moves:  # the rest of each line is for the neighbouring blocks
                start_word_copy(*move, fetches_line=True)
        else:  # which is too narrow for an asynchronous copy
            loads = [load_input(address, itemsize, exists) for _, address, exists in moves]
            for (shared, _, exists), words in zip(moves, loads, strict=True):
                store_shared(shared, words, exists, itemsize)
        return nothing

    sweep(columns._replace(step=unroll * columns.step), copy, ())


@cute.jit
def flush(
    source: Int32, nbytes: Int32, target: Int64, lane: Int32, lanes: Int32, itemsize: int
) -> None:
    """Write a run from shared memory, which has room for a word more. The two may differ in
    alignment."""
    head = smaller(Int32(-target) & 15, nbytes)
    body = nbytes - head & -16
    at = head + 16 * lane
    while at < head + body:
        store_global(target + wide(at), load_unaligned(source + at))
        at += 16 * lanes

    ragged = itemsize * lane
    while ragged < nbytes - body:
        at = select(ragged < head, ragged, ragged + body)
        store_global(target + wide(at), load_shared(source + at, itemsize), nbytes=itemsize)
        ragged += itemsize * lanes


@cute.jit
def load_unaligned(address: Int32) -> Words:
    """16 bytes of shared memory. It may read up to a word more on either side."""
    words = [Uint32(0)] * 4
    if address & 15 == 0:
        words = load_shared(address, 16)
    else:
        around = [load_shared((address & -4) + 4 * k, 4)[0] for k in range(5)]
        words = [
            compute("shf.r.wrap.b32", Uint32, *around[k : k + 2], 8 * address) for k in range(4)
        ]
    return words


@cute.jit
def store_between(target: Int64, words: Words, low: Int32, high: Int32, itemsize: int) -> None:
    """Of a vector at an aligned `target`, store the bytes from `low` to below `high`."""
    if (low <= 0) & (high >= 16):
        store_global(target, words)
    else:
        _store_pieces(target, words, low, high, itemsize)


def _store_pieces(target: Int64, words: Words, low: Int32, high: Int32, itemsize: int) -> None:
    """Each in the widest store that fits, since L2 takes as long over a narrow one."""

    def fits(start: int, size: int) -> Boolean:
        return (low <= start) & (high >= start + size)

    for size in (8, 4, 2)[: 3 if itemsize == 2 else 2]:
        for start in range(0, 16, size):
            piece = words[start // 4 : (start + size + 3) // 4]
            is_widest = fits(start, size) & ~fits(start & -2 * size, 2 * size)
            store_global(target + start, [w >> 8 * (start % 4) for w in piece], is_widest, size)
