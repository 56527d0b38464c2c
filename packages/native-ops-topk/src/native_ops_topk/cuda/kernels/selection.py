"""The steps of one block's work on one long row. `groups` puts them together."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram, VisitRanked
from native_cutedsl.primitives.memory import (
    fetch_add_shared,
    load_global,
    load_shared,
    store_shared,
)
from native_cutedsl.primitives.sort import store_key
from native_ops_topk.cuda.kernels.maxima import store_tile_maxima, tile_vectors
from native_ops_topk.cuda.kernels.row import JobRow

_UNROLL = 4  # vectors that a thread keeps in flight when it reads the maxima or the chosen groups
CHOSEN, COLLECTED, BY_WARP = 0, 1, 2  # counters


def _reserve(counter: Int32, flags: list[Any]) -> list[Int32]:
    """Reserve room in a shared list for a warp's flagged items. Returns the position of each of
    this lane's items, and then the position after its last."""
    offsets = list(accumulate(flags, ptx.count_if, initial=Int32(0)))
    before, total = warp.scan(offsets[-1])
    # With an address that differs by lane, the assembler does not aggregate the atomic again.
    first = fetch_add_shared(counter + 4 * warp.lane(), total, (warp.lane() == 0) & (total > 0))
    first = warp.broadcast(first, 0) + before
    return [first + offset for offset in offsets]


def count_reaching(counter: Int32, threshold: Uint64, keys: list[Any], valid: list[Any]) -> None:
    count = reduce(ptx.count_if, _reaching(threshold, keys, valid), Int32(0))
    fetch_add_shared(counter, warp.reduce("add", count), warp.lane() == 0)


def _reaching(threshold: Uint64, keys: list[Any], valid: list[Any]) -> list[Any]:
    return [real & (key >= threshold) for key, real in zip(keys, valid, strict=True)]


@dataclass(frozen=True)
class Selection:
    """One block's work on one row. The two buffers each change their role halfway."""

    row: JobRow
    histogram: Histogram
    chosen: Int32
    """Shared memory: first the numbers of the chosen groups, and later the sort's spare buffer."""
    maxima: Int32
    """Shared memory: first the groups' keys, and later the candidates."""
    ragged: Uint64
    """The rank key of this thread's ragged element, or 0."""

    @cute.jit
    def compute_maxima(self) -> None:
        tile, warps = tile_vectors(self.row.job), self.histogram.threads // warp.SIZE
        for first in range(block.warp_index() * tile, self.row.vectors, warps * tile):
            store_tile_maxima(self.row, first, store_shared, self.maxima)

    @cute.jit
    def fetch_maxima(self, source: Int64) -> None:
        size, step = 4 * self.row.groups(), 16 * self.histogram.threads
        for first in range(16 * block.thread(), size, _UNROLL * step):
            positions = [first + load * step for load in range(_UNROLL)]
            quads = [load_global(source + at, 16, at < size) for at in positions]
            for i in cutlass.range_constexpr(_UNROLL):
                store_shared(self.maxima + positions[i], quads[i], positions[i] < size)

    def load_maxima(self, first: Int32) -> tuple[list[Uint32], list[Any]]:
        groups = self.row.groups()
        valid = [first + i < groups for i in range(4)]
        return load_shared(self.maxima + 4 * first, 16, valid[0]), valid

    def load_group_keys(self, first: Int32) -> tuple[list[Uint64], list[Any]]:
        """The rank keys of four groups. Each uses its group's last index, so that the group's best
        element ranks at least as high."""
        row = self.row
        keys, valid = self.load_maxima(first)
        last = row.first_index((first + 1) << row.job.group_bits) - 1
        return row.rank_keys(keys, last, row.width << row.job.group_bits), valid

    @cute.jit
    def sweep_groups(self, visit: VisitRanked) -> None:
        for first in range(4 * block.thread(), self.row.groups(), 4 * self.histogram.threads):
            visit(*self.load_group_keys(first))

    @cute.jit
    def bound_groups(self) -> tuple[Uint64, Uint64, Uint64]:
        """A lower bound, a guess at the threshold, and an upper bound for the row's keys.

        The guess is the lowest of the threads' best groups. That lies below the k-th unless k is
        many times the number of threads.
        """
        low, high = Uint32(0xFFFFFFFF), Uint32(0)
        for first in range(4 * block.thread(), self.row.groups(), 4 * self.histogram.threads):
            keys, valid = self.load_maxima(first)
            for i in cutlass.range_constexpr(4):
                key = ptx.select(valid[i], keys[i], keys[0])
                low, high = ptx.smaller(low, key), ptx.larger(high, key)
        top = ptx.larger(high, ptx.split(self.ragged)[1])
        bounds = [low, ptx.larger(low, high), top]  # a thread without groups keeps out of the guess
        floor, guess, top = self.histogram.reduce(["min", "min", "max"], bounds)
        return ptx.join(1, floor), ptx.join(1, guess), ptx.join(-1, top)

    @cute.jit
    def choose_groups(self, threshold: Uint64) -> Int32:
        counter, step = self.histogram.counter(CHOSEN), 4 * self.histogram.threads
        for base in range(4 * warp.SIZE * block.warp_index(), self.row.groups(), step):
            first = base + 4 * warp.lane()
            flags = _reaching(threshold, *self.load_group_keys(first))
            positions = _reserve(counter, flags)
            for i in cutlass.range_constexpr(4):
                store_shared(self.chosen + 4 * positions[i], [first + i], flags[i])
        block.sync()
        return Int32(load_shared(counter, 4)[0])

    def chosen_vector(self, position: Int32, total: Int32) -> Int32:
        """The `position`-th vector of the chosen groups. Past `total`, it is past the row's end."""
        job = self.row.job
        slot = position >> job.group_bits
        listed = (position < total) & (job.groups > 0)
        group = Int32(load_shared(self.chosen + 4 * slot, 4, listed, slot)[0])
        vector = (group << job.group_bits) + (position & ((1 << job.group_bits) - 1))
        return ptx.select(position < total, vector, self.row.vectors)

    @cute.jit
    def sweep_elements(self, total: Int32, visit: VisitRanked) -> None:
        """Whole warps visit the `total` vectors of the chosen groups, and the ragged elements."""
        threads, each = self.histogram.threads, partial(self.visit_vector, visit)
        for first in range(warp.SIZE * block.warp_index(), total, _UNROLL * threads):
            positions = [first + load * threads + warp.lane() for load in range(_UNROLL)]
            vectors = [self.chosen_vector(position, total) for position in positions]
            loads = ptx.divide(total - first - 1, threads)[0] + 1
            self.row.visit_vectors(vectors, loads, self.row.keys, each, [])
        if warp.any_lane(self.ragged != 0):
            visit([self.ragged], [self.ragged != 0])

    def visit_vector(
        self, visit: VisitRanked, keys: list[Any], index: Any, valid: Any, state: list[Any]
    ) -> list[Any]:
        visit(self.row.rank_keys(keys, index), [valid] * len(keys))
        return state

    def collect(self, counter: Int32, threshold: Uint64, keys: list[Any], valid: list[Any]) -> None:
        """Add the keys that reach the threshold to the candidates. Those that do not fit are
        counted."""
        flags = _reaching(threshold, keys, valid)
        *positions, end = _reserve(counter, flags)
        fits = end <= self.row.job.capacity
        for position, key, flag in zip(positions, keys, flags, strict=True):
            store_key(self.maxima, position, key, flag & fits)
