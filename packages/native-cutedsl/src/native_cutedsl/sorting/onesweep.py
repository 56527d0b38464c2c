"""Long rows: a radix sort through global memory, in one pass for each digit.

A block orders a tile by the digit in shared memory, and so writes each digit's elements as one run.
Where the run starts depends on all earlier tiles. So, in a decoupled look-back, each tile publishes
its counts as soon as it has them, and later its running totals, and a tile adds up counts backwards
until it meets totals.

A counter hands out the tiles, pass after pass, so a block waits only for blocks that have started.
One launch thus takes as many passes as the keys turn out to need. The sums are integers, so timing
changes nothing.

A 64-bit key that needs both its words carries the other one along, and swaps them half way. To read
it again would be a random access, which costs as much as four passes.
"""

from __future__ import annotations

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import element_of
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    Words,
    add_released,
    await_copies,
    await_count,
    fetch_add_global,
    load_global,
    load_published,
    load_shared,
    publish,
    shared_base,
    start_word_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import LEVELS, WIDE, Level
from native_cutedsl.ptx import divide, join, select, smaller, split
from native_cutedsl.sorting import coding, digits
from native_cutedsl.sorting.coding import PADDING, WORD_PASSES, KeyCode, Outputs
from native_cutedsl.sorting.histograms import Histograms, Job, histogram, row_of, saved_code
from native_cutedsl.sorting.spec import (
    BINS,
    FINISHED,
    HISTOGRAM_THREADS,
    SORT_HEADER_BYTES,
    TICKETS,
    BatchOffsets,
    OnesweepGrid,
    OnesweepSpec,
    Rows,
    SortOptions,
    tile_bytes,
)
from native_cutedsl.sorting.teams import Row, load_element

# A status is a count under two flags. Every pass writes every status, and flips the first flag,
# so what the pass before has left reads as not yet written.
_ODD_PASS, _RUNNING_TOTAL = 1 << 31, 1 << 30
_LOOK_BACK = 8  # statuses read at once

# Shared memory: the header, where each digit's run goes, the counters, and the tile.
_TICKET = SORT_HEADER_BYTES // 2
_COUNTERS = SORT_HEADER_BYTES + 4 * BINS


class OnesweepTile(NamedTuple):
    row_number: Int32
    row: Row
    number: Int32
    start: Int32
    count: Int32
    pairs: Int32
    other_words: Int32
    """This and `pairs` are addresses in shared memory."""


class Item(NamedTuple):
    rank: Int32
    """Its position in the row, after this pass."""
    word: Uint32
    index: Int32
    other_word: Uint32 | None


