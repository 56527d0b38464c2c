"""Long rows: a sample brackets the rank that is sought, so that the row is read only once.

1. A block sorts a sample of the row. The rank's place in it, give or take four standard deviations,
   is the bracket, which splitters cut into buckets.
2. The grid reads the row. Each warp counts its keys below the bracket, and lists those inside, the
   *candidates*: a few in a hundred, whatever the data. It then counts these by bucket.
3. The totals show which bucket has the rank. Its candidates are copied to a list of *finalists*.
4. A block finds the element among those.

The result never depends on the sample. A warp whose list overflows reads its part of the row again.
If the bracket misses, about once in 20,000 searches, the last block searches the whole row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram, VisitRanked
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import is_nan, key_of
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import (
    add_global,
    advance,
    fetch_add_global,
    fetch_add_shared,
    increment_shared,
    load_global,
    load_input,
    load_shared,
    lone_shared_base,
    prefetch_global,
    raise_global,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import (
    HEADER_BYTES,
    KEY_BYTES,
    LEVELS,
    WIDE,
    Level,
    histogram_end,
)
from native_cutedsl.primitives.sort import load_key, store_key
from native_cutedsl.ptx import (
    bit_mask,
    compute,
    count_if,
    divide,
    larger,
    popcount,
    select,
    smaller,
    split,
    take_bit,
)
from native_cutedsl.sorting import samples
from native_cutedsl.sorting.coding import RANGE, keys_of_range, range_of_block, widen_range
from native_cutedsl.sorting.spec import SAMPLE_THREADS, Rows, sorter_bytes
from native_cutedsl.sorting.teams import Row, load_element, row_at
from native_ops_sort.kernels import candidates
from native_ops_sort.kernels.candidates import (
    SPLITTERS,
    TALLIES,
    TOTALS,
    BracketJob,
    Bucket,
    KeyList,
    Search,
)
from native_ops_sort.kernels.ranks import Job, target_ranks, write_found
from native_ops_sort.spec import (
    BRACKET_BUCKETS,
    BRACKET_THREADS,
    DEVIATIONS,
    NANS_ARE_SKIPPED,
    SPARE_SAMPLES,
    WARP_TILE,
    BracketGrid,
    BracketSpec,
    Request,
)

_HISTOGRAM = Histogram(BRACKET_THREADS, is_lone=True)
_BUCKET_BITS = BRACKET_BUCKETS.bit_length() - 1
_ITEMS = WARP_TILE // warp.SIZE
_STAGED = 160  # candidates of a tile that gather in shared memory
_CROWD = 128  # which is large, since few of the sample's keys need their exact place

# Shared memory for listing the candidates: the header, the buckets' counts, the splitters, and the
# warps' stages.
_TREE = HEADER_BYTES + 4 * BRACKET_BUCKETS
_STAGES = _TREE + KEY_BYTES * BRACKET_BUCKETS


class Bracket:
    def __init__(self, spec: BracketSpec) -> None:
        self.spec, self.dtype = spec, spec.dtype

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        quantiles: Int64,
        q: Float64,
        scratch: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        records = [Rows, Request, BracketGrid, *[Level] * LEVELS]
        rows, request, grid, *levels = read_records(table, records, WIDE)
        common = Job(source, values, indices, quantiles, Float32(q), request)
        for row in cutlass.range(0, rows.count, grid.rows, unroll=1):
            some = Rows(smaller(rows.count - row, grid.rows), *rows[1:])
            for query in cutlass.range(0, request.queries, grid.queries, unroll=1):
                part = row, query, smaller(request.queries - query, grid.queries)
                for stage in cutlass.range(2 if self.dtype == "int64" else 1, unroll=1):
                    job = BracketJob(common, scratch, some, grid, tuple(levels), *part, stage)
                    self.launch(job, stream)

    def launch(self, job: BracketJob, stream: CUstream) -> None:
        searches, size = job.rows.count * job.queries, Int32(1) << job.grid.sample_bits
        sample_bytes = sorter_bytes(SAMPLE_THREADS, size) + KEY_BYTES * size
        splits, stage_bytes = (
            searches * job.grid.splits,
            KEY_BYTES * _STAGED * BRACKET_THREADS // warp.SIZE,
        )
        for kernel, blocks, threads, smem, follows in (
            (self.choose_bracket, job.rows.count, SAMPLE_THREADS, sample_bytes, False),
            (self.list_candidates, splits, BRACKET_THREADS, _STAGES + stage_bytes, True),
            (self.list_finalists, splits, BRACKET_THREADS, HEADER_BYTES, True),
            (self.finish, searches, BRACKET_THREADS, histogram_end(BRACKET_THREADS), True),
        ):
            kernel(job).launch(
                grid=(blocks, 1, 1),
                block=(threads, 1, 1),
                min_blocks_per_mp=1024 // threads,
                preferred_smem_carveout=DEFAULT_CARVEOUT,
                smem=smem,
                use_pdl=follows and self.spec.overlap,
                stream=stream,
            )

    def search(self, job: BracketJob, number: Int32, query: Int32) -> Search:
        """Stage 0 has ended before stage 1's first launch, so this need not wait for that one."""
        scratch = job.scratch + wide(number * job.queries + query) * job.grid.stride
        high_word = Uint32(0)
        if self.dtype == "int64":
            (high_word,) = load_global(candidates.high_word_address(scratch), 4, job.stage > 0)
        row = row_at(job.common.source, job.rows, job.levels, number, job.first_row)
        return Search(row, job.first_query + query, scratch, high_word, job.stage)

    def own_split(self, job: BracketJob) -> tuple[Search, Int32]:
        """Neighbouring blocks read the same tiles for different queries, and share them in L2."""
        rest, query = divide(block.index(), job.queries)
        number, split_index = divide(rest, job.grid.splits)
        return self.search(job, number, query), split_index

    # 1. The bracket.

    @cute.kernel
    def choose_bracket(self, job: BracketJob) -> None:
        search = self.search(job, block.index(), Int32(0))
        rank_key = partial(candidates.rank_key, search, self.dtype)
        sorter = samples.draw_sample(search.row, self.dtype, rank_key, job.grid.sample_bits)
        # Any sooner, the next launch's prefetches would hold up the sample's loads.
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        nans = Int32(0)
        if job.common.request.nans == NANS_ARE_SKIPPED:
            for position in range(block.thread(), sorter.count, SAMPLE_THREADS):
                nans = count_if(nans, is_nan(split(load_key(sorter.keys, position))[1], self.dtype))
            nans = sorter.histogram.reduce(["add"], [nans])[0]
            block.sync()
        first, last = sorter.count - 1, Int32(0)
        for query in cutlass.range(job.queries, unroll=1):
            low, high = self.places(job, job.first_query + query, nans)
            first, last = smaller(first, low), larger(last, high)
        ordered = sorter.spare + KEY_BYTES * sorter.count
        first, last = larger(first, Int32(0)), smaller(last, sorter.count - 1)
        samples.sort_sample(replace(sorter, crowd=_CROWD), first, last, partial(store_key, ordered))
        block.sync()
        if block.thread() < SPLITTERS // 4:
            for query in cutlass.range(job.queries, unroll=1):
                self.write_splitters(job, self.search(job, block.index(), query), ordered, nans)

    def places(self, job: BracketJob, query: Int32, nans: Int32) -> tuple[Int32, Int32]:
        """The bracket's ends in a sorted sample that has so many `nans`. An open end lies just
        outside the sample."""
        n, bits = job.rows.length, job.grid.sample_bits
        size, expected_nans = Int32(1) << bits, Int32(wide(nans) * wide(n) >> wide(bits))
        rank = target_ranks(job.common, self.spec.mode, n, expected_nans, query).ranks[0]
        share = compute("div.approx.f32", Float32, Float32(rank), Float32(n))
        variance = abs(share * (1 - share)) * Float32(size)
        margin = Int32(DEVIATIONS * compute("sqrt.approx.f32", Float32, variance)) + SPARE_SAMPLES
        middle = Int32(share * Float32(size))
        return larger(middle - margin, Int32(-1)), smaller(middle + margin, size)

    def write_splitters(self, job: BracketJob, search: Search, ordered: Int32, nans: Int32) -> None:
        """From the `ordered` sample. Also zeroes the search's counts."""
        own, size = block.thread(), Int32(1) << job.grid.sample_bits
        first, last = self.places(job, search.query, nans)
        position = first + (own * (last - first) >> _BUCKET_BITS)
        key = load_key(ordered, position, Uint32(position) < Uint32(size))
        key = select(position < size, key, 2**64 - 1)
        store_global(
            search.scratch + SPLITTERS + KEY_BYTES * wide(own), split(key), own <= BRACKET_BUCKETS
        )
        store_global(search.scratch + 4 * wide(own), [0])

    # 2. The candidates.

    @cute.kernel
    def list_candidates(self, job: BracketJob) -> None:
        self.sift(job, *self.own_split(job))

    def sift(self, job: BracketJob, search: Search, split_index: Int32) -> None:
        own, row, tree = block.thread(), search.row, lone_shared_base() + _TREE
        keys = candidates.warp_keys(job, search, split_index, block.warp_index(), Int32(0))
        self.prefetch(row, keys.first)  # memory would be idle while the sample is sorted
        store_shared(_HISTOGRAM.address(own), [0], own < BRACKET_BUCKETS)
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        splitters = search.scratch + SPLITTERS
        bottom, top = (samples.load_splitter(splitters, Int32(end)) for end in (0, BRACKET_BUCKETS))
        samples.plant_tree(tree, splitters, Int32(_BUCKET_BITS), BRACKET_THREADS)

        sift_tile = partial(self.sift_tile, job, search, keys, bottom, top)
        walk = Walk(keys.first, row.length, keys.pitch)
        count, *tallies = sweep(walk, sift_tile, (Int32(0), Int32(0), Int32(0), Uint32(0)))
        store_global(keys.address - KEY_BYTES, [count], warp.lane() == 0)
        warp.sync()

        def add(found: list[Uint64], exist: list[Boolean], nothing: Fields) -> Fields:
            buckets = samples.buckets_of(found, tree, Int32(_BUCKET_BITS))
            for key, exists, bucket in zip(found, exist, buckets, strict=True):
                increment_shared(_HISTOGRAM.address(bucket), exists & (key >= bottom) & (key < top))
            return nothing

        keys = candidates.warp_keys(job, search, split_index, block.warp_index(), count)
        candidates.sweep_keys(search, self.dtype, keys, warp.lane(), warp.SIZE, add, ())
        below, nans, first_nan = _HISTOGRAM.reduce(["add", "add", "max"], tallies)
        add_global(search.scratch + TALLIES, below, own == 0)
        add_global(search.scratch + TALLIES + 4, nans, (own == 0) & (nans > 0))
        raise_global(search.scratch + TALLIES + 8, first_nan, (own == 0) & (nans > 0))
        (count,) = load_shared(_HISTOGRAM.address(own), 4, own < BRACKET_BUCKETS)
        earlier = fetch_add_global(search.scratch + TOTALS + 4 * wide(own), count, count > 0)
        store_global(
            candidates.block_area(job, search, split_index) + 4 * wide(own),
            [earlier],
            own < BRACKET_BUCKETS,
        )

    def prefetch(self, row: Row, start: Int32) -> None:
        index = start + warp.lane() * _ITEMS
        prefetch_global(row.start + wide(index) * ITEMSIZE[self.dtype], index < row.length)

    def sift_tile(
        self,
        job: BracketJob,
        search: Search,
        listed: KeyList,
        bottom: Uint64,
        top: Uint64,
        start: list[Int32],
        state: Fields,
    ) -> Fields:
        """The state is the warp's number of candidates, and this lane's tallies. The row's last
        tile is moved back to lie inside it, so that no load needs a test."""
        (count, below, *nan_tallies), row, itemsize = state, search.row, ITEMSIZE[self.dtype]
        first = smaller(start[0], row.length - WARP_TILE) + warp.lane()
        is_new = Uint32((1 << _ITEMS) - 1) & Uint32(-1 << (start[0] - first + warp.SIZE - 1 >> 5))
        offsets, address = range(0, WARP_TILE, warp.SIZE), row.start + wide(first) * itemsize
        elements = [load_input(address + offset * itemsize, itemsize) for offset in offsets]
        self.prefetch(row, start[0] + listed.pitch)
        keys = [
            candidates.rank_key(search, self.dtype, element, first, offset)
            for element, offset in zip(elements, offsets, strict=True)
        ]
        reach, beyond = (bit_mask([key >= bound for key in keys]) for bound in (bottom, top))

        def tally_nans(tallies: Fields) -> Fields:
            mask = bit_mask([is_nan(split(key)[1], self.dtype) for key in keys]) & is_new
            index = first + warp.SIZE * compute("bfind.u32", Int32, mask & 0 - mask)
            return tallies[0] + popcount(mask), larger(
                tallies[1], select(mask != 0, Uint32(~index), 0)
            )

        if self.dtype in FLOATS:
            highest = reduce(larger, [split(key)[1] for key in keys])
            nan_tallies = when(is_nan(highest, self.dtype), tally_nans, tuple(nan_tallies))
        inside = reach & ~beyond & is_new
        count = self.append(job, search, listed.address, count, first, inside)
        return count, below + popcount(~reach & is_new), *nan_tallies

    @cute.jit
    def append(
        self,
        job: BracketJob,
        search: Search,
        listed: Int64,
        count: Int32,
        first: Int32,
        mask: Uint32,
    ) -> Int32:
        """Add the elements in each lane's `mask` to the warp's list, if they fit. Returns the new
        `count`. They gather in shared memory, since L2 is slow to take parts of sectors."""
        position, total = warp.scan(popcount(mask))
        stage = lone_shared_base() + _STAGES + KEY_BYTES * _STAGED * block.warp_index()
        itemsize, end = ITEMSIZE[self.dtype], select(count + total <= job.grid.candidates, total, 0)
        for done in cutlass.range(0, end, _STAGED, unroll=1):
            while (mask != 0) & (position < done + _STAGED):
                # Registers cannot be indexed at run time, so it comes from the cache again.
                bit, mask = take_bit(mask)
                index = first + warp.SIZE * bit
                element = load_input(advance(search.row.start, index, itemsize), itemsize)
                store_key(
                    stage, position - done, candidates.rank_key(search, self.dtype, element, index)
                )
                position += 1
            warp.sync()
            for at in cutlass.range(warp.lane(), smaller(end - done, _STAGED), warp.SIZE, unroll=1):
                store_global(
                    advance(listed, count + done + at, KEY_BYTES), split(load_key(stage, at))
                )
            warp.sync()
        return count + total

    # 3. The finalists.

    @cute.kernel
    def list_finalists(self, job: BracketJob) -> None:
        search, split_index = self.own_split(job)
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        listed = candidates.warp_list(job, search, split_index, block.warp_index())
        count = Int32(load_global(listed - KEY_BYTES, 4)[0])
        bucket = candidates.find_bucket(job, search, self.spec.mode)
        if bucket.is_listed:
            earlier = candidates.block_area(job, search, split_index) + 4 * wide(bucket.number)
            store_shared(lone_shared_base(), load_global(earlier, 4), block.thread() == 0)
            block.sync()
            keys = candidates.warp_keys(job, search, split_index, block.warp_index(), count)
            copy = partial(_copy_finalists, search, bucket)
            candidates.sweep_keys(search, self.dtype, keys, warp.lane(), warp.SIZE, copy, ())

    # 4. The element.

    @cute.kernel
    def finish(self, job: BracketJob) -> None:
        _HISTOGRAM.clear()
        block.sync()
        self.answer(job, self.search(job, *divide(block.index(), job.queries)))

    def answer(self, job: BracketJob, search: Search) -> None:
        block.follow_previous_launch(self.spec.overlap)
        bucket, is_leader = candidates.find_bucket(job, search, self.spec.mode), block.thread() == 0
        find = partial(self.indices, search, bucket)
        own, following = when(bucket.first_nan < 0, find, (bucket.first_nan, bucket.first_nan))
        ranks = bucket.targets.ranks
        indices = [select(rank == ranks[0], own, following) for rank in ranks]
        found = [(load_element(search.row, self.dtype, i, is_leader), i) for i in indices]
        write_found(
            job.common, self.dtype, search.row, search.query, bucket.targets, found, is_leader
        )
        if self.dtype == "int64":
            high_word = split(key_of(found[0][0], self.dtype))[1]
            store_global(candidates.high_word_address(search.scratch), [high_word], is_leader)

    def indices(self, search: Search, bucket: Bucket, _: Fields) -> Fields:
        """The indices of the rank's element and of the next, which may be the next splitter."""
        keys = KeyList(
            candidates.finalists(search), bucket.count, bucket.is_listed, Int32(0), Int32(WARP_TILE)
        )
        each = partial(
            candidates.sweep_keys, search, self.dtype, keys, block.thread(), BRACKET_THREADS
        )
        above = bucket.count - 1 - bucket.rank

        def sweep_all(visit: VisitRanked) -> None:
            def pass_on(found: list[Uint64], exist: list[Boolean], nothing: Fields) -> Fields:
                visit(found, exist)
                return nothing

            each(pass_on, ())

        def find_bar(top: Uint64) -> Uint64:
            return _HISTOGRAM.find_bar(
                sweep_all, above, above, bucket.bottom, bucket.bottom, top - 1
            )

        bar = when(above > 0, find_bar, bucket.top)

        def approach(found: list[Uint64], exist: list[Boolean], nearest: Fields) -> Fields:
            """Counted up from the bar, the next key comes first, and the rank's own last."""
            for key, exists in zip(found, exist, strict=True):
                nearest = widen_range(nearest, key - bar, exists)
            return nearest

        own = widen_range(RANGE.empty(), bucket.top - bar, Boolean(True))
        own = each(approach, own)
        block.sync()  # the search's shared memory is used again
        ends = keys_of_range(range_of_block(own, Int32(BRACKET_THREADS // warp.SIZE)))
        return tuple(candidates.index_of(search, self.dtype, end + bar) for end in ends[::-1])


def _copy_finalists(
    search: Search, bucket: Bucket, keys: list[Uint64], exist: list[Boolean], nothing: Fields
) -> Fields:
    for key, exists in zip(keys, exist, strict=True):
        inside = exists & (key >= bucket.bottom) & (key < bucket.top)
        position = fetch_add_shared(lone_shared_base(), 1, inside)
        store_global(candidates.finalists(search) + KEY_BYTES * wide(position), split(key), inside)
    return nothing
