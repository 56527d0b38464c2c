"""Small k: one wave reads a row once, and selects in its registers.

A lane keeps only the best value of each 16-byte vector that it loads. The k-th best of the lanes'
best vectors is a threshold that k vectors reach, so a vector below it holds none of the k best
elements. On random data little more than k vectors reach it; whatever the data, only vectors of k
lanes do. Those are read again, from cache, one element to a lane, into a sorting network.
"""

from typing import Any

import flydsl.expr as fx

from native_flydsl import order, wave
from native_flydsl.control import Cell, Value, loop, umax, umin, when
from native_flydsl.memory import VECTOR_BYTES, Array
from native_ops_topk.rocm.kernels.row import Row, over_rows
from native_ops_topk.rocm.spec import RegisterSpec


def build(spec: RegisterSpec) -> Any:
    kernel = Register(spec)
    return over_rows("topk_register", kernel.order, wave.LANES, kernel.body)


class Register:
    def __init__(self, spec: RegisterSpec) -> None:
        self.k = spec.k
        self.order = order.Order(spec.dtype, spec.largest)
        self.width = VECTOR_BYTES * 8 // self.order.bits.width
        self.vectors_per_lane = spec.n // (self.width * wave.LANES)

    def body(self, row: Row) -> None:
        survivors = Array.shared(fx.SharedAllocator(), fx.Uint32, self.k * self.vectors_per_lane)
        starts = [(i * wave.LANES + wave.lane()) * self.width for i in range(self.vectors_per_lane)]
        # Alignment to an element is all that CDNA asks of a 16-byte load.
        vectors = [row.elements.load_vector(start, row.elements.itemsize) for start in starts]
        maxima = [self.order.best(vector) for vector in vectors]
        threshold = wave.read(wave.top(self.lane_best(maxima, starts), self.k), self.k - 1)
        count = self.keep(maxima, starts, threshold, survivors)
        row.emit(wave.lane(), self.best_elements(row, survivors, count))

    def lane_best(self, maxima: list[Value], starts: list[Value]) -> Value:
        """The key of the first of this lane's best vectors."""
        best, where = maxima[0], starts[0]
        for ordinal, start in zip(maxima[1:], starts[1:], strict=True):
            best, where = umax(best, ordinal), (ordinal > best).select(start, where)
        return order.key(best, where)

    def keep(
        self, maxima: list[Value], starts: list[Value], threshold: Value, kept: Array
    ) -> Value:
        """List the starts of the vectors that reach `threshold`, and count them."""
        count = fx.Uint32(0)
        for ordinal, start in zip(maxima, starts, strict=True):
            reaches = order.key(ordinal, start) >= threshold
            votes = wave.ballot(reaches)
            with when(reaches):
                kept[wave.rank(votes, count)] = start
            count += wave.count(votes)
        wave.sync()
        return count

    def best_elements(self, row: Row, starts: Array, count: Value) -> Value:
        """The keys of the k best elements in the listed vectors, in the first k lanes."""
        best = Cell(fx.Uint64(0))
        for first in loop(0, count, wave.LANES // self.width):
            item = first + wave.lane() // self.width
            index = starts[umin(item, count - 1)] + wave.lane() % self.width
            key = order.key(self.order.ordinal(row.elements[index]), index)
            found = wave.top((item < count).select(key, 0), self.k)
            earlier, best.value = best.value, found
            with when(first > 0):
                best.value = wave.merge_top(earlier, wave.exchange(found, self.k - 1), self.k)
        return best.value
