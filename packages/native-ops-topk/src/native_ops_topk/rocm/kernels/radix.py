"""k up to 1024: one block reads a row once, and radix-selects on chip.

The row is cut into aligned groups of 16 to 256 bytes, and only each group's best value is kept. The
k best groups hold the k best elements, so a radix select over the groups leaves about an eighth of
the row, at most, to read again. The elements there that reach the groups' floor are few enough for
LDS, where a second select and a sort finish. Sorted or constant data lets too many reach it; then
the floor is raised first, by a select over the chosen groups in cache.

Keys are distinct, so the order in which waves claim slots cannot change the result.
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
from native_ops_topk.rocm.spec import GROUPS_PER_THREAD, Radix

# Loads that a thread issues before it uses one. Eight keep 32 KB in flight from even the smallest
# block, and leave the kernel under the 64 registers that allow full occupancy.
_LOADS_IN_FLIGHT = 8


def build(spec: Radix) -> Any:
    ordering = order.Order(spec.dtype, spec.largest)
    return over_rows(
        "topk_radix", ordering, spec.threads, lambda row: RadixKernel(row, spec.threads).body()
    )


class RadixKernel:
    def __init__(self, row: Row, threads: int) -> None:
        self.row, self.threads = row, threads
        itemsize = row.elements.itemsize
        self.width = VECTOR_BYTES // itemsize
        # The *loose* elements, before the first aligned group and after the last whole one, are
        # always candidates. So every vector load is aligned, and none is ragged.
        group_bytes = fx.Uint32(VECTOR_BYTES) << row.log_lanes
        self.head = umin((-fx.Uint32(row.address) & (group_bytes - 1)) // itemsize, row.n)
        self.groups = ((row.n - self.head) // self.width) >> row.log_lanes
        self.vectors = self.groups << row.log_lanes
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
        floor, chosen = self.choose_groups()
        key, count = self.one_per_thread(self.gather_candidates(floor, chosen))
        self.row.emit(block.thread(), block.sort(key, count, self.threads, self.candidates))

    def find_group_maxima(self) -> None:
        log_lanes = self.row.log_lanes
        leads_group = (wave.lane() & ((fx.Uint32(1) << log_lanes) - 1)) == 0
        for slots in self.slots(self.vectors, _LOADS_IN_FLIGHT):
            starts = [umin(slot, self.vectors - 1) * self.width for slot in slots]
            vectors = [self.aligned.load_vector(start) for start in starts]
            maxima = [Cell(self.row.order.best(vector)) for vector in vectors]
            for step in range(1, wave.ROW.bit_length()):
                with when(log_lanes >= step):
                    for best in maxima:
                        best.value = umax(best.value, wave.exchange(best.value, 2**step - 1))
            for slot, best in zip(slots, maxima, strict=True):
                with when(leads_group & (slot < self.vectors)):
                    self.maxima[slot >> log_lanes] = best.value
        with when(block.thread() < (-self.groups & 3)):  # they are read four at a time
            self.maxima[self.groups + block.thread()] = 0
        block.barrier()

    def choose_groups(self) -> tuple[Value, Value]:
        """A floor that k elements reach, and how many groups are listed as reaching it."""
        # Reading a few groups too many is cheaper than another round of selection.
        limit = self.row.k + self.row.k // 8 + 8
        floor = Cell(fx.Uint64(ANY_KEY))
        with when(self.groups > limit):
            floor.value = self.selector.floor(self.group_keys, limit)
        chosen = self.selector.collect(self.group_keys, floor.value, self.chosen, 2 * self.threads)
        return floor.value, chosen

    def gather_candidates(self, floor: Value, chosen: Value) -> Value:
        """Store a set of keys that includes the k best, and count it."""
        source = partial(self.element_keys, chosen)
        count = Cell(self.selector.collect(source, floor, self.candidates, self.capacity))
        with when(count.value > self.capacity):
            floor = self.selector.floor(source, fx.Uint32(self.capacity))
            count.value = self.selector.collect(source, floor, self.candidates, self.capacity)
        return count.value

    def one_per_thread(self, candidates: Value) -> tuple[Value, Value]:
        """Narrow the candidates to one key per thread, or padding, and count the keys."""
        key, count = Cell(fx.Uint64(0)), Cell(candidates)
        with when((candidates <= self.threads) & (block.thread() < candidates)):
            key.value = self.candidates[block.thread()]
        with when(candidates > self.threads):
            source = partial(self.candidate_keys, candidates)
            floor = self.selector.floor(source, fx.Uint32(self.threads))
            count.value = self.selector.collect(source, floor, self.finalists, self.threads)
            with when(block.thread() < count.value):
                key.value = self.finalists[block.thread()]
        return key.value, count.value

    def group_keys(self) -> Iterator[list[Value]]:
        """A group's key has its last index, so that its best element reaches that key."""
        size = fx.Uint32(self.width) << self.row.log_lanes
        quads = (self.groups + 3) // 4
        for [slot] in self.slots(quads):
            maxima = self.maxima.load_vector(umin(slot, quads - 1) * 4)
            shift = self.row.log_lanes + ((4 * self.width).bit_length() - 1)
            keys = order.keys(maxima, (slot << shift) + (self.head + size - 1), size)
            yield [(slot * 4 + i < self.groups).select(key, 0) for i, key in enumerate(keys)]

    def element_keys(self, chosen: Value) -> Iterator[list[Value]]:
        """The elements of the chosen groups, a vector to a thread, and then the loose ones."""
        row, vectors = self.row, chosen << self.row.log_lanes
        lanes = fx.Uint32(1) << row.log_lanes
        for [slot] in self.slots(vectors):
            last = order.index_of(self.chosen[umin(slot >> row.log_lanes, chosen - 1)])
            start = last + 1 - (lanes - (slot & (lanes - 1))) * self.width
            ordinals = row.order.ordinals(row.elements.load_vector(start))
            yield [(slot < vectors).select(key, 0) for key in order.keys(ordinals, start, 1)]
        grouped = self.vectors * self.width
        for [slot] in self.slots(row.n - grouped):
            index = (slot < self.head).select(slot, slot + grouped)
            ordinal = row.order.ordinal(row.elements[umin(index, row.n - 1)])
            yield [(index < row.n).select(order.key(ordinal, index), 0)]

    def candidate_keys(self, count: Value) -> Iterator[list[Value]]:
        for [slot] in self.slots(count):
            yield [(slot < count).select(self.candidates[umin(slot, count - 1)], 0)]

    def slots(self, count: Value, batch: int = 1) -> Iterator[list[Value]]:
        """Deal `range(count)` to the threads, `batch` at a time. The last batch may overrun."""
        for first in loop(block.wave_start(), count, batch * self.threads):
            yield [first + wave.lane() + i * self.threads for i in range(batch)]
