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
from native_cutedsl.sorting.coding import Code, Outputs
from native_cutedsl.sorting.spec import (
    BINS,
    HEADER_BYTES,
    HISTOGRAMS,
    RANGES,
    SURVEY_THREADS,
    SURVEY_TILE,
    TICKETS,
    OnesweepSpec,
    Rows,
    Tiles,
    is_ranged,
)
from native_cutedsl.sorting.teams import Row, load_element, row_at


class Job(NamedTuple):
    source: Any
    outputs: Outputs
    buffers: tuple[Any, Any]
    """For (word, index) pairs. The last pass reads the first, so the second may be the indices."""
    halves: Any
    """Two more, of 4 bytes an element, for the word of a 64-bit key that is not being sorted by."""
    scratch: Any
    rows: Rows
    tiles: Tiles
    levels: tuple[Level, ...]
    first_row: Any
    """The launch sorts `rows.count` of the call's rows, from this one on."""


def row_of(job: Job, number: Int32) -> Row:
    so_far = job.rows._replace(count=job.first_row + job.rows.count)
    return row_at(job.source, so_far, job.levels, job.first_row + number)


def histogram(job: Job, dtype: str, row: Int32, number: Int32) -> Int64:
    """Past the last row's lie the statuses."""
    return job.scratch + HISTOGRAMS + (wide(row) * ITEMSIZE[dtype] + wide(number)) * (4 * BINS)


def saved_code(job: Job, dtype: str) -> Code:
    code = coding.plain_code(dtype, job.outputs.order)
    if not is_ranged(dtype):
        return code
    low, high, passes, _ = load_global(job.scratch, 16)
    return Code(code.flip, type(code.flip)(join(low, high)), Int32(passes))


class Survey:
    def __init__(self, spec: OnesweepSpec) -> None:
        self.dtype, self.overlap, self.digits = spec.dtype, spec.overlap, ITEMSIZE[spec.dtype]

    @cute.kernel
    def prepare(self, job: Job) -> None:
        block.follow_previous_launch(self.overlap, is_followed=True)
        rows, tiles = job.rows, job.tiles
        start = histogram(job, self.dtype, Int32(0), Int32(0))
        vectors = rows.count * (self.digits + tiles.count) * (BINS // 4)
        at = block.index() * SURVEY_THREADS + block.thread()
        store_global(job.scratch + TICKETS + 16 * wide(at), [0] * 4, at < 2)
        while at < vectors:
            store_global(start + 16 * wide(at), [0] * 4)
            at += tiles.surveyors * SURVEY_THREADS
        if cutlass.const_expr(is_ranged(self.dtype)):
            self.find_range(job)

    def find_range(self, job: Job) -> None:
        plain = coding.plain_code(self.dtype, job.outputs.order)

        def widen(key: Key, exists: Boolean, bounds: Fields) -> Fields:
            return coding.widen_range(bounds, key, exists)

        stretches = Walk(block.index(), job.rows.count * job.tiles.stretches, job.tiles.surveyors)
        own = sweep(
            stretches, lambda at, b: self.visit(job, plain, at[0], widen, b), coding.RANGE.empty()
        )
        bounds = coding.range_of_block(own, Int32(SURVEY_THREADS // 32))
        address = job.scratch + RANGES + 16 * wide(block.index())
        put(store_global, address, bounds, "int64", block.thread() == 0)

    def visit(
        self,
        job: Job,
        code: Code,
        stretch: Int32,
        visit: Callable[[Key, Boolean, State], State],
        state: State,
    ) -> State:
        """This thread's keys of one stretch, and whether each exists."""
        number, part = divide(stretch, job.tiles.stretches)
        row, start = row_of(job, number), part * job.tiles.stretch
        stop = smaller(start + job.tiles.stretch, row.length)

        def tile(first: list[Int32], state: State) -> State:
            indices = [first[0] + offset for offset in range(0, SURVEY_TILE, SURVEY_THREADS)]
            loads = [(load_element(row, self.dtype, i, i < stop), i < stop) for i in indices]
            for element, exists in loads:
                state = visit(coding.coded(element, self.dtype, code), exists, state)
            return state

        return sweep(Walk(start + block.thread(), stop, Int32(SURVEY_TILE)), tile, state)

    @cute.kernel
    def count_digits(self, job: Job) -> None:
        self.count(job)

    def count(self, job: Job) -> None:
        """From the last stretch to the first, which the first pass then finds in L2."""
        bins, thread = shared_base() + HEADER_BYTES, block.thread()
        own = [thread + first for first in range(0, self.digits * BINS, SURVEY_THREADS)]
        for bin in own:
            store_shared(bins + 4 * bin, [0], bin < self.digits * BINS)
        block.sync()
        code = coding.plain_code(self.dtype, job.outputs.order)
        if is_ranged(self.dtype):
            block.follow_previous_launch(self.overlap, is_followed=True)
            code = self.settle_code(job, code)

        def add(key: Key, exists: Boolean, nothing: Fields) -> Fields:
            for number in range(self.digits):
                digit = coding.digit_of(words_of(key)[number // 4], number % 4)
                increment_shared(
                    bins + 4 * (number * BINS + digit), exists & (number < code.passes)
                )
            return nothing

        stretch = job.rows.count * job.tiles.stretches - 1 - block.index()
        self.visit(job, code, stretch, add, ())
        if not is_ranged(self.dtype):
            block.follow_previous_launch(self.overlap, is_followed=True)
        block.sync()
        totals = histogram(job, self.dtype, divide(stretch, job.tiles.stretches)[0], Int32(0))
        for bin in own:
            (count,) = load_shared(bins + 4 * bin, 4, bin < self.digits * BINS)
            add_global(totals + 4 * wide(bin), count, count != 0)

    def settle_code(self, job: Job, plain: Code) -> Code:
        thread = block.thread()
        address = job.scratch + RANGES + 16 * wide(select(thread < job.tiles.surveyors, thread, 0))
        own = tuple(unpack(load_global(address, 16), "int64", 2))
        code = coding.code_for(
            plain, coding.range_of_block(own, Int32(SURVEY_THREADS // 32)), carries=True
        )
        saved = [*split(Uint64(code.least)), code.passes, 0]
        store_global(job.scratch, saved, (block.index() == 0) & (thread == 0))
        return code
