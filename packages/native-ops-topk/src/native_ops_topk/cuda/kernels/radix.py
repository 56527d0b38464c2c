"""Huge n or k: the whole grid finds the k-th key, one digit a launch, and then writes the winners.

The first pass reads everything, and leaves the maximum of each 128-byte group beside the histogram
of the first digit. Later passes read only the groups whose maximum reaches the digits known so far.

Each warp owns a contiguous stretch of the row and walks it in order. One pass counts, for each
stretch, the keys that beat the k-th and those that tie with it. The last pass then knows every
winner's place, so the output is the same on every run and ties go to the lower index.

A row's scratch holds: the histograms, the maxima, the tallies, and the keys to be sorted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from native_cutedsl import block, ptx, warp
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.memory import (
    add_global,
    increment_shared,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
)
from native_ops_topk.cuda.kernels.entry import Call, Entry
from native_ops_topk.cuda.kernels.histogram import Histogram
from native_ops_topk.cuda.kernels.merge import GridSort
from native_ops_topk.cuda.kernels.row import Row
from native_ops_topk.cuda.specs import (
    HEADER_BYTES,
    KEY_BYTES,
    RADIX_DIGIT_BITS,
    RADIX_GROUP_LOG,
    RADIX_HISTOGRAM_BYTES,
    RADIX_HISTOGRAMS_BYTES,
    RADIX_TALLY_BYTES,
    RADIX_THREADS,
    Radix,
)

_WARPS = RADIX_THREADS // warp.SIZE
_BINS = 1 << RADIX_DIGIT_BITS
_HISTOGRAM = Histogram(RADIX_THREADS, _BINS // RADIX_THREADS)
_GROUP = 1 << RADIX_GROUP_LOG
_LOADS = 4  # vectors that a lane keeps in flight
_BATCH = 256  # groups whose maxima a warp tests before it reads the ones that matter
_LISTS = HEADER_BYTES + RADIX_HISTOGRAM_BYTES
_SMEM = _LISTS + 4 * _BATCH * _WARPS

Visit = Callable[[list[Any], Any, Any, list[Any]], list[Any]]
"""`visit(keys, first_index, valid, state)` gives the next state. Whole warps call it."""


def _keys_address(call: Call, number: Any) -> Int64:
    return _tallies_address(call, number) + Int64(call.blocks * RADIX_TALLY_BYTES)


def _tallies_address(call: Call, number: Any) -> Int64:
    return call.scratch + Int64(number) * call.pitch + RADIX_HISTOGRAMS_BYTES + 4 * call.groups


@dataclass(frozen=True)
class Stretch:
    """The groups from `first` to `last` that one warp walks."""

    row: Row
    number: Int32
    part: Int32
    """The block's place among those of its row."""
    first: Int32
    last: Int32

    def histogram(self, level: Any) -> Int64:
        call = self.row.call
        return call.scratch + Int64(self.number) * call.pitch + level * RADIX_HISTOGRAM_BYTES

    def maximum(self, group: Any) -> Int64:
        return self.histogram(0) + RADIX_HISTOGRAMS_BYTES + 4 * group

    def tally(self, part: Any, entry: Any) -> Int64:
        """Entry 0 is a block's counts, and entry 1 + w those of its warps before w."""
        return _tallies_address(self.row.call, self.number) + part * RADIX_TALLY_BYTES + 8 * entry

    @cute.jit
    def read_all(self, visit: Visit) -> None:
        """The first pass, which records the maxima."""
        row = self.row
        end = ptx.smaller(self.last * _GROUP, row.vectors)
        for first in range(self.first * _GROUP, end, _LOADS * warp.SIZE):
            vectors = [first + load * warp.SIZE + warp.lane() for load in range(_LOADS)]
            loaded = [row.load_vector(vector) for vector in vectors]
            for i in cutlass.range_constexpr(_LOADS):
                valid = vectors[i] < end
                visit(row.keys(loaded[i]), None, valid, [])
                best = warp.butterfly(row.order.best(loaded[i]), row.order.better, _GROUP)
                leads = valid & (warp.lane() & _GROUP - 1 == 0)
                group = vectors[i] >> RADIX_GROUP_LOG
                store_global(self.maximum(group), [row.order.key(best)], leads)
        self.visit_ragged(visit, [], tail=False)
        self.visit_ragged(visit, [], tail=True)

    @cute.jit
    def walk(self, bar: Uint32, visit: Visit, state: list[Any]) -> list[Any]:
        """Visit, in index order, at least every key that reaches `bar`."""
        row, lane = self.row, warp.lane()
        listed = shared_base() + _LISTS + 4 * _BATCH * block.warp_index()
        state = self.visit_ragged(visit, state, tail=False)
        for batch in range(self.first, self.last, _BATCH):
            total = _GROUP * self.list_reaching(batch, bar, listed)
            for first in range(0, total, _LOADS * warp.SIZE):
                places = [first + load * warp.SIZE + lane for load in range(_LOADS)]
                vectors = [self.listed_vector(listed, place, total) for place in places]
                loaded = [row.load_vector(vector) for vector in vectors]
                for i in cutlass.range_constexpr(_LOADS):
                    if first + i * warp.SIZE < total:
                        index, valid = row.first_index(vectors[i]), vectors[i] < row.vectors
                        state = visit(row.keys(loaded[i]), index, valid, state)
            warp.sync()
        return self.visit_ragged(visit, state, tail=True)

    def list_reaching(self, batch: Int32, bar: Uint32, listed: Int32) -> Int32:
        groups = [batch + at + warp.lane() for at in range(0, _BATCH, warp.SIZE)]
        maxima = [load_global(self.maximum(group), 4, group < self.last)[0] for group in groups]
        count = Int32(0)
        for group, key in zip(groups, maxima, strict=True):
            reaches = (group < self.last) & (key >= bar)
            votes = warp.ballot(reaches)
            place = count + ptx.popcount(votes & warp.lanes_below())
            store_shared(listed + 4 * place, [group], reaches)
            count += ptx.popcount(votes)
        warp.sync()
        return count

    def listed_vector(self, listed: Int32, place: Int32, total: Int32) -> Int32:
        (group,) = load_shared(listed + 4 * (place >> RADIX_GROUP_LOG), 4, place < total)
        vector = Int32(group) * _GROUP + (place & _GROUP - 1)
        return ptx.select(place < total, vector, self.row.vectors)

    @cute.jit
    def visit_ragged(self, visit: Visit, state: list[Any], tail: bool) -> list[Any]:
        """The row's first warp has its head, and the last warp its tail."""
        row = self.row
        owner = row.call.blocks * _WARPS - 1 if tail else 0
        if self.part * _WARPS + block.warp_index() == owner:
            key, index, exists = row.load_ragged(warp.lane())
            state = visit([key], index, exists & ((warp.lane() >= row.head) == tail), state)
        return state


