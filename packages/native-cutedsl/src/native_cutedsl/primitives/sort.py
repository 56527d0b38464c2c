"""A block sorts rank keys that lie in shared memory, and hands on the best k.

Keys are often spread fairly evenly between their bounds, above all after a selection. So one
counting sort nearly orders them, and each key then counts the better ones in its own small bin.
A merge sort takes over when a bin is crowded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import cutlass
from cutlass import Boolean, Int32, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Binning, Histogram, Window
from native_cutedsl.primitives.memory import (
    Where,
    fetch_add_shared,
    increment_shared,
    load_shared,
    store_shared,
)
from native_cutedsl.primitives.sizes import KEY_BYTES, MERGE_SLICE

WriteRanked = Callable[[Int32, Uint64, Boolean], None]
"""`write(rank, key, where)`: true in `where` once for each rank, in any thread and order."""


def load_key(keys: Int32, position: Int32, where: Where = None) -> Uint64:
    """A skipped load gives 0, which is below every key."""
    return ptx.join(*load_shared(keys + KEY_BYTES * position, KEY_BYTES, where))


def store_key(keys: Int32, position: Int32, key: Uint64, where: Where = None) -> None:
    store_shared(keys + KEY_BYTES * position, ptx.split(key), where)


@cute.jit
def merge_slice(keys: Int32, middle: Int32, end: Int32, first: Int32, out: Int32) -> None:
    """Write positions `first` to `first + MERGE_SLICE` of the merge of two descending runs, which
    are `keys[:middle]` and `keys[middle:end]`."""
    left, high = ptx.larger(first - (end - middle), 0), ptx.smaller(first, middle)
    while left < high:  # how many of the first `first` come from the left run
        probe = (left + high) >> 1
        wins = load_key(keys, probe) > load_key(keys, middle + first - 1 - probe)
        left, high = ptx.select(wins, probe + 1, left), ptx.select(wins, high, probe)
    right = middle + first - left
    a, b = load_key(keys, left, left < middle), load_key(keys, right, right < end)
    for step in cutlass.range_constexpr(MERGE_SLICE):
        wins = a > b
        store_key(out, first + step, ptx.select(wins, a, b), first + step < end)
        left, right = left + Int32(wins), right + 1 - Int32(wins)
        position = ptx.select(wins, left, right)
        following = load_key(keys, position, position < ptx.select(wins, middle, end))
        a, b = ptx.select(wins, following, a), ptx.select(wins, b, following)


def _sort_slice(keys: Int32, first: Int32, count: Int32) -> None:
    positions = [first + i for i in range(MERGE_SLICE)]
    items = [load_key(keys, position, position < count) for position in positions]
    for phase in range(MERGE_SLICE):  # odd-even transposition
        for i in range(phase % 2, MERGE_SLICE - 1, 2):
            warp.order_pair(items, i, i + 1)
    for position, key in zip(positions, items, strict=True):
        store_key(keys, position, key, position < count)


@dataclass(frozen=True)
class Sorter:
    """`count` keys at `keys`, with as much room at `spare`. The histogram starts cleared."""

    histogram: Histogram
    keys: Int32
    spare: Int32
    count: Int32
    skip: Int32 | int = 0
    """So many of the best are not wanted, and need not be written."""
    crowd: int = 64
    """Beyond this many keys in a bin, comparing all pairs costs more than `write_crowded`."""

    @cute.jit
    def bounds(self) -> tuple[Uint64, Uint64]:
        """Rank keys that none of the keys is below, and above."""
        low, high = Uint32(0xFFFFFFFF), Uint32(0)
        for position in range(block.thread(), self.count, self.histogram.threads):
            key = ptx.split(load_key(self.keys, position))[1]
            low, high = ptx.smaller(low, key), ptx.larger(high, key)
        low, high = self.histogram.reduce(["min", "max"], [low, high])
        return ptx.join(0, low), ptx.join(-1, high)

    @cute.jit
    def write_best(self, k: Int32, bottom: Uint64, top: Uint64, write: WriteRanked) -> None:
        """Write the best `k` of at least as many keys, which all lie from `bottom` to `top`."""
        if self.count <= max(self.histogram.threads // 4, 48):
            self.rank_all_pairs(k, write)
        else:
            self.write_by_bins(Window.over(bottom, top, self.histogram.bins), k, write)

    @cute.jit
    def write_by_bins(self, window: Binning, k: Int32, write: WriteRanked) -> None:
        if self.count_bins(window, k):
            self.write_crowded(window, k, write)
        else:
            self.rank_in_bins(window, k, write)

    def write_crowded(self, window: Binning, k: Int32, write: WriteRanked) -> None:
        self.merge_sort(k, write)

    @cute.jit
    def rank_all_pairs(self, k: Int32, write: WriteRanked) -> None:
        """For few keys: a team of lanes compares each with all the others."""
        threads = self.histogram.threads
        lanes = min(max(threads // 64, 1), 4)
        lane, team = block.thread() & (lanes - 1), block.thread() >> (lanes.bit_length() - 1)
        for first in range(block.warp_index() * (warp.SIZE // lanes), self.count, threads // lanes):
            position = first + (team & (warp.SIZE // lanes - 1))
            key = load_key(self.keys, position, position < self.count)
            rank = self.count_better(self.keys, 4 * lane, self.count, 4 * lanes, key)
            rank = warp.butterfly(rank, Int32.__add__, lanes)
            write(rank, key, (lane == 0) & (rank < k))  # a missing key ranks below all

    @cute.jit
    def count_bins(self, window: Binning, k: Int32) -> Boolean:
        """Leave each bin's first position in the histogram. True if one that matters is crowded."""
        histogram = self.histogram
        for position in range(block.thread(), self.count, histogram.threads):
            increment_shared(histogram.address(window.bin(load_key(self.keys, position))))
        block.sync()
        counts = histogram.load_own()
        starts, _ = histogram.starts(counts)
        histogram.store_own(starts)
        matter = (starts[0] < k) & (starts[-1] + counts[-1] > self.skip)
        crowded = matter & (reduce(ptx.larger, counts) > self.crowd)
        return block.sync_any(crowded)

    @cute.jit
    def place(self, window: Binning) -> None:
        """Copy the keys to `spare`, bin by bin. Each bin then holds its end."""
        histogram = self.histogram
        for position in range(block.thread(), self.count, histogram.threads):
            key = load_key(self.keys, position)
            store_key(self.spare, fetch_add_shared(histogram.address(window.bin(key)), 1), key)
        block.sync()

    @cute.jit
    def rank_in_bins(self, window: Binning, k: Int32, write: WriteRanked) -> None:
        histogram = self.histogram
        self.place(window)
        first = block.thread() + max(self.skip - self.crowd, 0)
        for position in range(first, ptx.smaller(self.count, k + self.crowd), histogram.threads):
            key = load_key(self.spare, position)
            bin = window.bin(key)
            start = Int32(load_shared(histogram.address(bin - 1), 4, bin > 0)[0])
            end = Int32(load_shared(histogram.address(bin), 4)[0])
            if (start < k) & (Uint32(end - 1) >= Uint32(self.skip)):
                rank = start + self.count_better(self.spare, start, end, 4, key)
                write(rank, key, rank < k)

    @cute.jit
    def count_better(self, keys: Int32, start: Int32, end: Int32, step: int, key: Uint64) -> Int32:
        """Among four keys at every `step`. None from `end` on is better, so only the very last
        keys need a test."""
        better, position = Int32(0), start
        for first in cutlass.range(start, ptx.smaller(end, self.count - 3), step, unroll=1):
            better = _add_better(better, [load_key(keys, first + i) for i in range(4)], key)
            position = first + step
        if position < end:
            last = [load_key(keys, position + i, position + i < end) for i in range(3)]
            better = _add_better(better, last, key)
        return better

    @cute.jit
    def merge_sort(self, k: Int32, write: WriteRanked) -> None:
        threads, count = self.histogram.threads, self.count
        for first in range(block.thread() * MERGE_SLICE, count, threads * MERGE_SLICE):
            _sort_slice(self.keys, first, count)
        block.sync()
        source, target = self.keys, self.spare
        slices = Int32(1)  # in a sorted run
        while slices * MERGE_SLICE < count:
            run = slices * MERGE_SLICE
            number = block.thread()
            while number * MERGE_SLICE < count:
                start = (number & -2 * slices) * MERGE_SLICE
                middle, end = ptx.smaller(run, count - start), ptx.smaller(2 * run, count - start)
                offset = KEY_BYTES * start
                first = number * MERGE_SLICE - start
                merge_slice(source + offset, middle, end, first, target + offset)
                number += threads
            block.sync()
            source, target = target, source
            slices *= 2
        for rank in range(block.thread(), k, threads):
            write(rank, load_key(source, rank), Boolean(True))


def _add_better(count: Int32, others: list[Uint64], key: Uint64) -> Int32:
    return reduce(ptx.count_if, [other > key for other in others], count)
