"""Float32 rows of up to a few hundred thousand: a sample sort, which moves each element only twice.

1. A block sorts a sample of the row, and so chooses the splitters.
2. A block orders each tile of the row by bucket. It writes the tile to the same place in a buffer,
   and where each bucket's run starts to a table.
3. A block gathers each bucket's runs, sorts them in shared memory, and writes the results. The
   table also tells it how many elements come before its own.

No block waits for another, and nothing has to be cleared. The element that comes first has the
largest rank key, so the last bucket holds the first results. The rare bucket that does not fit is
sorted a part at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram, VisitRanked
from native_cutedsl.primitives.keys import element_of
from native_cutedsl.primitives.memory import (
    Words,
    advance,
    await_copies,
    fetch_add_shared,
    load_global,
    load_input,
    load_shared,
    lone_shared_base,
    raise_shared,
    start_cached_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import KEY_BYTES, LEVELS, WIDE, Level, histogram_end
from native_cutedsl.primitives.sort import WriteRanked, store_key
from native_cutedsl.ptx import (
    compute,
    divide,
    join,
    larger,
    leading_zeros,
    reinterpret,
    select,
    smaller,
    split,
)
from native_cutedsl.sorting import coding, samples
from native_cutedsl.sorting.coding import Outputs
from native_cutedsl.sorting.refining import RefiningSorter
from native_cutedsl.sorting.spec import (
    BUCKET_THREADS,
    SAMPLE_THREADS,
    BatchOffsets,
    BucketsGrid,
    BucketsSpec,
    Rows,
    SortOptions,
    sorter_bytes,
)
from native_cutedsl.sorting.teams import Row, row_at

_DTYPE = "float32"
_TILE_BINS = Histogram(BUCKET_THREADS, is_lone=True)

# The block's counters: the bucket's keys, those up to its end, and those of one part of it. The
# last is its longest run.
_TOTAL, _UP_TO_HERE, _COPIED, _LONGEST = range(4)


class BucketsJob(NamedTuple):
    source: Any
    outputs: Outputs
    buffer: Any
    """Each row's rank keys, tile by tile."""
    scratch: Any
    """Each row's splitters, and then each tile's table: 16 bits for each bucket, and its size."""
    rows: Rows
    grid: BucketsGrid
    levels: tuple[Level, ...]
    first_row: Any


def _row(job: BucketsJob, number: Int32) -> Row:
    return row_at(job.source, job.rows, job.levels, number, job.first_row)


def _splitters(job: BucketsJob, number: Int32) -> Int64:
    return job.scratch + KEY_BYTES * wide(number << job.grid.bucket_bits)


def _table(job: BucketsJob, number: Int32, tile: Int32) -> Int64:
    entries = (Int32(1) << job.grid.bucket_bits) + 1
    return _splitters(job, job.rows.count) + 2 * wide(number * job.grid.tiles + tile) * entries


def _keys(job: BucketsJob, number: Int32) -> Int64:
    return job.buffer + KEY_BYTES * wide(number) * wide(job.rows.length)


class Runs(NamedTuple):
    """Where a bucket's keys lie."""

    keys: Int64
    table: Int32
    """Shared memory, with 8 bytes for each tile: its run's start among the row's `keys`, and in
    two halves the run's place in the bucket and its length."""
    tiles: Int32
    lane_bits: Int32
    """Log2 of the threads that read a run together."""


