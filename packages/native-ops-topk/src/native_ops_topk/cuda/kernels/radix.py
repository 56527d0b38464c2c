"""Huge n or k: the whole grid finds the k-th key, one digit a launch, and then writes the winners.

The first pass reads everything, and leaves the maximum of each 128-byte group beside the histogram
of the first digit. Later passes read only the groups whose maximum reaches the digits known so far.

Each warp owns a contiguous chunk of the row. The last digit's pass leaves each block's count of its
keys above each value of that digit. The final pass then knows how many winners precede it, and
writes its own in index order. So the output is the same on every run, and ties go to the lower
index.

A row's scratch holds: the histograms, the maxima, the block counts, and the keys to be sorted.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from native_cutedsl import ptx
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.memory import (
    add_global,
    increment_shared,
    load_global,
    load_shared,
    lone_shared_base,
    prefetch_global,
    store_global,
    store_shared,
)
from native_cutedsl.primitives.merge import GridSort
from native_cutedsl.primitives.row import Visit
from native_cutedsl.primitives.sizes import HEADER_BYTES, KEY_BYTES, vector_width
from native_cutedsl.primitives.sort import WriteRanked, load_key, store_key
from native_ops_topk.cuda.kernels.base import Job, TopK
from native_ops_topk.cuda.kernels.row import JobRow
from native_ops_topk.cuda.spec import (
    RADIX_COUNTS_BYTES,
    RADIX_DIGIT_BITS,
    RADIX_GROUP_BITS,
    RADIX_HISTOGRAM_BYTES,
    RADIX_HISTOGRAMS_BYTES,
    RADIX_THREADS,
    RadixSpec,
)

_WARPS = RADIX_THREADS // warp.SIZE
_BINS = 1 << RADIX_DIGIT_BITS
_HISTOGRAM = Histogram(RADIX_THREADS, _BINS // RADIX_THREADS, is_lone=True)
_GROUP = 1 << RADIX_GROUP_BITS
_UNROLL = 4  # vectors that a lane keeps in flight
_BATCH = 256  # groups whose maxima a warp tests before it reads the ones that matter
_LISTS = HEADER_BYTES + RADIX_HISTOGRAM_BYTES
_STAGES = _LISTS + 4 * _BATCH * _WARPS


def _keys_address(job: Job, number: Any) -> Int64:
    return _counts_address(job, number) + Int64(job.blocks * RADIX_COUNTS_BYTES)


def _counts_address(job: Job, number: Any) -> Int64:
    return job.scratch + Int64(number) * job.pitch + RADIX_HISTOGRAMS_BYTES + 4 * job.groups


@dataclass(frozen=True)
class Chunk:
    """The groups from `first` to `last` that one warp walks."""

    row: JobRow
    number: Int32
    split: Int32
    """Which of the row's blocks this is."""
    first: Int32
    last: Int32

    def histogram(self, level: Any) -> Int64:
        job = self.row.job
        return job.scratch + Int64(self.number) * job.pitch + level * RADIX_HISTOGRAM_BYTES

    def maximum(self, group: Any) -> Int64:
        return self.histogram(0) + RADIX_HISTOGRAMS_BYTES + 4 * group

    def block_counts(self, split: Any, entry: Any) -> Int64:
        """Entry e counts a block's keys that beat the e-th best last digit."""
        return _counts_address(self.row.job, self.number) + split * RADIX_COUNTS_BYTES + 4 * entry

    @cute.jit
    def read_all(self, visit: Visit) -> None:
        """The first pass, which records the maxima."""
        row = self.row
        end = ptx.smaller(self.last * _GROUP, row.vectors)
        for first in range(self.first * _GROUP, end, _UNROLL * warp.SIZE):
            vectors = [first + load * warp.SIZE + warp.lane() for load in range(_UNROLL)]
            loaded = [row.load_vector(vector) for vector in vectors]
            for i in cutlass.range_constexpr(_UNROLL):
                valid = vectors[i] < end
                visit(row.keys(loaded[i]), None, valid, [Int32(0)])
                best = warp.butterfly(row.best(loaded[i]), row.order.better, _GROUP)
                is_leader = valid & ((warp.lane() & (_GROUP - 1)) == 0)
                group = vectors[i] >> RADIX_GROUP_BITS
                store_global(self.maximum(group), [row.order.key(best)], is_leader)
        self.visit_ragged(visit, [Int32(0)], tail=False)
        self.visit_ragged(visit, [Int32(0)], tail=True)

    @cute.jit
    def walk(
        self,
        threshold: Uint32,
        visit: Visit,
        state: list[Any],
        prefetch: bool = False,
        backwards: bool = False,
    ) -> list[Any]:
        """Visit at least every key that reaches `threshold`: in index order, unless `backwards`."""
        row, lane = self.row, warp.lane()
        listed = lone_shared_base() + _LISTS + 4 * _BATCH * block.warp_index()
        state = self.visit_ragged(visit, state, tail=False)
        for batch in range(self.first, self.last, _BATCH):
            total = _GROUP * self.list_reaching(batch, threshold, listed, backwards)
            if cutlass.const_expr(prefetch and not row.strided):
                for position in range(_GROUP * lane, total, _GROUP * warp.SIZE):
                    prefetch_global(row.vector_address(self.listed_vector(listed, position, total)))
            for first in range(0, total, _UNROLL * warp.SIZE):
                positions = [first + load * warp.SIZE + lane for load in range(_UNROLL)]
                vectors = [self.listed_vector(listed, position, total) for position in positions]
                loads = (total - first + 31) >> 5
                state = row.visit_vectors(vectors, loads, row.keys, visit, state)
            warp.sync()
        return self.visit_ragged(visit, state, tail=True)

    def list_reaching(
        self, batch: Int32, threshold: Uint32, listed: Int32, backwards: bool
    ) -> Int32:
        steps = [batch + at + warp.lane() for at in range(0, _BATCH, warp.SIZE)]
        groups = [self.first + self.last - 1 - step for step in steps] if backwards else steps
        maxima = [
            load_global(self.maximum(group), 4, step < self.last)[0]
            for step, group in zip(steps, groups, strict=True)
        ]
        count = Int32(0)
        for step, group, key in zip(steps, groups, maxima, strict=True):
            reaches = (step < self.last) & (key >= threshold)
            votes = warp.ballot(reaches)
            position = count + ptx.popcount(votes & warp.lanes_below())
            store_shared(listed + 4 * position, [group], reaches)
            count += ptx.popcount(votes)
        warp.sync()
        return count

    def listed_vector(self, listed: Int32, position: Int32, total: Int32) -> Int32:
        (group,) = load_shared(listed + 4 * (position >> RADIX_GROUP_BITS), 4, position < total)
        vector = Int32(group) * _GROUP + (position & (_GROUP - 1))
        return ptx.select(position < total, vector, self.row.vectors)

    @cute.jit
    def visit_ragged(self, visit: Visit, state: list[Any], tail: bool) -> list[Any]:
        """The row's first warp reads its unaligned head, and the last warp its tail."""
        row = self.row
        owner = row.job.blocks * _WARPS - 1 if tail else 0
        if self.split * _WARPS + block.warp_index() == owner:
            key, index, exists = row.load_ragged(warp.lane())
            state = visit([key], index, exists & ((warp.lane() >= row.head) == tail), state)
        return state