class RadixTopK(Entry):
    def __init__(self, spec: Radix) -> None:
        super().__init__(spec)
        self.spec = spec
        self.levels = -(-self.order.key_bits // RADIX_DIGIT_BITS)

    def launch(self, call: Call, smem: Int32, stream: CUstream) -> None:
        spec, threads = self.spec, [RADIX_THREADS, 1, 1]
        self.clear(call).launch(grid=[call.rows, 1, 1], block=threads, stream=stream)
        passes = [partial(self.count_digit, call, level) for level in range(self.levels)]
        for kernel in [*passes, partial(self.tally, call), partial(self.write, call)]:
            kernel().launch(
                grid=[call.rows * call.blocks, 1, 1],
                block=threads,
                smem=_SMEM,
                min_blocks_per_mp=4,
                preferred_smem_carveout=DEFAULT_CARVEOUT,
                use_pdl=spec.overlap,
                stream=stream,
            )
        if spec.sorted:
            GridSort(self.order, spec.strided, spec.overlap, _keys_address).launch(call, stream)

    def begin(self, call: Call) -> Stretch:
        number, part = ptx.divide(block.index(), call.blocks)
        row = Row.at(call, number, self.order, self.spec.strided)
        first = ptx.smaller((part * _WARPS + block.warp_index()) * call.capacity, row.groups())
        block.follow_previous_launch(self.spec.overlap)
        return Stretch(row, number, part, first, ptx.smaller(first + call.capacity, row.groups()))

    def shift(self, level: int) -> int:
        """The bits of a key below digit `level`. Level -1 stands for no digit."""
        return max(self.order.key_bits - RADIX_DIGIT_BITS * (level + 1), 0)

    def known_digits(self, stretch: Stretch, levels: int) -> tuple[Uint32, Int32]:
        """The k-th key with zeros after `levels` digits, and how many keys with that prefix win."""
        own = [stretch.histogram(level) + 32 * block.thread() for level in range(levels)]
        counts = [load_global(at, 16) + load_global(at + 16, 16) for at in own]
        bar, wanted = Uint32(0), stretch.row.call.k
        for level in range(levels):
            bin, before, _, _ = _HISTOGRAM.locate(list(map(Int32, counts[level])), wanted)
            bar |= Uint32(_BINS - 1 - bin) << self.shift(level)
            wanted -= before
        return bar, wanted

    @cute.kernel
    def clear(self, call: Call) -> None:
        block.follow_previous_launch(self.spec.overlap)
        first = call.scratch + Int64(block.index()) * call.pitch + 16 * block.thread()
        for at in cutlass.range_constexpr(0, RADIX_HISTOGRAMS_BYTES, 16 * RADIX_THREADS):
            store_global(first + at, [0] * 4)

    @cute.kernel
    def count_digit(self, call: Call, level: cutlass.Constexpr) -> None:
        _HISTOGRAM.clear()
        stretch = self.begin(call)
        bar, _ = self.known_digits(stretch, level)
        block.sync()
        visit = partial(self.add_digits, bar, level)
        if cutlass.const_expr(level == 0):
            stretch.read_all(visit)
        else:
            stretch.walk(bar, visit, [])
        block.sync()
        for at in cutlass.range_constexpr(0, _BINS, RADIX_THREADS):
            bin = at + block.thread()
            (count,) = load_shared(_HISTOGRAM.address(bin), 4)
            add_global(stretch.histogram(level) + 4 * bin, count, count != 0)

    def add_digits(
        self, bar: Uint32, level: int, keys: list[Any], index: Any, valid: Any, state: list[Any]
    ) -> list[Any]:
        for key in keys:
            rest = key - bar
            matches = valid & (rest < 1 << self.shift(level - 1)) if level else valid
            increment_shared(
                _HISTOGRAM.address(_BINS - 1 - Int32(rest >> self.shift(level))), matches
            )
        return state

    @cute.kernel
    def tally(self, call: Call) -> None:
        stretch = self.begin(call)
        bar, _ = self.known_digits(stretch, self.levels)
        counts = stretch.walk(bar, partial(self.add_counts, bar), [Int32(0), Int32(0)])
        scans = [
            block.scan(counts[i], RADIX_THREADS, shared_base() + i * block.SCRATCH_BYTES)
            for i in range(2)
        ]
        entry = stretch.tally(stretch.part, 1 + block.warp_index())
        store_global(entry, [scan[0] for scan in scans], warp.lane() == 0)
        store_global(
            stretch.tally(stretch.part, 0), [scan[1] for scan in scans], block.thread() == 0
        )

    def add_counts(
        self, bar: Uint32, keys: list[Any], index: Any, valid: Any, state: list[Any]
    ) -> list[Any]:
        beating = sum(Int32(valid & (key > bar)) for key in keys)
        tying = sum(Int32(valid & (key == bar)) for key in keys)
        return [state[0] + beating, state[1] + tying]

    @cute.kernel
    def write(self, call: Call) -> None:
        """Keys that beat the k-th fill the output from its start, and the ties fill the rest."""
        stretch = self.begin(call)
        earlier = [Int32(0), Int32(0)]
        for part in range(block.thread(), stretch.part, RADIX_THREADS):
            counts = load_global(stretch.tally(part, 0), 8)
            earlier = [earlier[i] + Int32(counts[i]) for i in range(2)]
        own = load_global(stretch.tally(stretch.part, 1 + block.warp_index()), 8)
        bar, ties = self.known_digits(stretch, self.levels)
        earlier = _HISTOGRAM.reduce(["add", "add"], earlier)
        places = [earlier[0] + Int32(own[0]), earlier[1] + Int32(own[1]) + (call.k - ties)]
        # Once the ties are all placed, groups that merely tie need not be read.
        spent = (places[1] >= call.k) & (bar != Uint32(0xFFFFFFFF))
        stretch.walk(bar + Uint32(spent), partial(self.place, stretch, bar), places)

    def place(
        self, stretch: Stretch, bar: Any, keys: list[Any], index: Any, valid: Any, state: list[Any]
    ) -> list[Any]:
        row = stretch.row
        beating, tying = self.add_counts(bar, keys, index, valid, [0, 0])
        before, total = warp.scan(beating + (tying << 16))
        places = [state[0] + (before & 0xFFFF), state[1] + (before >> 16)]
        for i, key in enumerate(keys):
            beats, ties = key > bar, key == bar
            place = ptx.select(beats, *places)
            wins = valid & (key >= bar) & (place < row.call.k)
            if self.spec.sorted:
                address = _keys_address(row.call, stretch.number) + KEY_BYTES * Int64(place)
                store_global(address, ptx.split(row.rank_key(key, index + i)), wins)
            else:
                row.write(place, key, index + i, wins)
            places = [places[0] + Int32(beats), places[1] + Int32(ties)]
        return [state[0] + (total & 0xFFFF), state[1] + (total >> 16)]