class Buckets:
    def __init__(self, spec: BucketsSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        buffer: Int64,
        scratch: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        records = [Rows, BucketsGrid, SortOptions, BatchOffsets, *[Level] * LEVELS]
        rows, grid, options, offsets, *levels = read_records(table, records, WIDE)
        outputs = Outputs(values, indices, rows.out_stride, options)
        buffer += KEY_BYTES * wide(offsets.first_buffer) * wide(rows.length)
        job = BucketsJob(source, outputs, buffer, scratch, rows, grid, tuple(levels), offsets.rows)
        self.launch(job, stream)

    def launch(self, job: BucketsJob, stream: CUstream) -> None:
        spec, grid, rows = self.spec, job.grid, job.rows.count
        sample_bytes = sorter_bytes(SAMPLE_THREADS, Int32(1) << grid.sample_bits)
        tile_bytes = histogram_end(BUCKET_THREADS) + KEY_BYTES * spec.tile
        bucket_bytes = sorter_bytes(BUCKET_THREADS, grid.capacity) + 8 * BUCKET_THREADS
        for kernel, blocks, threads, smem, follows in (
            (self.choose_splitters, rows, SAMPLE_THREADS, sample_bytes, False),
            (self.order_tile, rows * grid.tiles, BUCKET_THREADS, tile_bytes, True),
            (self.sort_bucket, rows << grid.bucket_bits, BUCKET_THREADS, bucket_bytes, True),
        ):
            kernel(job).launch(
                grid=(blocks, 1, 1),
                block=(threads, 1, 1),
                min_blocks_per_mp=1024 // threads,
                preferred_smem_carveout=DEFAULT_CARVEOUT,
                smem=smem,
                use_pdl=follows and spec.overlap,
                stream=stream,
            )

    def rank_key(self, job: BucketsJob, element: Words, index: Int32) -> Uint64:
        word = coding.coded(element, _DTYPE, coding.plain_code(_DTYPE, job.outputs.options))
        return join(~(index << leading_zeros(job.rows.length)), ~word)

    @cute.kernel
    def choose_splitters(self, job: BucketsJob) -> None:
        self.sample(job, block.index())

    def sample(self, job: BucketsJob, number: Int32) -> None:
        grid, rank_key = job.grid, partial(self.rank_key, job)
        row, skipped_bits = _row(job, number), grid.sample_bits - grid.bucket_bits
        sorter = samples.draw_sample(row, _DTYPE, rank_key, grid.sample_bits)
        # Any sooner, the next launch's loads would hold up the sample's.
        block.follow_previous_launch(self.spec.overlap, is_followed=True)

        def write(position: Int32, key: Uint64, where: Boolean) -> None:
            bucket = position >> skipped_bits
            address = _splitters(job, number) + KEY_BYTES * wide(bucket)
            store_global(address, split(key), where & (bucket << skipped_bits == position))

        samples.sort_sample(sorter, Int32(0), sorter.count - 1, write)

    @cute.kernel
    def order_tile(self, job: BucketsJob) -> None:
        self.order(job, *divide(block.index(), job.grid.tiles))

    def order(self, job: BucketsJob, number: Int32, tile: Int32) -> None:
        """The tile's room in shared memory holds the splitters at first."""
        row, bits, first = _row(job, number), job.grid.bucket_bits, tile * self.spec.tile
        staged = lone_shared_base() + histogram_end(BUCKET_THREADS)
        indices = [first + block.thread() + at for at in range(0, self.spec.tile, BUCKET_THREADS)]
        _TILE_BINS.clear()
        # Predicates would crowd out those of the search, so the row's last element fills the tile.
        sources = [
            advance(row.start, smaller(i, row.length - 1), Int32(row.stride)) for i in indices
        ]
        elements = [load_input(source, 4) for source in sources]
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        samples.plant_tree(staged, _splitters(job, number), bits, BUCKET_THREADS)

        keys = list(map(partial(self.rank_key, job), elements, indices))
        places = []
        for index, bucket in zip(indices, samples.buckets_of(keys, staged, bits), strict=True):
            beyond = index - row.length  # such a filler follows the last bucket
            earlier = fetch_add_shared(_TILE_BINS.address(bucket), 1, beyond < 0)
            places.append(
                (select(beyond < 0, bucket, 1 << bits), select(beyond < 0, earlier, beyond))
            )
        block.sync()
        self.write_table(job, _table(job, number, tile))
        starts = [Int32(load_shared(_TILE_BINS.address(bucket), 4)[0]) for bucket, _ in places]
        for key, start, (_, earlier) in zip(keys, starts, places, strict=True):
            store_key(staged, start + earlier, key)
        block.sync()
        ordered = [load_shared(staged + KEY_BYTES * (i - first), KEY_BYTES) for i in indices]
        target, left = _keys(job, number) + KEY_BYTES * wide(indices[0]), row.length - indices[0]
        for at, words in zip(range(0, self.spec.tile, BUCKET_THREADS), ordered, strict=True):
            store_global(target + KEY_BYTES * at, words, at < left)

    def write_table(self, job: BucketsJob, table: Int64) -> None:
        """Turn the buckets' counts into their starts, in both memories. Ends with a barrier."""
        starts, _ = _TILE_BINS.starts(_TILE_BINS.load_own())
        _TILE_BINS.store_own(starts)
        for k, start in enumerate(starts):
            bucket = len(starts) * block.thread() + k
            store_global(table + 2 * wide(bucket), [start], bucket <= 1 << job.grid.bucket_bits, 2)
        block.sync()

    @cute.kernel
    def sort_bucket(self, job: BucketsJob) -> None:
        grid, last = job.grid, (Int32(1) << job.grid.bucket_bits) - 1
        # From the last row to the first, since L2 still holds what was written last.
        number = job.rows.count - 1 - (block.index() >> grid.bucket_bits)
        bucket = block.index() & last
        sorter = RefiningSorter.at_start(BUCKET_THREADS, grid.capacity)
        histogram, row = sorter.histogram, _row(job, number)
        histogram.clear()
        store_shared(histogram.counter(0), [0] * 4, block.thread() == 0)
        block.sync()
        block.follow_previous_launch(self.spec.overlap)
        bottom = samples.load_splitter(_splitters(job, number), bucket, bucket > 0)
        top = samples.load_splitter(_splitters(job, number), bucket + 1, bucket < last) - 1
        runs, total, done = self.list_runs(job, histogram, number, bucket)

        end = done + total
        stop = smaller(end, job.outputs.options.keep)
        while done < stop:
            low, high, count = bottom, top, total
            if total <= grid.capacity:
                self.copy_all(runs, sorter)
            else:
                low, count = self.copy_best(runs, sorter, end - done, bottom, top)
            part, top = replace(sorter, count=count), low - 1
            if (bucket == 0) | (bucket == last):  # which lack a splitter
                least, greatest = part.bounds()
                low, high = larger(low, least), smaller(high, greatest)
            part.write_best(smaller(count, stop - done), low, high, self.writer(job, row, done))
            done += count
            if done < stop:
                block.sync()
                histogram.clear()
                block.sync()

    @cute.jit
    def list_runs(
        self, job: BucketsJob, histogram: Histogram, number: Int32, bucket: Int32
    ) -> tuple[Runs, Int32, Int32]:
        """A thread reads each tile's table. Also returns the number of the bucket's keys, and the
        rank of its first result."""
        tile, tiles, is_leader = block.thread(), job.grid.tiles, warp.lane() == 0
        table = lone_shared_base() + sorter_bytes(BUCKET_THREADS, job.grid.capacity)
        if tile - warp.lane() < tiles:
            entry = _table(job, number, tile) + 2 * wide(bucket)
            first, end = [Int32(load_global(entry + at, 2, tile < tiles)[0]) for at in (0, 2)]
            before, total = warp.scan(end - first)
            before += warp.broadcast(
                fetch_add_shared(histogram.counter(_TOTAL), total, is_leader), 0
            )
            fetch_add_shared(histogram.counter(_UP_TO_HERE), warp.reduce("add", end), is_leader)
            raise_shared(histogram.counter(_LONGEST), warp.reduce("max", end - first), is_leader)
            store_shared(
                table + 8 * tile, [tile * self.spec.tile + first, before << 16 | end - first]
            )
        block.sync()
        total, up_to_here, _, longest = map(Int32, load_shared(histogram.counter(0), 16))
        lane_bits = smaller(30 - leading_zeros(longest | 8), Int32(5))  # about half as many
        runs = Runs(_keys(job, number), table, tiles, lane_bits)
        return runs, total, job.rows.length - up_to_here

    @cute.jit
    def sweep_runs(self, runs: Runs, visit: Callable[[Int64, Int32], None]) -> None:
        """`visit(address, place)` gets each key's address, and its place in a bucket that fits."""
        lanes, teams = Int32(1) << runs.lane_bits, BUCKET_THREADS >> runs.lane_bits
        for tile in cutlass.range(block.thread() >> runs.lane_bits, runs.tiles, teams, unroll=1):
            start, both = map(Int32, load_shared(runs.table + 8 * tile, 8))
            for at in cutlass.range(block.thread() & lanes - 1, both & 0xFFFF, lanes, unroll=1):
                visit(advance(runs.keys, start + at, KEY_BYTES), (both >> 16) + at)

    def copy_all(self, runs: Runs, sorter: RefiningSorter) -> None:
        def copy(address: Int64, place: Int32) -> None:
            start_cached_copy(sorter.keys + KEY_BYTES * place, address, size=KEY_BYTES)

        self.sweep_runs(runs, copy)
        await_copies()
        block.sync()

    def sweep_keys(self, runs: Runs, visit: VisitRanked) -> None:
        def read(address: Int64, _: Int32) -> None:
            visit([join(*load_global(address, KEY_BYTES))], [Boolean(True)])

        self.sweep_runs(runs, read)

    @cute.jit
    def copy_best(
        self, runs: Runs, sorter: RefiningSorter, left: Int32, bottom: Uint64, top: Uint64
    ) -> tuple[Uint64, Int32]:
        """Copy the best of the `left` keys up to `top` that fit. Returns their bound and count."""
        histogram, room, each = sorter.histogram, sorter.count, partial(self.sweep_keys, runs)
        if left > room:
            bottom = histogram.find_bar(each, room - (room >> 2), room, bottom, bottom, top)
        block.sync()
        store_shared(histogram.counter(_COPIED), [0], block.thread() == 0)
        block.sync()
        each(partial(_append, sorter, bottom, top))
        block.sync()
        return bottom, Int32(load_shared(histogram.counter(_COPIED), 4)[0])

    def writer(self, job: BucketsJob, row: Row, first: Int32) -> WriteRanked:
        """As `coding.write_result`, in fewer instructions: the plan sees to 32-bit strides."""
        outputs, shift = job.outputs, Uint32(leading_zeros(job.rows.length))
        flip, stride = ~coding.plain_code(_DTYPE, outputs.options).flip, Int32(outputs.stride)
        position = row.target + wide(first) * outputs.stride
        values, indices = outputs.values + 4 * position, outputs.indices + 8 * position

        def write(rank: Int32, rank_key: Uint64, where: Boolean) -> None:
            low, high = split(rank_key)
            index, (bits,) = Int32(~low >> shift), element_of(high ^ flip, _DTYPE)
            # Zeros and NaNs share their keys, and are read again.
            is_shared = compute("setp.equ.f32", Boolean, reinterpret(bits, Float32), Float32(0))
            source = advance(row.start, index, Int32(row.stride))
            (bits,) = load_input(source, 4, where & is_shared, bits)
            store_global(advance(values, rank, 4 * stride), [bits], where)
            store_global(advance(indices, rank, 8 * stride), [index, 0], where)

        return write


def _append(
    sorter: RefiningSorter, bottom: Uint64, top: Uint64, keys: list[Uint64], _: list[Boolean]
) -> None:
    for key in keys:
        inside = (key >= bottom) & (key <= top)
        place = fetch_add_shared(sorter.histogram.counter(_COPIED), 1, inside)
        store_key(sorter.keys, place, key, inside)