class Radix(TopK):
    def __init__(self, spec: RadixSpec) -> None:
        super().__init__(spec)
        self.spec = spec
        self.levels = -(-self.order.key_bits // RADIX_DIGIT_BITS)
        self.last_digits = 1 << self.shift(self.levels - 2)
        self.stage_bytes = warp.SIZE * vector_width(self.order.itemsize, spec.strided) * KEY_BYTES

    def launch(self, job: Job, smem: Int32, stream: CUstream) -> None:
        spec, threads = self.spec, [RADIX_THREADS, 1, 1]
        self.clear(job).launch(grid=[job.rows, 1, 1], block=threads, stream=stream)
        passes = [partial(self.count_digit, job, level) for level in range(self.levels)]
        for kernel in [*passes, partial(self.write, job)]:
            kernel().launch(
                grid=[job.rows * job.blocks, 1, 1],
                block=threads,
                smem=_STAGES + _WARPS * self.stage_bytes,
                min_blocks_per_mp=4,
                preferred_smem_carveout=DEFAULT_CARVEOUT,
                use_pdl=spec.overlap,
                stream=stream,
            )
        if spec.sorted:
            sort = GridSort(_keys_address, self.writer, spec.overlap)
            sort.launch(job, job.rows, job.k, stream)

    def writer(self, job: Job, number: Int32) -> WriteRanked:
        return JobRow.numbered(job, number, self.order, self.spec.strided).write_ranked

    def begin(self, job: Job, is_followed: bool) -> Chunk:
        number, split = ptx.divide(block.index(), job.blocks)
        row = JobRow.numbered(job, number, self.order, self.spec.strided)
        first = ptx.smaller((split * _WARPS + block.warp_index()) * job.capacity, row.groups())
        block.follow_previous_launch(self.spec.overlap, is_followed)
        return Chunk(row, number, split, first, ptx.smaller(first + job.capacity, row.groups()))

    def shift(self, level: int) -> int:
        """The bits of a key below digit `level`. Level -1 stands for no digit."""
        return max(self.order.key_bits - RADIX_DIGIT_BITS * (level + 1), 0)

    def known_digits(self, chunk: Chunk, levels: int) -> tuple[Uint32, Int32]:
        """The k-th key with zeros after `levels` digits, and how many keys with that prefix win."""
        own = [chunk.histogram(level) + 32 * block.thread() for level in range(levels)]
        counts = [load_global(at, 16) + load_global(at + 16, 16) for at in own]
        threshold, wanted = Uint32(0), chunk.row.job.k
        for level in range(levels):
            bin, before, _, _ = _HISTOGRAM.locate(list(map(Int32, counts[level])), wanted)
            threshold |= Uint32(_BINS - 1 - bin) << self.shift(level)
            wanted -= before
        return threshold, wanted

    @cute.kernel
    def clear(self, job: Job) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        first = job.scratch + Int64(block.index()) * job.pitch + 16 * block.thread()
        for at in cutlass.range_constexpr(0, RADIX_HISTOGRAMS_BYTES, 16 * RADIX_THREADS):
            store_global(first + at, [0] * 4)

    @cute.kernel
    def count_digit(self, job: Job, level: cutlass.Constexpr) -> None:
        _HISTOGRAM.clear()
        chunk = self.begin(job, is_followed=True)
        threshold, _ = self.known_digits(chunk, level)
        block.sync()
        visit = partial(self.add_digits, threshold, level)
        above = Int32(0)
        if cutlass.const_expr(level == 0):
            chunk.read_all(visit)
        else:
            # Each pass starts where the one before ended, which is still in the L2 cache.
            above = chunk.walk(threshold, visit, [above], backwards=level % 2 == 1)[0]
        block.sync()
        for at in cutlass.range_constexpr(0, _BINS, RADIX_THREADS):
            bin = at + block.thread()
            (count,) = load_shared(_HISTOGRAM.address(bin), 4)
            add_global(chunk.histogram(level) + 4 * bin, count, count != 0)
        if cutlass.const_expr(level == self.levels - 1):
            self.store_counts(chunk, above)

    def add_digits(
        self,
        threshold: Uint32,
        level: int,
        keys: list[Any],
        index: Any,
        valid: Any,
        state: list[Any],
    ) -> list[Any]:
        """Count the next digit of keys with the known prefix. `state` counts those above it."""
        (above,) = state
        for key in keys:
            rest, matches = key - threshold, valid
            if level:
                span = 1 << self.shift(level - 1)
                matches = valid & (rest < span)
                above = ptx.count_if(above, valid & (key > threshold + (span - 1)))
            bin = _BINS - 1 - Int32(rest >> self.shift(level))
            increment_shared(_HISTOGRAM.address(bin), matches)
        return [above]

    def store_counts(self, chunk: Chunk, above: Int32) -> None:
        (above,) = _HISTOGRAM.reduce(["add"], [above])
        starts, total = _HISTOGRAM.starts(_HISTOGRAM.load_own())
        first = _HISTOGRAM.bins_per_thread * block.thread() - (_BINS - self.last_digits)
        for at in range(0, _HISTOGRAM.bins_per_thread, 4):
            counts = [above + start for start in starts[at : at + 4]]
            store_global(chunk.block_counts(chunk.split, first + at), counts, first >= 0)
        store_global(chunk.block_counts(chunk.split, self.last_digits), [above + total], first == 0)

    @cute.kernel
    def write(self, job: Job) -> None:
        chunk = self.begin(job, is_followed=self.spec.sorted)
        threshold, ties = self.known_digits(chunk, self.levels)
        entry = Int32(~threshold) & (self.last_digits - 1)
        own, before = self.load_counts(chunk, chunk.split, entry), [Int32(0), Int32(0)]
        for split in range(block.thread(), chunk.split, RADIX_THREADS):
            before = _add(before, self.load_counts(chunk, split, entry))
        before = _HISTOGRAM.reduce(["add", "add"], before)

        takes_ties = (own[1] > 0) & (before[1] < ties)
        if (own[0] > 0) | takes_ties:
            # Groups that merely tie need not be read if no tie here wins.
            reach = threshold + ptx.select(takes_ties, Uint32(0), 1)
            # Few blocks have much to read here, so latency bounds them, and not bandwidth.
            counts = chunk.walk(reach, partial(_count, threshold), [Int32(0)] * 2, prefetch=True)
            scratch = _HISTOGRAM.address(0)
            scans = [
                block.scan(counts[i], RADIX_THREADS, scratch + i * block.SCRATCH_BYTES)
                for i in range(2)
            ]
            before = _add(before, [warp.broadcast(scan[0], 0) for scan in scans])
            chunk.walk(reach, partial(self.write_winners, chunk, threshold, ties), before)

    def load_counts(self, chunk: Chunk, split: Int32, entry: Int32) -> list[Int32]:
        """How many of a block's keys beat the k-th, and how many tie with it."""
        beat, reach = (
            Int32(load_global(chunk.block_counts(split, entry + i), 4)[0]) for i in range(2)
        )
        return [beat, reach - beat]

    def write_winners(
        self,
        chunk: Chunk,
        threshold: Uint32,
        ties: Int32,
        keys: list[Any],
        index: Any,
        valid: Any,
        seen: list[Any],
    ) -> list[Any]:
        """Write a warp's winners, given how many keys before them beat the k-th and tie with it.

        They gather in shared memory first, so that the stores are coalesced.
        """
        beating, tying = _count(threshold, keys, index, valid, [0, 0])
        before, total = warp.scan(beating + (tying << 16))
        mine = _add(seen, [before & 0xFFFF, before >> 16])
        after = _add(seen, [total & 0xFFFF, total >> 16])
        first, position, end = (beat + ptx.smaller(tie, ties) for beat, tie in (seen, mine, after))

        stage = lone_shared_base() + _STAGES + block.warp_index() * self.stage_bytes
        position, tied = position - first, mine[1]
        for key, rank_key in zip(keys, chunk.row.rank_keys(keys, index), strict=True):
            wins = valid & ((key > threshold) | ((key == threshold) & (tied < ties)))
            store_key(stage, position, rank_key, wins)
            position, tied = ptx.count_if(position, wins), ptx.count_if(tied, key == threshold)
        self.flush(chunk, stage, first, end - first)
        return after

    @cute.jit
    def flush(self, chunk: Chunk, stage: Int32, first: Int32, count: Int32) -> None:
        row = chunk.row
        warp.sync()
        for at in cutlass.range(warp.lane(), count, warp.SIZE, unroll=2):
            key = load_key(stage, at)
            if cutlass.const_expr(self.spec.sorted):
                address = _keys_address(row.job, chunk.number) + KEY_BYTES * Int64(first + at)
                store_global(address, ptx.split(key))
            else:
                row.write_ranked(first + at, key, Boolean(True))
        warp.sync()


def _add(a: list[Any], b: list[Any]) -> list[Int32]:
    return [x + y for x, y in zip(a, b, strict=True)]


def _count(
    threshold: Uint32, keys: list[Any], index: Any, valid: Any, state: list[Any]
) -> list[Any]:
    """Add to the counts of keys that beat `threshold`, and that tie with it."""
    beating = reduce(ptx.count_if, [valid & (key > threshold) for key in keys], Int32(state[0]))
    tying = reduce(ptx.count_if, [valid & (key == threshold) for key in keys], Int32(state[1]))
    return [beating, tying]
