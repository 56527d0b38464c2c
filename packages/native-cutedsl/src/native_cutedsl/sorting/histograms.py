"""What `onesweep` does before its passes: clear its scratch, and count each row's digits.

For wide integers the first launch also finds the keys' range, and the second works out from that
how many passes are needed. The host never learns it: passes that are not needed end at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import Key, words_of
from native_cutedsl.primitives.loops import State, Walk, sweep
from native_cutedsl.primitives.memory import (
    add_global,
    increment_shared,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import divide, join, select, smaller, split
from native_cutedsl.sorting import coding
from native_cutedsl.sorting.coding import KeyCode, Outputs
from native_cutedsl.sorting.spec import (
    BINS,
    HISTOGRAM_THREADS,
    HISTOGRAM_TILE,
    HISTOGRAMS,
    RANGES,
    SORT_HEADER_BYTES,
    TICKETS,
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
    so_far = job.rows._replace(count=job.first_row + job.rows.count)
    return row_at(job.source, so_far, job.levels, job.first_row + number)


def histogram(job: Job, dtype: str, row: Int32, number: Int32) -> Int64:
    """The address of a row's histogram for pass `number`. The statuses follow the last row's."""
    return job.scratch + HISTOGRAMS + (wide(row) * ITEMSIZE[dtype] + wide(number)) * (4 * BINS)


def saved_code(job: Job, dtype: str) -> KeyCode:
    code = coding.plain_code(dtype, job.outputs.options)
    if not is_ranged(dtype):
        return code
    low, high, passes, _ = load_global(job.scratch, 16)
    return KeyCode(code.flip, type(code.flip)(join(low, high)), Int32(passes))


class Histograms:
    def __init__(self, spec: OnesweepSpec) -> None:
        self.dtype, self.overlap, self.digits = spec.dtype, spec.overlap, ITEMSIZE[spec.dtype]

    @cute.kernel
    def prepare(self, job: Job) -> None:
        block.follow_previous_launch(self.overlap, is_followed=True)
        rows, tiles = job.rows, job.tiles
        start = histogram(job, self.dtype, Int32(0), Int32(0))
        vectors = rows.count * (self.digits + tiles.count) * (BINS // 4)
        at = block.index() * HISTOGRAM_THREADS + block.thread()
        store_global(job.scratch + TICKETS + 16 * wide(at), [0] * 4, at < 2)
        while at < vectors:
            store_global(start + 16 * wide(at), [0] * 4)
            at += tiles.setup_blocks * HISTOGRAM_THREADS
        if cutlass.const_expr(is_ranged(self.dtype)):
            self.find_range(job)

    def find_range(self, job: Job) -> None:
        plain = coding.plain_code(self.dtype, job.outputs.options)

        def widen(key: Key, exists: Boolean, bounds: Fields) -> Fields:
            return coding.widen_range(bounds, key, exists)

        walk = Walk(block.index(), job.rows.count * job.tiles.splits, job.tiles.setup_blocks)
        own = sweep(
            walk, lambda at, b: self.visit(job, plain, at[0], widen, b), coding.RANGE.empty()
        )
        bounds = coding.range_of_block(own, Int32(HISTOGRAM_THREADS // 32))
        address = job.scratch + RANGES + 16 * wide(block.index())
        put(store_global, address, bounds, "int64", block.thread() == 0)

    def visit(
        self,
        job: Job,
        code: KeyCode,
        index: Int32,
        visit: Callable[[Key, Boolean, State], State],
        state: State,
    ) -> State:
        """Visit this thread's keys of chunk `index`, with whether each exists."""
        number, part = divide(index, job.tiles.splits)
        row, start = row_of(job, number), part * job.tiles.chunk
        stop = smaller(start + job.tiles.chunk, row.length)

        def tile(first: list[Int32], state: State) -> State:
            indices = [first[0] + offset for offset in range(0, HISTOGRAM_TILE, HISTOGRAM_THREADS)]
            loads = [(load_element(row, self.dtype, i, i < stop), i < stop) for i in indices]
            for element, exists in loads:
                state = visit(coding.coded(element, self.dtype, code), exists, state)
            return state

        return sweep(Walk(start + block.thread(), stop, Int32(HISTOGRAM_TILE)), tile, state)

    @cute.kernel
    def count_digits(self, job: Job) -> None:
        self.count(job)

    def count(self, job: Job) -> None:
        """Count from the last chunk to the first, which the first pass then finds in L2."""
        bins, thread = shared_base() + SORT_HEADER_BYTES, block.thread()
        own = [thread + first for first in range(0, self.digits * BINS, HISTOGRAM_THREADS)]
        for bin in own:
            store_shared(bins + 4 * bin, [0], bin < self.digits * BINS)
        block.sync()
        code = coding.plain_code(self.dtype, job.outputs.options)
        if is_ranged(self.dtype):
            block.follow_previous_launch(self.overlap, is_followed=True)
            code = self.code_from_ranges(job, code)

        def add(key: Key, exists: Boolean, nothing: Fields) -> Fields:
            for number in range(self.digits):
                digit = coding.digit_of(words_of(key)[number // 4], number % 4)
                increment_shared(
                    bins + 4 * (number * BINS + digit), exists & (number < code.passes)
                )
            return nothing

        index = job.rows.count * job.tiles.splits - 1 - block.index()
        self.visit(job, code, index, add, ())
        if not is_ranged(self.dtype):
            block.follow_previous_launch(self.overlap, is_followed=True)
        block.sync()
        totals = histogram(job, self.dtype, divide(index, job.tiles.splits)[0], Int32(0))
        for bin in own:
            (count,) = load_shared(bins + 4 * bin, 4, bin < self.digits * BINS)
            add_global(totals + 4 * wide(bin), count, count != 0)

    def code_from_ranges(self, job: Job, plain: KeyCode) -> KeyCode:
        thread = block.thread()
        address = (
            job.scratch + RANGES + 16 * wide(select(thread < job.tiles.setup_blocks, thread, 0))
        )
        own = tuple(unpack(load_global(address, 16), "int64", 2))
        code = coding.code_for(
            plain, coding.range_of_block(own, Int32(HISTOGRAM_THREADS // 32)), carries=True
        )
        saved = [*split(Uint64(code.least)), code.passes, 0]
        store_global(job.scratch, saved, (block.index() == 0) & (thread == 0))
        return code
