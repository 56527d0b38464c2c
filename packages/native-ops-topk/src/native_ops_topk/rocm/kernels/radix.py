"""k up to 1024: one block reads a row once, and radix-selects on chip.

The row is cut into aligned groups of 16 to 256 bytes, and only each group's best value is kept. The
k best groups hold the k best elements, so a radix select over the groups leaves about an eighth of
the row, at most, to read again. The elements there that reach the groups' threshold are few enough
for LDS, where a second select and a sort finish. Sorted or constant data lets too many reach it;
then the threshold is raised first, by a select over the chosen groups in cache.

Keys are distinct, so the order in which waves claim positions cannot change the result.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import flydsl.expr as fx

from native_flydsl import block, order, wave
from native_flydsl.control import Cell, Value, loop, umax, umin, when
from native_flydsl.memory import VECTOR_BYTES, Array
from native_ops_topk.rocm.kernels.row import Row, over_rows
from native_ops_topk.rocm.kernels.selection import ANY_KEY, Selector
from native_ops_topk.rocm.spec import GROUPS_PER_THREAD, RadixSpec

# Loads that a thread issues before it uses one. Eight keep 32 KB in flight from even the smallest
# block, and leave the kernel under the 64 registers that allow full occupancy.
_UNROLL = 8


def build(spec: RadixSpec) -> Any:
    ordering = order.Order(spec.dtype, spec.largest)
    return over_rows(
        "topk_radix", ordering, spec.threads, lambda row: Radix(row, spec.threads).body()
    )


class Radix:
    def __init__(self, row: Row, threads: int) -> None:
        self.row, self.threads = row, threads
        itemsize = row.elements.itemsize
        self.width = VECTOR_BYTES // itemsize
        # The *loose* elements, before the first aligned group and after the last whole one, are
        # always candidates. So every vector load is aligned, and none is ragged.
        group_bytes = fx.Uint32(VECTOR_BYTES) << row.group_bits
        self.head = umin((-fx.Uint32(row.address) & (group_bytes - 1)) // itemsize, row.n)
        self.groups = ((row.n - self.head) // self.width) >> row.group_bits
        self.vectors = self.groups << row.group_bits
        self.aligned = Array.at(row.address + fx.Int64(self.head * itemsize), row.order.bits)

        lds = fx.SharedAllocator()
        self.maxima = Array.shared(lds, fx.Uint32, GROUPS_PER_THREAD * threads)
        self.chosen = Array.shared(lds, fx.Uint32, 2 * threads)
        # Each of these takes over memory that is dead by the time it is written.
        self.candidates = self.maxima.view(fx.Uint64)
        self.finalists = self.chosen.view(fx.Uint64)
        self.capacity = GROUPS_PER_THREAD * threads // 2
        self.selector = Selector(lds, threads, row.k)

    def body(self) -> None:
        self.find_group_maxima()
        threshold, chosen = self.choose_groups()
        key, count = self.one_per_thread(self.gather_candidates(threshold, chosen))
        self.row.emit(block.thread(), block.sort(key, count, self.threads, self.candidates))

    def find_group_maxima(self) -> None:
        group_bits = self.row.group_bits
        leads_group = (wave.lane() & ((fx.Uint32(1) << group_bits) - 1)) == 0
        for indices_for in self.indices_for(self.vectors, _UNROLL):
            starts = [umin(item, self.vectors - 1) * self.width for item in indices_for]
            vectors = [self.aligned.load_vector(start) for start in starts]
            maxima = [Cell(self.row.order.best(vector)) for vector in vectors]
            for step in range(1, wave.ROW.bit_length()):
                with when(group_bits >= step):
                    for best in maxima:
                        best.value = umax(best.value, wave.exchange(best.value, 2**step - 1))
            for item, best in zip(indices_for, maxima, strict=True):
                with when(leads_group & (item < self.vectors)):
                    self.maxima[item >> group_bits] = best.value
        with when(block.thread() < (-self.groups & 3)):  # they are read four at a time
            self.maxima[self.groups + block.thread()] = 0
        block.barrier()

    def choose_groups(self) -> tuple[Value, Value]:
        """A threshold that k elements reach, and how many groups are listed as reaching it."""
        # Reading a few groups too many is cheaper than another round of selection.
        limit = self.row.k + self.row.k // 8 + 8
        threshold = Cell(fx.Uint64(ANY_KEY))
        with when(self.groups > limit):
            threshold.value = self.selector.threshold(self.group_keys, limit)
        chosen = self.selector.collect(
            self.group_keys, threshold.value, self.chosen, 2 * self.threads
        )
        return threshold.value, chosen

    def gather_candidates(self, threshold: Value, chosen: Value) -> Value:
        """Store a set of keys that includes the k best, and count it."""
        source = partial(self.element_keys, chosen)
        count = Cell(self.selector.collect(source, threshold, self.candidates, self.capacity))
        with when(count.value > self.capacity):
            threshold = self.selector.threshold(source, fx.Uint32(self.capacity))
            count.value = self.selector.collect(source, threshold, self.candidates, self.capacity)
        return count.value

    def one_per_thread(self, candidates: Value) -> tuple[Value, Value]:
        """Narrow the candidates to one key per thread, or padding, and count the keys."""
        key, count = Cell(fx.Uint64(0)), Cell(candidates)
        with when((candidates <= self.threads) & (block.thread() < candidates)):
            key.value = self.candidates[block.thread()]
        with when(candidates > self.threads):
            source = partial(self.candidate_keys, candidates)
            threshold = self.selector.threshold(source, fx.Uint32(self.threads))
            count.value = self.selector.collect(source, threshold, self.finalists, self.threads)
            with when(block.thread() < count.value):
                key.value = self.finalists[block.thread()]
        return key.value, count.value

    def group_keys(self) -> Iterator[list[Value]]:
        """A group's key has its last index, so that its best element reaches that key."""
        size = fx.Uint32(self.width) << self.row.group_bits
        quads = (self.groups + 3) // 4
        for [item] in self.indices_for(quads):
            maxima = self.maxima.load_vector(umin(item, quads - 1) * 4)
            shift = self.row.group_bits + ((4 * self.width).bit_length() - 1)
            keys = order.keys(maxima, (item << shift) + (self.head + size - 1), size)
            yield [(item * 4 + i < self.groups).select(key, 0) for i, key in enumerate(keys)]

    def element_keys(self, chosen: Value) -> Iterator[list[Value]]:
        """The elements of the chosen groups, a vector to a thread, and then the loose ones."""
        row, vectors = self.row, chosen << self.row.group_bits
        lanes = fx.Uint32(1) << row.group_bits
        for [item] in self.indices_for(vectors):
            last = order.index_of(self.chosen[umin(item >> row.group_bits, chosen - 1)])
            start = last + 1 - (lanes - (item & (lanes - 1))) * self.width
            ordinals = row.order.ordinals(row.elements.load_vector(start))
            yield [(item < vectors).select(key, 0) for key in order.keys(ordinals, start, 1)]
        grouped = self.vectors * self.width
        for [item] in self.indices_for(row.n - grouped):
            index = (item < self.head).select(item, item + grouped)
            ordinal = row.order.ordinal(row.elements[umin(index, row.n - 1)])
            yield [(index < row.n).select(order.key(ordinal, index), 0)]

    def candidate_keys(self, count: Value) -> Iterator[list[Value]]:
        for [item] in self.indices_for(count):
            yield [(item < count).select(self.candidates[umin(item, count - 1)], 0)]

    def indices_for(self, count: Value, unroll: int = 1) -> Iterator[list[Value]]:
        """Divide `range(count)` among the threads, `unroll` at a time. The last step may
        overrun."""
        for first in loop(block.wave_start(), count, unroll * self.threads):
            yield [first + wave.lane() + i * self.threads for i in range(unroll)]
