"""Combine the values of each *run* of equal keys in a sorted list, and write it to the table.

The list is cut into equal chunks whatever its runs, so a row that gets most of the values costs
nothing extra. A thread walks one chunk, in one column of pieces. The thread that sees a run start
folds the table's old value into it, and the one that sees the next run start writes the result.

What a chunk has before its first start is its *head*, and what follows its last start is its
*tail*. A block joins its threads' tails to the heads that follow them. Its own head and tail are
left over, and those of all blocks form a second, short sorted list: the *partials*. The same kernel
finishes them in one block for each tile of columns.

Before the list and after it the key is `NO_KEY`, so every run starts and ends within the grid.
The order of operations depends on the sizes and the keys alone.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import Number, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, locate, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    Words,
    advance,
    load_global,
    load_input,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import LEVELS, WIDE, Level
from native_cutedsl.ptx import divide, select, smaller
from native_ops_index.kernels.combiners import Accumulator
from native_ops_index.spec import (
    NO_KEY,
    RUN_UNROLL,
    THREADS,
    RunGrid,
    RunOptions,
    RunsSpec,
)


class BagInputs(NamedTuple):
    """For the gradient of `embedding_bag`, where many entries share a row of values."""

    numbers: Any
    """Each index's bag."""
    sizes: Any
    """Null unless the bags are means."""
    weights: Any
    """Each index's factor, or null."""


class RunJob(NamedTuple):
    table: Any
    values: Any
    keys: Any
    positions: Any
    """Where each entry of the sorted list was before the sort, as int64."""
    partials: Any
    partial_keys: Any
    bags: BagInputs
    scale: Any
    grid: RunGrid
    options: RunOptions
    columns: tuple[Level, ...]
    """From a column to its offsets in the table and in the values."""
    rows: tuple[Level, ...]
    """From a position to its offset in the values."""


class Share(NamedTuple):
    """A thread's part of the work."""

    block: Int32
    slice: Int32
    column: Int32
    count: Int32
    """Of the list's entries, or 0 in a thread that has no column."""
    table: Int64
    values: Int64
    """This and `table` are the column's addresses."""
    has_pieces: list[Boolean]
    """Near the end of a row, the later ones do not exist."""


class Entries(NamedTuple):
    keys: list[Int32]
    positions: list[Int32]