class Onesweep:
    def __init__(self, spec: OnesweepSpec) -> None:
        self.spec, self.dtype, self.histograms = spec, spec.dtype, Histograms(spec)

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        first: Int64,
        second: Int64,
        other_words: Int64,
        scratch: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        records = [Rows, OnesweepGrid, SortOptions, BatchOffsets, *[Level] * LEVELS]
        rows, tiles, options, offsets, *levels = read_records(table, records, WIDE)
        outputs, pitch = Outputs(values, indices, rows.out_stride, options), 8 * wide(rows.length)
        buffers = (
            first + wide(offsets.first_buffer) * pitch,
            second + wide(offsets.second_buffer) * pitch,
        )
        other_words += wide(offsets.other_words) * pitch
        job = Job(
            source, outputs, buffers, other_words, scratch, rows, tiles, tuple(levels), offsets.rows
        )
        self.histograms.prepare(job).launch(
            grid=(tiles.clearing_blocks, 1, 1),
            block=(HISTOGRAM_THREADS, 1, 1),
            stream=stream,
        )
        self.histograms.count_digits(job).launch(
            grid=(rows.count * tiles.splits, 1, 1),
            block=(HISTOGRAM_THREADS, 1, 1),
            min_blocks_per_mp=3,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=SORT_HEADER_BYTES + 4 * BINS * ITEMSIZE[self.dtype],
            use_pdl=self.spec.overlap,
            stream=stream,
        )
        self.take_passes(job).launch(
            grid=(tiles.blocks, 1, 1),
            block=(warp.SIZE * tiles.warps, 1, 1),
            max_number_threads=(1024, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=tile_bytes(self.dtype, tiles.warps, tiles.items),
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def take_passes(self, job: Job) -> None:
        counters = digits.Counters(shared_base() + _COUNTERS, job.tiles.warps, block.warp_index())
        each_pass = job.rows.count * job.tiles.count
        block.follow_previous_launch(self.spec.overlap)
        code, ticket = saved_code(job, self.dtype), self.take_ticket(job)
        number, finished = Int32(0), Int32(0)
        while number < code.passes:
            digits.clear(counters)
            store_shared(shared_base() + _TICKET, [ticket], block.thread() == 0)
            block.sync()
            its_pass, tile = divide(Int32(load_shared(shared_base() + _TICKET, 4)[0]), each_pass)
            if (its_pass > number) & (number < code.passes - 1):
                if block.thread() == 0:
                    add_released(job.scratch + FINISHED, finished)
                    if its_pass < code.passes:
                        await_count(job.scratch + FINISHED, its_pass * each_pass)
                block.sync()
                finished = Int32(0)
            number = its_pass
            if number < code.passes:
                ticket = self.sort_tile(job, code, counters, self.tile_at(job, tile), number)
                finished += 1

    def take_ticket(self, job: Job) -> Int32:
        """For the block's first thread."""
        return fetch_add_global(job.scratch + TICKETS, 1, block.thread() == 0)

    def tile_at(self, job: Job, index: Int32) -> OnesweepTile:
        tiles = job.tiles
        row_number, tile = divide(index, tiles.count)
        row = row_of(job, row_number)
        size = warp.SIZE * tiles.warps * tiles.items
        pairs = shared_base() + _COUNTERS + 4 * BINS * tiles.warps
        start = tile * size
        count = smaller(row.length - start, size)
        return OnesweepTile(row_number, row, tile, start, count, pairs, pairs + 8 * size)

    @cute.jit
    def sort_tile(
        self, job: Job, code: KeyCode, counters: digits.Counters, tile: OnesweepTile, number: Int32
    ) -> Int32:
        """Returns the block's next ticket, which it takes while it writes."""
        items, byte, digit = job.tiles.items, number & WORD_PASSES - 1, block.thread()
        pairs = self.load(job, code, tile, number)
        for k in cutlass.range_constexpr(self.spec.max_items):
            digits.count(counters, coding.digit_of(pairs[k][0], byte), k < items)
        block.sync()
        count = before = Int32(0)
        if digit < BINS:
            count, before = self.publish_count(job, code, counters, tile, number)
        digits.scan(counters)
        block.sync()

        for k in cutlass.range_constexpr(self.spec.max_items):
            if k < items:
                position = digits.rank(counters, coding.digit_of(pairs[k][0], byte, again=True))
                store_shared(tile.pairs + 8 * position, pairs[k])
                self.carry(job, code, tile, number, k, position)
        if (digit < BINS) & (tile.number > 0):
            before = self.look_back(job, tile, number)
            publish(self.status(job, tile, tile.number), _status(number, before + count, True))
        if cutlass.const_expr(self.dtype == "int64"):
            await_copies()
        block.sync()
        if digit < BINS:  # the last warp's counter now holds the end of the digit's run
            end = Int32(load_shared(digits.counter(counters, digit, counters.warps - 1), 4)[0])
            store_shared(shared_base() + SORT_HEADER_BYTES + 4 * digit, [before - (end - count)])
        block.sync()
        ticket = self.take_ticket(job)
        if number == code.passes - 1:
            self.write(job, code, tile, number, True)
        else:
            self.write(job, code, tile, number, False)
        return ticket

    def buffer(self, job: Job, code: KeyCode, tile: OnesweepTile, number: Int32) -> Int64:
        """The row's pairs, as they are before pass `number`."""
        base = select((code.passes - number) & 1 == 1, *job.buffers)
        return base + 8 * wide(tile.row_number) * wide(job.rows.length)

    def other_words(self, job: Job, tile: OnesweepTile, number: Int32) -> Int64:
        """The row's other words, as they are before pass `number`."""
        row = wide(number & 1) * wide(job.rows.count) + wide(tile.row_number)
        return job.other_words + 4 * row * wide(job.rows.length)

    def first_position(self, job: Job) -> Int32:
        """The position in the tile of this thread's first item. The others follow 32 apart."""
        return block.warp_index() * warp.SIZE * job.tiles.items + warp.lane()

    @cute.jit
    def load(self, job: Job, code: KeyCode, tile: OnesweepTile, number: Int32) -> list[Words]:
        """This thread's (word, index) pairs."""
        first = tile.start + self.first_position(job)
        left = smaller(tile.row.length - first, warp.SIZE * job.tiles.items)
        offsets = [warp.SIZE * k for k in range(self.spec.max_items)]
        pairs = [[Uint32(0), Uint32(0)] for _ in offsets]
        if number > 0:
            start = self.buffer(job, code, tile, number) + 8 * wide(first)
            pairs = [load_global(start + 8 * at, 8, at < left, PADDING) for at in offsets]
        else:
            pairs = [self.read(tile.row, code, first + at, at < left) for at in offsets]
        return pairs

    def read(self, row: Row, code: KeyCode, index: Int32, exists: Boolean) -> Words:
        element = load_element(row, self.dtype, index, exists)
        word = coding.word_for(element, self.dtype, code, Int32(0))
        return [select(exists, word, Uint32(PADDING)), Uint32(index)]

    def carry(
        self, job: Job, code: KeyCode, tile: OnesweepTile, number: Int32, k: int, position: Int32
    ) -> None:
        """Start copying the other word of this thread's item `k` to its `position`."""
        if self.dtype == "int64":
            start = select(number > 0, self.other_words(job, tile, number), tile.row.start + 4)
            step = select(number > 0, 4, tile.row.stride)
            at = tile.start + self.first_position(job) + warp.SIZE * k
            wanted = (code.passes > WORD_PASSES) & (at < tile.row.length)
            start_word_copy(tile.other_words + 4 * position, start + wide(at) * step, wanted)

    def status(self, job: Job, tile: OnesweepTile, number: Int32) -> Int64:
        """The address of the status of this thread's digit, in tile `number` of the row."""
        statuses = histogram(job, self.dtype, job.rows.count, Int32(0))
        index = Int64(tile.row_number * job.tiles.count + number) * BINS + wide(block.thread())
        return statuses + 4 * index

    @cute.jit
    def publish_count(
        self, job: Job, code: KeyCode, counters: digits.Counters, tile: OnesweepTile, number: Int32
    ) -> tuple[Int32, Int32]:
        """Publish the tile's count of this thread's digit. Returns that count and, in a row's first
        tile, where the digit starts."""
        digit, count, before = block.thread(), Int32(0), Int32(0)
        for other in cutlass.range(counters.warps):
            count += Int32(load_shared(digits.counter(counters, digit, other), 4)[0])
        if tile.number == 0:
            turn = Int32(Uint64(code.least) >> Uint64(8 * number))
            before = self.digits_below(histogram(job, self.dtype, tile.row_number, number), turn)
        publish(
            self.status(job, tile, tile.number), _status(number, before + count, tile.number == 0)
        )
        return count, before

    def digits_below(self, totals: Int64, turn: Int32) -> Int32:
        """The `totals` count the digits as they were before `turn` was subtracted."""

        def total_of(digit: Int32, where: Boolean | None = None) -> Int32:
            return Int32(load_global(totals + 4 * wide(digit + turn & BINS - 1), 4, where)[0])

        own, lane = block.warp_index(), warp.lane()
        earlier = [total_of(lane + warp.SIZE * k, k < own) for k in range(BINS // warp.SIZE - 1)]
        count = total_of(block.thread())
        return warp.reduce("add", sum(earlier)) + warp.scan(count)[0]

    @cute.jit
    def look_back(self, job: Job, tile: OnesweepTile, number: Int32) -> Int32:
        """Where this tile's run of this thread's digit starts, after those of the earlier tiles."""
        before, unseen = Int32(0), tile.number
        while unseen > 0:
            before, unseen = self.read_statuses(
                self.status(job, tile, unseen), number, before, unseen
            )
        return before

    def read_statuses(self, beyond: Int64, number: Int32, before: Int32, unseen: Int32) -> Fields:
        """Add a few statuses, backwards, up to a running total or one that is not yet written."""
        steps = range(1, _LOOK_BACK + 1)
        words = [load_published(beyond - 4 * BINS * k, k <= unseen) for k in steps]
        going = Boolean(True)
        for word in words:
            word ^= _status(number, Int32(0), False)
            going &= (unseen > 0) & (word < Uint32(_ODD_PASS))
            before += select(going, Int32(word) & _RUNNING_TOTAL - 1, 0)
            unseen = select(going, select(word >= _RUNNING_TOTAL, 0, unseen - 1), unseen)
        return before, unseen

    def write(
        self, job: Job, code: KeyCode, tile: OnesweepTile, number: Int32, is_last: bool
    ) -> None:
        def fetch(position: Int32) -> Item:
            word, index = load_shared(tile.pairs + 8 * position, 8)
            digit = coding.digit_of(word, number & WORD_PASSES - 1)
            rank = position + Int32(
                load_shared(shared_base() + SORT_HEADER_BYTES + 4 * digit, 4)[0]
            )
            other_word = None
            if self.dtype == "int64":
                (other_word,) = load_shared(
                    tile.other_words + 4 * position, 4, code.passes > WORD_PASSES
                )
            return Item(rank, word, Int32(index), other_word)

        def copy(positions: list[Int32], nothing: Fields) -> Fields:
            items = list(map(fetch, positions))
            if is_last:
                self.finish(job.outputs, code, tile.row, items)
            for item in () if is_last else items:
                self.store_pair(job, code, tile, number, item)
            return nothing

        sweep(Walk(block.thread(), tile.count, warp.SIZE * job.tiles.warps, 4), copy, ())

    def store_pair(
        self, job: Job, code: KeyCode, tile: OnesweepTile, number: Int32, item: Item
    ) -> None:
        word, other_word = item.word, item.other_word
        if other_word is not None:
            high = split(coding.coded([word, other_word], self.dtype, code))[1]
            swaps = number == WORD_PASSES - 1
            word, other_word = select(swaps, high, word), select(swaps, word, other_word)
            target = self.other_words(job, tile, number + 1) + 4 * wide(item.rank)
            store_global(target, [other_word], code.passes > WORD_PASSES)
        target = self.buffer(job, code, tile, number + 1) + 8 * wide(item.rank)
        store_global(target, [word, item.index])

    def finish(self, outputs: Outputs, code: KeyCode, row: Row, items: list[Item]) -> None:
        def element(item: Item, kept: Boolean) -> Words:
            if item.other_word is None:
                return coding.decode(row, self.dtype, code, item.word, item.index, kept)
            whole, short = join(item.other_word, item.word), Uint64(item.word) + code.least
            key = select(code.passes > WORD_PASSES, whole, short)
            return element_of(key ^ code.flip, self.dtype)

        kept = [item.rank < outputs.options.keep for item in items]
        for item, words, where in zip(items, list(map(element, items, kept)), kept, strict=True):
            coding.write_result(outputs, row, self.dtype, item.rank, words, item.index, where)


def _status(number: Int32, count: Int32, is_total: Boolean | bool) -> Uint32:
    """Scratch starts as zeros, so the first pass sets the flag."""
    return Uint32(~number << 31 | count) | select(is_total, Uint32(_RUNNING_TOTAL), 0)
