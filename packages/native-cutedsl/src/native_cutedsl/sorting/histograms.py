"""What `onesweep` does before its passes: clear its scratch, and count each row's digits.

For wide integers the same read finds the keys' range, from which the next launch works out how many
passes are needed. The host never learns it.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import Key, words_of
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import (
    add_global,
    fetch_add_shared,
    increment_shared,
    load_global,
    load_shared,
    raise_global,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import count_if, divide, join, smaller
from native_cutedsl.sorting import coding
from native_cutedsl.sorting.coding import KeyCode, Outputs
from native_cutedsl.sorting.spec import (
    BINS,
    HISTOGRAM_THREADS,
    HISTOGRAM_TILE,
    HISTOGRAMS,
    SORT_HEADER_BYTES,
    OnesweepGrid,
    OnesweepSpec,
    Rows,
    is_ranged,
)
from native_cutedsl.sorting.teams import Row, load_element, row_at


class Job(NamedTuple):
    source: Any
    outputs: Outputs
    buffers: tuple[Any, Any]
    """For (word, index) pairs. The last pass reads the first, so the second may be the indices."""
    other_words: Any
    """Two more buffers, of 4 bytes an element, for the word of a 64-bit key that is not being
    sorted."""
    scratch: Any
    rows: Rows
    tiles: OnesweepGrid
    levels: tuple[Level, ...]
    first_row: Any
    """The launch sorts `rows.count` of the call's rows, from this one on."""


def row_of(job: Job, number: Int32) -> Row:
    return row_at(job.source, job.rows, job.levels, number, job.first_row)


def histogram(job: Job, dtype: str, row: Int32, number: Int32) -> Int64:
    """The address of a row's histogram for pass `number`. The statuses follow the last row's."""
    return job.scratch + HISTOGRAMS + (wide(row) * ITEMSIZE[dtype] + wide(number)) * (4 * BINS)


def saved_code(job: Job, dtype: str) -> KeyCode:
    code = coding.plain_code(dtype, job.outputs.options)
    if not is_ranged(dtype):
        return code
    words = load_global(job.scratch, 16)
    return coding.turning_code_for(code, ~join(*words[:2]), join(*words[2:]))


class Histograms:
    def __init__(self, spec: OnesweepSpec) -> None:
        self.dtype, self.overlap, self.digits = spec.dtype, spec.overlap, ITEMSIZE[spec.dtype]

    @cute.kernel
    def prepare(self, job: Job) -> None:
        block.follow_previous_launch(self.overlap, is_followed=True)
        vectors = HISTOGRAMS // 16 + job.rows.count * (self.digits + job.tiles.count) * (BINS // 4)
        at = block.index() * HISTOGRAM_THREADS + block.thread()
        while at < vectors:
            store_global(job.scratch + 16 * wide(at), [0] * 4)
            at += job.tiles.clearing_blocks * HISTOGRAM_THREADS

    @cute.kernel
    def count_digits(self, job: Job) -> None:
        self.count(job)

    def count(self, job: Job) -> None:
        """Count from the last chunk to the first, which the first pass then finds in L2."""
        own = [block.thread() + first for first in range(0, self.digits * BINS, HISTOGRAM_THREADS)]
        for bin in own:
            store_shared(_bin(0, bin), [0], bin < self.digits * BINS)
        block.sync()
        number, part = divide(
            job.rows.count * job.tiles.splits - 1 - block.index(), job.tiles.splits
        )
        bounds = self.count_chunk(job, row_of(job, number), part * job.tiles.chunk)
        if is_ranged(self.dtype):
            bounds = coding.range_of_block(bounds, Int32(HISTOGRAM_THREADS // warp.SIZE))
        block.follow_previous_launch(self.overlap, is_followed=True)
        block.sync()
        totals = histogram(job, self.dtype, number, Int32(0))
        for bin in own:
            (count,) = load_shared(_bin(0, bin), 4, bin < self.digits * BINS)
            add_global(totals + 4 * wide(bin), count, count != 0)
        if is_ranged(self.dtype):  # the least key is inverted, since scratch starts as zeros
            low, high = coding.keys_of_range(bounds)
            for at, bound in (0, ~low), (8, high):
                raise_global(job.scratch + at, bound, block.thread() == 0)

    def count_chunk(self, job: Job, row: Row, start: Int32) -> Fields:
        """Returns the range of this thread's keys. Most int64s share their high word with the
        chunk's first, and those are counted in a register."""
        stop = smaller(start + job.tiles.chunk, row.length)
        code = coding.plain_code(self.dtype, job.outputs.options)
        usual = words_of(
            coding.coded(load_element(row, self.dtype, start, None), self.dtype, code)
        )[-1]

        def add(key: Key, state: Fields) -> Fields:
            (alike, *bounds), (low, *high) = state, words_of(key)
            _count_word(low, range(min(self.digits, 4)))
            if high:
                when(high[0] != usual, lambda nothing: _count_word(high[0], range(4, 8)), ())
                alike = count_if(alike, high[0] == usual)
            return alike, *coding.widen_range(tuple(bounds), key, Boolean(is_ranged(self.dtype)))

        def tile(first: list[Int32], state: Fields) -> Fields:
            indices = [first[0] + offset for offset in range(0, HISTOGRAM_TILE, HISTOGRAM_THREADS)]
            loads = [(load_element(row, self.dtype, i, i < stop), i < stop) for i in indices]
            for element, exists in loads:
                state = when(exists, partial(add, coding.coded(element, self.dtype, code)), state)
            return state

        walk = Walk(start + block.thread(), stop, Int32(HISTOGRAM_TILE))
        alike, *bounds = sweep(walk, tile, (Int32(0), *coding.RANGE.empty()))
        if self.digits > 4:
            lane, total = warp.lane(), warp.reduce("add", alike)
            fetch_add_shared(_bin(4 + lane, coding.digit_of(usual, lane & 3)), total, lane < 4)
        return tuple(bounds)


def _bin(number: Int32 | int, digit: Int32) -> Int32:
    return shared_base() + SORT_HEADER_BYTES + 4 * BINS * number + 4 * digit


def _count_word(word: Uint32, numbers: range) -> Fields:
    """Count the digits that the passes of these `numbers` take from a word."""
    for number in numbers:
        increment_shared(_bin(number, coding.digit_of(word, number % 4)))
    return ()
