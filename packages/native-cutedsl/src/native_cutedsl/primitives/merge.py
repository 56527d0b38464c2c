"""Sort rows of rank keys that lie in global memory, best first, however long they are.

Blocks sort runs, and each later launch merges pairs of runs into the other half of a row's room.
Whichever launch makes a single run writes the results instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.memory import (
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
)
from native_cutedsl.primitives.sizes import (
    KEY_BYTES,
    MERGE_SLICE,
    RUN_KEYS,
    RUN_THREADS,
    histogram_end,
)
from native_cutedsl.primitives.sort import Sorter, WriteRanked, load_key, merge_slice, store_key

OpArguments = Any
"""A CuTe number, or a tuple or frozen dataclass of them."""

_MERGE_THREADS = 256
_TILE = _MERGE_THREADS * MERGE_SLICE  # divides RUN_KEYS, so a tile lies in one pair of runs


def _load(keys: Int64, position: Int32, where: Boolean) -> Uint64:
    return ptx.join(*load_global(keys + KEY_BYTES * Int64(position), KEY_BYTES, where))


@cute.jit
def _taken_from_left(keys: Int64, middle: Int32, end: Int32, count: Int32) -> Int32:
    """How many of the best `count` of two runs are in the first. A warp probes 32 positions a
    step."""
    low, high = ptx.larger(count - (end - middle), 0), ptx.smaller(count, middle)
    while low < high:
        step = (high - low + warp.SIZE - 1) >> 5
        probe = low + warp.lane() * step
        inside = probe < high
        wins = _load(keys, probe, inside) > _load(keys, middle + (count - 1 - probe), inside)
        winners = ptx.popcount(warp.ballot(wins))
        high = ptx.smaller(low + winners * step, high)
        low = ptx.larger(low + (winners - 1) * step + 1, low)
    return low


class GridSort:
    """`arguments` are the op's own run-time values, which the kernels hand to its two functions.

    `keys(arguments, row)` is the address of a row's keys, which the sort overwrites. More than
    `RUN_KEYS` of them need as much room again after them. `writer(arguments, row)` gives what
    writes the row's results. Both may run before the previous launch has ended, so they read
    nothing that it writes. With `overlap`, that launch calls `block.follow_previous_launch` too.
    """

    def __init__(
        self,
        keys: Callable[[OpArguments, Int32], Int64],
        writer: Callable[[OpArguments, Int32], WriteRanked],
        overlap: bool,
    ) -> None:
        self.keys, self.writer, self.overlap = keys, writer, overlap

    @cute.jit
    def launch(self, arguments: OpArguments, rows: Int32, n: Int32, stream: CUstream) -> None:
        """Sort `rows` rows of `n` keys. Both are at least 1."""
        runs, tiles = (n - 1) // RUN_KEYS + 1, (n - 1) // _TILE + 1
        self.sort_runs(arguments, n, runs).launch(
            grid=[rows * runs, 1, 1],
            block=[RUN_THREADS, 1, 1],
            smem=histogram_end(RUN_THREADS) + 2 * KEY_BYTES * RUN_KEYS,
            use_pdl=self.overlap,
            stream=stream,
        )
        level = Int32(0)
        while (1 << level) < runs:
            self.merge_runs(arguments, n, tiles, level).launch(
                grid=[rows * tiles, 1, 1],
                block=[_MERGE_THREADS, 1, 1],
                smem=16 + 2 * KEY_BYTES * _TILE,
                use_pdl=self.overlap,
                stream=stream,
            )
            level += 1

    def half(self, arguments: OpArguments, n: Int32, number: Int32, level: Int32) -> Int64:
        """Where the runs of `level` lie."""
        return self.keys(arguments, number) + KEY_BYTES * Int64(n * (level & 1))

    @cute.jit
    def write(
        self,
        finish: WriteRanked,
        target: Int64,
        final: Boolean,
        first: Int32,
        rank: Int32,
        key: Uint64,
        where: Boolean,
    ) -> None:
        if final:
            finish(first + rank, key, where)
        else:
            store_global(target + KEY_BYTES * Int64(first + rank), ptx.split(key), where)

    @cute.kernel
    def sort_runs(self, arguments: OpArguments, n: Int32, runs: Int32) -> None:
        number, run = ptx.divide(block.index(), runs)
        finish = self.writer(arguments, number)
        histogram = Histogram(RUN_THREADS)
        histogram.clear()
        first = run * RUN_KEYS
        count = ptx.smaller(n - first, RUN_KEYS)
        keys = self.half(arguments, n, number, 0)
        staged = shared_base() + histogram_end(RUN_THREADS)
        block.follow_previous_launch(self.overlap, is_followed=runs > 1)

        positions = [block.thread() + i * RUN_THREADS for i in range(MERGE_SLICE)]
        loaded = [_load(keys, first + position, position < count) for position in positions]
        for i in cutlass.range_constexpr(MERGE_SLICE):
            store_key(staged, positions[i], loaded[i])
        block.sync()
        sorter = Sorter(histogram, staged, staged + KEY_BYTES * RUN_KEYS, count)
        bottom, top = sorter.bounds()
        sorter.write_best(count, bottom, top, partial(self.write, finish, keys, runs == 1, first))

    @cute.kernel
    def merge_runs(self, arguments: OpArguments, n: Int32, tiles: Int32, level: Int32) -> None:
        number, tile = ptx.divide(block.index(), tiles)
        finish = self.writer(arguments, number)
        run = RUN_KEYS << level
        start = (tile & -(2 * RUN_KEYS // _TILE << level)) * _TILE  # of the pair of runs
        middle = ptx.smaller(run, n - start)
        end = middle + ptx.smaller(run, n - start - middle)
        first = tile * _TILE - start
        count = ptx.smaller(end - first, _TILE)
        pair = self.half(arguments, n, number, level) + KEY_BYTES * Int64(start)
        final = n - run <= run
        block.follow_previous_launch(self.overlap, is_followed=~final)

        if block.warp_index() < 2:  # one warp for each end of the tile
            taken = _taken_from_left(pair, middle, end, first + block.warp_index() * count)
            store_shared(shared_base() + 4 * block.warp_index(), [taken], warp.lane() == 0)
        block.sync()
        left, left_end = map(Int32, load_shared(shared_base(), 8))
        lefts, right = left_end - left, middle + (first - left)

        staged = shared_base() + 16
        merged = staged + KEY_BYTES * _TILE
        positions = [block.thread() + i * _MERGE_THREADS for i in range(MERGE_SLICE)]
        loaded = [
            _load(pair, ptx.select(at < lefts, left + at, right + (at - lefts)), at < count)
            for at in positions
        ]
        for i in cutlass.range_constexpr(MERGE_SLICE):
            store_key(staged, positions[i], loaded[i])
        block.sync()
        if block.thread() * MERGE_SLICE < count:
            merge_slice(staged, lefts, count, block.thread() * MERGE_SLICE, merged)
        block.sync()
        target = self.half(arguments, n, number, level + 1)
        for at in range(block.thread(), count, _MERGE_THREADS):
            self.write(finish, target, final, tile * _TILE, at, load_key(merged, at), Boolean(True))
