"""Radix select over distinct keys, by a whole block."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import flydsl.expr as fx

from native_flydsl import block, order, wave
from native_flydsl.control import Cell, Value, intrinsic, repeat_while, umax, when
from native_flydsl.memory import Array

Source = Callable[[], Iterator[list[Value]]]
"""Visits a set of keys, in batches of a few per thread, padded with 0. Waves do not diverge."""

ANY_KEY = 1
"""The threshold that every key reaches, and padding does not."""

# Five digits cover a key, and one wave scans the histogram in two steps.
_DIGIT_BITS = 10
_BINS = 1 << _DIGIT_BITS
_BINS_PER_LANE = _BINS // wave.LANES
_COUNTERS = 4  # one for each `collect` in a kernel, so that none has to be reset


class Selector:
    """Owns the LDS of selection. A barrier must lie between its creation and its first use."""

    def __init__(self, allocator: Any, threads: int, k: Value) -> None:
        self._threads, self._k = threads, k
        self._histogram = Array.shared(allocator, fx.Uint32, _BINS)
        self._result = Array.shared(allocator, fx.Uint32, 3)
        self._extremes = Array.shared(allocator, fx.Uint32, 2 * threads // wave.LANES)
        self._counters = Array.shared(allocator, fx.Uint32, _COUNTERS)
        self._unused_counters = list(range(_COUNTERS))
        for i in range(_BINS // threads):
            self._histogram[block.thread() * (_BINS // threads) + i] = 0
        with when(block.thread() < _COUNTERS):
            self._counters[block.thread()] = 0

    def threshold(self, source: Source, limit: Value) -> Value:
        """A key that between k and `limit` keys reach. The source must have more than that.

        Each round counts the keys in 1024 equal bins and moves into the bin of the k-th. The first
        bins span only the values that matter, so one round is usually enough unless `limit` is k.
        """
        low, high = self._span(source)
        threshold = Cell(wave.pair(low, ANY_KEY))
        span_bits = 64 - intrinsic("ctlz", fx.Uint32, high - low, fx.Boolean(False))
        bits, above, reaching = Cell(span_bits), Cell(fx.Uint32(0)), Cell(limit + 1)
        # Bins as narrow as the spare bits hold one key each, so the second test ends the loop only
        # if somebody is overwriting the input.
        with repeat_while(lambda: (reaching.value > limit) & (bits.value > order.SPARE_BITS)):
            bits.value -= _DIGIT_BITS
            self._count_digits(source, threshold.value, fx.Uint64(bits.value))
            block.barrier()
            with when(block.wave_start() == 0):
                self._find_bin(above.value)
            block.barrier()
            digit, above.value, reaching.value = (wave.uniform(self._result[i]) for i in range(3))
            threshold.value += fx.Uint64(digit) << fx.Uint64(bits.value)
        return threshold.value

    def collect(self, source: Source, threshold: Value, into: Array, capacity: int) -> Value:
        """Count the keys that reach `threshold`, and store `capacity` of them, in any order.

        An array of words gets their low halves, which hold the indices. Ends with a barrier.
        """
        counter = self._unused_counters.pop()
        for keys in source():
            votes = [wave.ballot(key >= threshold) for key in keys]
            counts = [wave.count(vote) for vote in votes]
            reserved = Cell(fx.Uint32(0))
            with when(wave.lane() == 0):
                reserved.value = self._counters.fetch_add(counter, sum(counts))
            start = wave.uniform(reserved.value)
            for key, vote, count in zip(keys, votes, counts, strict=True):
                item = wave.rank(vote, start)
                with when((key >= threshold) & (item < capacity)):
                    into[item] = key
                start += count
        block.barrier()
        return wave.uniform(self._counters[counter])

    def _span(self, source: Source) -> tuple[Value, Value]:
        """Bounds on the ordinals of the k best. Each thread's best is enough, since k <=
        threads."""
        best = Cell(fx.Uint32(0))
        for keys in source():
            for key in keys:
                best.value = umax(best.value, order.ordinal_of(key))
        return block.min_max(best.value, self._threads, self._extremes)

    def _count_digits(self, source: Source, threshold: Value, shift: Value) -> None:
        for keys in source():
            for key in keys:
                digit = (key - threshold) >> shift
                with when((key >= threshold) & (digit < _BINS)):
                    self._histogram.fetch_add(_BINS - 1 - fx.Uint32(digit), 1)

    def _find_bin(self, above: Value) -> None:
        """Publish the k-th key's digit, and how many keys lie above and reach its bin.

        The histogram has the highest digit first, and is left zeroed.
        """
        own = wave.lane() * _BINS_PER_LANE
        words = (self._histogram.load_vector(own + i) for i in range(0, _BINS_PER_LANE, 4))
        owner, above, _ = self._crossing(sum(map(sum, words)), above)
        first = owner * _BINS_PER_LANE
        size = self._histogram[first + wave.lane() % _BINS_PER_LANE]
        offset, above, reaching = self._crossing(size, above)
        wave.sync()
        for i in range(_BINS_PER_LANE):
            self._histogram[own + i] = 0
        with when(wave.lane() == 0):
            for i, value in enumerate((_BINS - 1 - first - offset, above, reaching)):
                self._result[i] = value

    def _crossing(self, size: Value, start: Value) -> tuple[Value, Value, Value]:
        """The first lane where the running total reaches k, and that total before and after."""
        total = start + wave.scan(size, operator.add)
        lane = wave.first(wave.ballot(total >= self._k))
        return lane, wave.read(total - size, lane), wave.read(total, lane)