class Runs:
    def __init__(self, spec: RunsSpec) -> None:
        self.spec, self.accumulator = spec, Accumulator(spec.recipe)
        self.piece_bytes, self.slot_bytes = spec.recipe.piece_bytes, spec.recipe.slot_bytes

    @cute.jit
    def __call__(
        self,
        table: Int64,
        values: Int64,
        keys: Int64,
        positions: Int64,
        partials: Int64,
        partial_keys: Int64,
        bag_numbers: Int64,
        bag_sizes: Int64,
        weights: Int64,
        scale: Float64,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        records = [RunGrid, RunOptions, *[Level] * (2 * LEVELS)]
        grid, options, *levels = read_records(sizes, records, (*WIDE, "table_step", "values_step"))
        lists = table, values, keys, positions, partials, partial_keys
        bags, factor = BagInputs(bag_numbers, bag_sizes, weights), self.accumulator.number(scale)
        columns, rows = tuple(levels[:LEVELS]), tuple(levels[LEVELS:])
        self.combine(RunJob(*lists, bags, factor, grid, options, columns, rows)).launch(
            grid=(grid.blocks * grid.tiles, 1, 1),
            block=(grid.slices * grid.lanes, 1, 1),
            max_number_threads=(THREADS, 1, 1),
            min_blocks_per_mp=self.spec.recipe.blocks_per_sm,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=THREADS * (2 * self.slot_bytes + 4),
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def combine(self, job: RunJob) -> None:
        self.combine_chunks(job)

    def combine_chunks(self, job: RunJob) -> None:
        grid, share = job.grid, self.share(job)
        start = (share.block * grid.slices + share.slice) * grid.chunk
        block.follow_previous_launch(self.spec.overlap, is_followed=grid.blocks > 1)

        follows = (start > 0) & (start <= share.count)
        head_key = Int32(load_global(job.keys + 4 * wide(start) - 4, 4, follows, NO_KEY)[0])
        stop = smaller(start + grid.chunk, share.count + 1)
        state = self.accumulator.empty(), head_key, Boolean(False), self.fetch(job, share, start)
        walk = Walk(start, stop, Int32(RUN_UNROLL))
        tail, tail_key, has_start, _ = sweep(walk, partial(self.step, job, share), state)

        self.scan_tails(grid.lanes, tail, has_start)
        self.finish_head(job, share, head_key, has_start)
        self.leave_partials(job, share, head_key, tail_key)

    def share(self, job: RunJob) -> Share:
        grid = job.grid
        number, tile = divide(block.index(), grid.tiles)
        own_slice, lane = divide(block.thread(), grid.lanes)
        column = tile * grid.lanes + lane
        count = select(column < grid.columns, grid.count, 0)
        in_table, in_values = locate(job.columns, column)
        along, spacing = split_by(job.columns[0], column)[1], job.columns[0].size
        later = range(1, self.spec.recipe.pieces)
        has_pieces = [Boolean(True), *(along + k * spacing < job.options.row_pieces for k in later)]
        addresses = job.table + in_table, job.values + in_values
        return Share(number, own_slice, column, count, *addresses, has_pieces)

    def spread(
        self, share: Share, first: Int64, step: Int64, where: Boolean
    ) -> list[tuple[Int64, Boolean]]:
        """The address of each of the thread's pieces of a row, and whether to access it."""
        return [(first + k * step, where & exists) for k, exists in enumerate(share.has_pieces)]

    # Walking a chunk

    def fetch(self, job: RunJob, share: Share, first: Int32) -> Entries:
        """Both lists are padded to whole steps, so they are read as vectors."""
        exists = first < share.count

        def vectors(start: Int64, itemsize: int) -> list[Int32]:
            address, offsets = start + itemsize * wide(first), range(0, itemsize * RUN_UNROLL, 16)
            words = [word for at in offsets for word in load_global(address + at, 16, exists)]
            return list(map(Int32, words[:: itemsize // 4]))

        if self.spec.source == "partials":
            return Entries(vectors(job.keys, 4), [first + k for k in range(RUN_UNROLL)])
        return Entries(vectors(job.keys, 4), vectors(job.positions, 8))

    def step(self, job: RunJob, share: Share, firsts: list[Int32], state: Any) -> Any:
        """All of a step's loads are in flight together, with the next step's entries."""
        (first,), (acc, key, has_start, (keys, positions)) = firsts, state
        keys = [select(first + k < share.count, own, NO_KEY) for k, own in enumerate(keys)]
        earlier = [key, *keys[:-1]]
        starts = [own != before for own, before in zip(keys, earlier, strict=True)]

        terms = self.load_terms(job, share, positions, [own != NO_KEY for own in keys])
        olds = [self.load_old(job, share, *pair) for pair in zip(keys, starts, strict=True)]
        following = self.fetch(job, share, first + RUN_UNROLL)
        for before, is_start, term, old in zip(earlier, starts, terms, olds, strict=True):
            start_run = partial(self.start_run, job, share, before, old)
            acc, has_start = when(is_start, start_run, (acc, has_start))
            acc = self.accumulator.combine(acc, term())
        return acc, keys[-1], has_start, following

    def load_terms(
        self, job: RunJob, share: Share, positions: list[Int32], exist: list[Boolean]
    ) -> list[Any]:
        """For each entry, a function that gives its accumulator. Widening waits for the load."""
        if self.spec.source == "partials":
            slots = [self.partial_slot(job, job.values, share, entry) for entry in positions]
            accs = map(partial(self.accumulator.restore, load_global), slots, exist)
            return [partial(tuple, acc) for acc in accs]
        scales = [job.scale] * len(positions)
        if self.spec.source == "bags":
            positions, scales = self.look_up_bags(job, positions, exist)
        addresses = [share.values + locate(job.rows, position)[0] for position in positions]
        terms = []
        for address, exists, scale in zip(addresses, exist, scales, strict=True):
            places = self.spread(share, address, job.options.values_step, exists)
            pieces = [load_input(at, self.piece_bytes, where) for at, where in places]
            terms.append(partial(self.accumulator.of, pieces, scale))
        return terms

    def look_up_bags(
        self, job: RunJob, positions: list[Int32], exist: list[Boolean]
    ) -> tuple[list[Int32], list[Number]]:
        """Each entry's bag, and the factor on that bag's gradient."""
        dtype, inputs, options = self.spec.recipe.dtype, job.bags, job.options

        def integer(start: Int64, number: Int32, where: Boolean) -> Int32:
            return Int32(load_input(advance(start, number, options.bag_itemsize), 4, where, 1)[0])

        def weight(position: Int32, exists: Boolean) -> Number:
            address, is_given = (
                advance(inputs.weights, position, options.weight_stride),
                inputs.weights != 0,
            )
            (value,) = unpack(load_input(address, ITEMSIZE[dtype], exists & is_given), dtype, 1)
            return select(is_given, value, 1.0)

        bags = list(map(partial(integer, inputs.numbers), positions, exist))
        weights = list(map(weight, positions, exist))
        are_means = [exists & (inputs.sizes != 0) for exists in exist]
        sizes = map(
            self.accumulator.number, list(map(partial(integer, inputs.sizes), bags, are_means))
        )
        return bags, [factor / size for factor, size in zip(weights, sizes, strict=True)]

    def load_old(
        self, job: RunJob, share: Share, key: Int32, is_start: Boolean
    ) -> list[Words] | None:
        if self.spec.source != "values" or self.spec.recipe.kind == "last":
            return None
        is_wanted = is_start & (key != NO_KEY) & (job.options.include_self != 0)
        address = advance(share.table, key, job.options.key_bytes)
        pieces = self.spread(share, address, job.options.table_step, is_wanted)
        return [load_global(at, self.piece_bytes, where) for at, where in pieces]

    def start_run(
        self, job: RunJob, share: Share, ended: Int32, old: list[Words] | None, state: Any
    ) -> tuple[Fields, Boolean]:
        """The run of the key `ended` is complete, unless it is the chunk's head."""
        (acc, has_start), fresh = state, self.accumulator.empty()
        self.accumulator.save(store_shared, self.head_slot(), acc, ~has_start)
        self.write(job, share, ended, acc, has_start)
        if old is not None:
            both = zip(self.accumulator.of(old), fresh, strict=True)
            fresh = tuple(select(job.options.include_self != 0, a, b) for a, b in both)
        return fresh, Boolean(True)

    def write(self, job: RunJob, share: Share, key: Int32, acc: Fields, where: Boolean) -> None:
        address = advance(share.table, key, job.options.key_bytes)
        pieces = self.spread(share, address, job.options.table_step, where & (key != NO_KEY))
        for (at, exists), words in zip(pieces, self.accumulator.results(acc), strict=True):
            store_global(at, words, exists, self.piece_bytes)

    # Joining a block's chunks. Shared memory holds each thread's head, its carry, and its flag.

    def head_slot(self) -> Int32:
        return shared_base() + block.thread() * self.slot_bytes

    def put_carry(self, acc: Fields, has_start: Boolean) -> None:
        self.accumulator.save(store_shared, self.head_slot() + THREADS * self.slot_bytes, acc)
        flags = shared_base() + 2 * THREADS * self.slot_bytes
        store_shared(flags + 4 * block.thread(), [select(has_start, Int32(1), 0)])

    def get_carry(self, distance: Int32) -> tuple[Fields, Boolean]:
        """That of the thread `distance` before this one. Before the first, it is empty."""
        thread = block.thread() - distance
        slot, exists = shared_base() + (THREADS + thread) * self.slot_bytes, thread >= 0
        both = zip(
            self.accumulator.restore(load_shared, slot, exists),
            self.accumulator.empty(),
            strict=True,
        )
        flags = shared_base() + 2 * THREADS * self.slot_bytes
        (flag,) = load_shared(flags + 4 * thread, 4, exists)
        return tuple(select(exists, a, b) for a, b in both), flag != 0

    @cute.jit
    def scan_tails(self, lanes: Int32, carry: Fields, has_start: Boolean) -> None:
        """Make each thread's carry all that the block has of its last run, up to its chunk's end.
        Its flag tells whether that run starts in the block. Short runs need no round at all."""
        distance = lanes
        self.put_carry(carry, has_start)
        goes_on = block.sync_any(~has_start & (block.thread() >= distance))
        while goes_on:
            earlier, starts_there = self.get_carry(distance)
            block.sync()
            if ~has_start:
                carry, has_start = self.accumulator.combine(earlier, carry), starts_there
            distance *= 2
            self.put_carry(carry, has_start)
            goes_on = block.sync_any(~has_start & (block.thread() >= distance))

    @cute.jit
    def finish_head(self, job: RunJob, share: Share, key: Int32, has_start: Boolean) -> None:
        if has_start:
            carry, starts_in_block = self.get_carry(job.grid.lanes)
            head = self.accumulator.restore(load_shared, self.head_slot())
            total = self.accumulator.combine(carry, head)
            self.write(job, share, key, total, starts_in_block)
            slot = self.partial_slot(job, job.partials, share, 2 * share.block)
            self.accumulator.save(
                store_global, slot, total, ~starts_in_block & (job.grid.blocks > 1)
            )

    @cute.jit
    def leave_partials(self, job: RunJob, share: Share, head_key: Int32, tail_key: Int32) -> None:
        """The block's tail, and both keys. In a block without a start, all is tail."""
        if (job.grid.blocks > 1) & (share.count > 0):
            entry, is_last = 2 * share.block, share.slice == job.grid.slices - 1
            keys, writes_keys = job.partial_keys + 4 * wide(entry), share.column == 0
            store_global(keys, [head_key], writes_keys & (share.slice == 0))
            store_global(keys + 4, [tail_key], writes_keys & is_last)
            tail, has_start = self.get_carry(Int32(0))
            head_slot = self.partial_slot(job, job.partials, share, entry)
            tail_slot = self.partial_slot(job, job.partials, share, entry + 1)
            self.accumulator.save(
                store_global, head_slot, self.accumulator.empty(), is_last & ~has_start
            )
            self.accumulator.save(store_global, tail_slot, tail, is_last)

    def partial_slot(self, job: RunJob, start: Int64, share: Share, entry: Int32) -> Int64:
        return advance(start, entry * job.grid.columns + share.column, Int32(self.slot_bytes))
