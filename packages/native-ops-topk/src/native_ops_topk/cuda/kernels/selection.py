"""The steps of one block's work on one long row. `groups` puts them together."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import Number
from native_cutedsl.primitives.histogram import Histogram, VisitRanked
from native_cutedsl.primitives.memory import (
    await_copies,
    fetch_add_shared,
    load_shared,
    raise_shared,
    start_copy,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import KEY_BYTES
from native_cutedsl.primitives.sort import store_key
from native_ops_topk.cuda.kernels.maxima import store_tile_maxima, tile_vectors
from native_ops_topk.cuda.kernels.row import JobRow

_UNROLL = 4  # vectors that a thread keeps in flight when it reads the chosen groups
_TESTED_ELEMENTS = 16  # by a thread at once
CHOSEN, COLLECTED, BY_WARP = 0, 1, 2  # counters


def _reserve(counter: Int32, count: Int32) -> tuple[Int32, Int32, Int32]:
    """Reserve room in a shared list for `count` items of each of a warp's lanes. Returns the
    position of this lane's first, and where the warp's start and end."""
    before, total = warp.scan(count)
    # With an address that differs by lane, the assembler does not aggregate the atomic again.
    first = fetch_add_shared(counter + 4 * warp.lane(), total, (warp.lane() == 0) & (total > 0))
    first = warp.broadcast(first, 0)
    return first + before, first, first + total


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
        """Each thread fetches the maxima that only it will read."""
        size, step = 4 * self.row.groups(), 16 * self.histogram.threads
        for at in cutlass.range(16 * block.thread(), size, step, unroll=1):
            start_copy(self.maxima + at, source + wide(at))
        await_copies()

    @cute.jit
    def pad_maxima(self) -> Int32:
        """Fill up the last four with groups that have no elements, so that no sweep needs a test.
        They repeat a true group's key, which leaves the bounds as they are. Returns how many."""
        groups = self.row.groups()
        padding = -groups & 3
        if block.thread() == (groups >> 2) & (self.histogram.threads - 1):
            key = load_shared(self.maxima + 4 * groups - 4, 4, padding > 0)
            for i in cutlass.range_constexpr(3):
                store_shared(self.maxima + 4 * (groups + i), key, i < padding)
        return padding

    def load_group_keys(self, first: Int32) -> list[Uint64]:
        """The rank keys of four groups. Each uses its group's last index, so that the group's best
        element ranks at least as high."""
        row = self.row
        last = row.first_index((first + 1) << row.job.group_bits) - 1
        keys = load_shared(self.maxima + 4 * first, 16)
        return row.rank_keys(keys, last, row.width << row.job.group_bits)

    @cute.jit
    def sweep_groups(self, visit: VisitRanked) -> None:
        step = 4 * self.histogram.threads
        for first in cutlass.range(4 * block.thread(), self.row.groups(), step, unroll=1):
            visit(self.load_group_keys(first), [Boolean(True)] * 4)

    @cute.jit
    def bound_groups(self) -> tuple[Uint64, Uint64, Uint64]:
        """A lower bound, a guess at the threshold, and an upper bound for the row's keys.

        The guess is the lowest of the threads' best groups. That lies below the k-th unless k is
        many times the number of threads.
        """
        low, high, step = Uint32(0xFFFFFFFF), Uint32(0), 4 * self.histogram.threads
        for first in cutlass.range(4 * block.thread(), self.row.groups(), step, unroll=1):
            keys = load_shared(self.maxima + 4 * first, 16)
            low, high = reduce(ptx.smaller, keys, low), reduce(ptx.larger, keys, high)
        top = ptx.larger(high, ptx.split(self.ragged)[1])
        bounds = [low, ptx.larger(low, high), top]  # a thread without groups keeps out of the guess
        floor, guess, top = self.histogram.reduce(["min", "min", "max"], bounds)
        return ptx.join(1, floor), ptx.join(1, guess), ptx.join(-1, top)

    @cute.jit
    def choose_groups(self, threshold: Uint64) -> Int32:
        """A thread notes in a mask which of up to 32 groups reach the threshold, and lists them."""
        counter, step = self.histogram.counter(CHOSEN), 4 * self.histogram.threads
        groups, own = self.row.groups(), 4 * block.thread()
        for base in cutlass.range(0, groups, 8 * step, unroll=1):
            mask, shift = Uint32(0), Uint32(0)
            for first in cutlass.range(
                base + own, ptx.smaller(base + 8 * step, groups), step, unroll=1
            ):
                mask |= (
                    ptx.bit_mask([key >= threshold for key in self.load_group_keys(first)]) << shift
                )
                shift += 4
            position = _reserve(counter, ptx.popcount(mask))[0]
            while mask != 0:
                bit, mask = ptx.take_bit(mask)
                store_shared(
                    self.chosen + 4 * position, [base + own + (bit >> 2) * step + (bit & 3)]
                )
                position += 1
        block.sync()
        return Int32(load_shared(counter, 4)[0])

    @cute.jit
    def collect_by_value(self, total: Int32, threshold: Uint64) -> None:
        """The first try at the candidates: the elements of the chosen groups whose value reaches
        the threshold's. Only those get rank keys, so the others cost one comparison each."""
        row, counter = self.row, self.histogram.counter(COLLECTED)
        each = _TESTED_ELEMENTS // row.width
        tile, warps = each * warp.SIZE, self.histogram.threads // warp.SIZE
        bar = ptx.split(threshold)[1]
        for first in cutlass.range(block.warp_index() * tile, total, warps * tile, unroll=1):
            mask = self.reaching_mask(first + warp.lane(), each, total, row.order.value_of(bar))
            position, start, end = _reserve(counter, ptx.popcount(mask))
            if end <= row.job.capacity:
                while mask != 0:
                    bit, mask = ptx.take_bit(mask)
                    vector = first + warp.lane() + (bit >> (row.width.bit_length() - 1)) * warp.SIZE
                    place = vector * row.width + (bit & (row.width - 1))
                    store_shared(self.maxima + KEY_BYTES * position, [place])
                    position += 1
                warp.sync()
                for position in cutlass.range(start + warp.lane(), end, warp.SIZE, unroll=1):
                    self.make_key(position, bar)
        if warp.any_lane(self.ragged >= threshold):
            self.collect(counter, threshold, [self.ragged], [Boolean(True)])

    def reaching_mask(self, first: Int32, each: int, total: Int32, bar: Number) -> Uint32:
        """A bit for each element of `each` of the chosen vectors, which lie a warp apart."""
        row, full = self.row, (1 << self.row.width) - 1
        vectors = [self.chosen_vector(first + k * warp.SIZE, total) for k in range(each)]
        loaded = [row.load_vector(vector) for vector in vectors]
        values = [value for words in loaded for value in row.values(words)]
        mask = ptx.bit_mask([row.order.may_reach(value, bar) for value in values])
        for k, vector in enumerate(vectors):
            mask = ptx.select(vector < row.vectors, mask, mask & ~Uint32(full << k * row.width))
        return mask

    def make_key(self, position: Int32, bar: Uint32) -> None:
        """Turn a candidate's place among the chosen elements into its rank key. One that is below
        the `bar` after all, as a NaN can be, makes this try count as an overflow."""
        row, bits = self.row, self.row.job.group_bits + (self.row.width.bit_length() - 1)
        place = Int32(load_shared(self.maxima + KEY_BYTES * position, 4)[0])
        group = Int32(load_shared(self.chosen + 4 * (place >> bits), 4)[0])
        index = row.head + place + ((group - (place >> bits)) << bits)
        key = row.key(row.load_element(index))
        store_key(self.maxima, position, row.rank_key(key, index))
        raise_shared(self.histogram.counter(COLLECTED), row.job.capacity + 1, key < bar)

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
        *offsets, count = accumulate(flags, ptx.count_if, initial=Int32(0))
        first, _, end = _reserve(counter, count)
        fits = end <= self.row.job.capacity
        for offset, key, flag in zip(offsets, keys, flags, strict=True):
            store_key(self.maxima, first + offset, key, flag & fits)
