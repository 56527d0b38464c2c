"""Sort each row's k rank keys in scratch, for a k too large for one block.

Blocks sort runs, and each later launch merges pairs of runs into the other half of the scratch.
Whichever launch makes a single run writes the outputs instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.memory import (
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
)
from native_cutedsl.primitives.order import Order
from native_ops_topk.cuda.kernels.entry import Call
from native_ops_topk.cuda.kernels.histogram import Histogram
from native_ops_topk.cuda.kernels.row import Row
from native_ops_topk.cuda.kernels.sort import Sorter, load_key, merge_slice, store_key
from native_ops_topk.cuda.specs import KEY_BYTES, MERGE_SLICE, RUN_KEYS, RUN_THREADS, histogram_end

_MERGE_THREADS = 256
_TILE = _MERGE_THREADS * MERGE_SLICE  # divides RUN_KEYS, so a tile lies in one pair of runs


def _load(keys: Int64, place: Any, where: Any) -> Uint64:
    return ptx.join(*load_global(keys + KEY_BYTES * Int64(place), KEY_BYTES, where))


@cute.jit
def _taken_from_left(keys: Int64, middle: Int32, end: Int32, count: Int32) -> Int32:
    """How many of the best `count` of two runs are in the first. A warp probes 32 places a step."""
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
    def __init__(
        self, order: Order, strided: bool, overlap: bool, keys: Callable[[Call, Any], Int64]
    ) -> None:
        """`keys(call, row)` is the address of a row's keys, which have as much room after them."""
        self.order, self.strided, self.overlap, self.keys = order, strided, overlap, keys

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        runs, tiles = (call.k - 1) // RUN_KEYS + 1, (call.k - 1) // _TILE + 1
        self.sort_runs(call, runs).launch(
            grid=[call.rows * runs, 1, 1],
            block=[RUN_THREADS, 1, 1],
            smem=histogram_end(RUN_THREADS) + 2 * KEY_BYTES * RUN_KEYS,
            use_pdl=self.overlap,
            stream=stream,
        )
        level = Int32(0)
        while (1 << level) < runs:
            self.merge_runs(call, tiles, level).launch(
                grid=[call.rows * tiles, 1, 1],
                block=[_MERGE_THREADS, 1, 1],
                smem=16 + 2 * KEY_BYTES * _TILE,
                use_pdl=self.overlap,
                stream=stream,
            )
            level += 1

    def half(self, call: Call, number: Int32, level: Any) -> Int64:
        """Where the runs of `level` lie."""
        return self.keys(call, number) + KEY_BYTES * Int64(call.k * (level & 1))

    @cute.jit
    def write(
        self, row: Row, target: Int64, final: Boolean, first: Int32, rank: Any, key: Any, where: Any
    ) -> None:
        if final:
            row.write_ranked(first + rank, key, where)
        else:
            store_global(target + KEY_BYTES * Int64(first + rank), ptx.split(key), where)

    @cute.kernel
    def sort_runs(self, call: Call, runs: Int32) -> None:
        number, run = ptx.divide(block.index(), runs)
        row = Row.at(call, number, self.order, self.strided)
        histogram = Histogram(RUN_THREADS)
        histogram.clear()
        first = run * RUN_KEYS
        count = ptx.smaller(call.k - first, RUN_KEYS)
        keys, held = self.half(call, number, 0), shared_base() + histogram_end(RUN_THREADS)
        block.follow_previous_launch(self.overlap)

        places = [block.thread() + i * RUN_THREADS for i in range(MERGE_SLICE)]
        loaded = [_load(keys, first + place, place < count) for place in places]
        for i in cutlass.range_constexpr(MERGE_SLICE):
            store_key(held, places[i], loaded[i])
        block.sync()
        sorter = Sorter(histogram, held, held + KEY_BYTES * RUN_KEYS, count)
        bottom, top = sorter.bounds()
        sorter.write_best(count, bottom, top, partial(self.write, row, keys, runs == 1, first))

    @cute.kernel
    def merge_runs(self, call: Call, tiles: Int32, level: Int32) -> None:
        number, tile = ptx.divide(block.index(), tiles)
        row = Row.at(call, number, self.order, self.strided)
        run = RUN_KEYS << level
        start = (tile & -(2 * RUN_KEYS // _TILE << level)) * _TILE  # of the pair of runs
        middle = ptx.smaller(run, call.k - start)
        end = middle + ptx.smaller(run, call.k - start - middle)
        first = tile * _TILE - start
        count = ptx.smaller(end - first, _TILE)
        pair = self.half(call, number, level) + KEY_BYTES * Int64(start)
        block.follow_previous_launch(self.overlap)

        if block.warp_index() < 2:  # one warp for each end of the tile
            taken = _taken_from_left(pair, middle, end, first + block.warp_index() * count)
            store_shared(shared_base() + 4 * block.warp_index(), [taken], warp.lane() == 0)
        block.sync()
        left, left_end = map(Int32, load_shared(shared_base(), 8))
        lefts, right = left_end - left, middle + (first - left)

        held = shared_base() + 16
        merged = held + KEY_BYTES * _TILE
        places = [block.thread() + i * _MERGE_THREADS for i in range(MERGE_SLICE)]
        loaded = [
            _load(pair, ptx.select(at < lefts, left + at, right + (at - lefts)), at < count)
            for at in places
        ]
        for i in cutlass.range_constexpr(MERGE_SLICE):
            store_key(held, places[i], loaded[i])
        block.sync()
        if block.thread() * MERGE_SLICE < count:
            merge_slice(held, lefts, count, block.thread() * MERGE_SLICE, merged)
        block.sync()
        target, final = self.half(call, number, level + 1), call.k - run <= run
        for at in range(block.thread(), count, _MERGE_THREADS):
            self.write(row, target, final, tile * _TILE, at, load_key(merged, at), Boolean(True))
