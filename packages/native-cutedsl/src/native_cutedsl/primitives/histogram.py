"""A block's histogram of rank keys, and the search for a threshold that about k of them reach."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from cutlass import Boolean, Int32, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import Number
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.memory import (
    increment_shared,
    load_shared,
    lone_shared_base,
    shared_base,
    store_shared,
)
from native_cutedsl.primitives.sizes import HEADER_BYTES

VisitRanked = Callable[[list[Uint64], list[Boolean]], None]
"""`visit(rank_keys, valid)`"""

# The header: scratch for three reductions and a scan, then the found bin, then counters.
_SCAN = 3 * block.SCRATCH_BYTES
_FOUND = _SCAN + block.SCRATCH_BYTES
_COUNTERS = _FOUND + 16
_UNUSED = HEADER_BYTES - 4


class Binning(Protocol):
    def bin(self, key: Uint64) -> Int32:
        """A better key is never in a later bin."""


@dataclass(frozen=True)
class Window:
    """The rank keys from `top` down to `bottom`, cut into equal bins. Bin 0 holds the best."""

    bottom: Uint64
    top: Uint64
    shift: Uint64

    @staticmethod
    def over(bottom: Uint64, top: Uint64, bins: int) -> "Window":
        bits = 64 - ptx.compute("clz.b64", Int32, top - bottom)
        return Window(bottom, top, Uint64(ptx.larger(bits - (bins.bit_length() - 1), 0)))

    def holds(self, key: Uint64) -> Boolean:
        return self.top - key <= self.top - self.bottom

    def bin(self, key: Uint64) -> Int32:
        return Int32((self.top - key) >> self.shift)


@dataclass(frozen=True)
class Histogram:
    """The start of a block's shared memory. Thread t owns `bins_per_thread` consecutive bins."""

    threads: int
    bins_per_thread: int = 4
    skipped: int = 0
    """The bins of other histograms, which lie before this one's."""
    is_lone: bool = False
    """The launch has no clusters, which saves a few instructions at each step."""

    @property
    def bins(self) -> int:
        return self.threads * self.bins_per_thread

    def base(self) -> Int32:
        return lone_shared_base() if self.is_lone else shared_base()

    def address(self, bin: Int32) -> Int32:
        return self.base() + HEADER_BYTES + 4 * self.skipped + 4 * bin

    def counter(self, number: Int32) -> Int32:
        return self.base() + _COUNTERS + 4 * number

    def reduce(self, operations: list[str], values: list[Number]) -> list[Number]:
        return block.reduce(operations, values, self.threads, self.base())

    def load_own(self) -> list[Int32]:
        first = self.address(self.bins_per_thread * block.thread())
        quads = [load_shared(first + at, 16) for at in range(0, 4 * self.bins_per_thread, 16)]
        return [Int32(word) for quad in quads for word in quad]

    def store_own(self, counts: list[Int32]) -> None:
        first = self.address(self.bins_per_thread * block.thread())
        for at in range(0, self.bins_per_thread, 4):
            store_shared(first + 4 * at, counts[at : at + 4])

    def clear(self) -> None:
        self.store_own([0] * self.bins_per_thread)

    def add(self, window: Window, keys: list[Uint64], valid: list[Boolean]) -> None:
        for key, real in zip(keys, valid, strict=True):
            # A predicated increment would be a branch.
            counts = real & window.holds(key)
            increment_shared(
                ptx.select(counts, self.address(window.bin(key)), self.base() + _UNUSED)
            )

    def starts(self, counts: list[Int32]) -> tuple[list[Int32], Int32]:
        """How many keys precede each of this thread's bins, and the total. One barrier."""
        before, total = block.scan(sum(counts), self.threads, self.base() + _SCAN)
        starts = [before]
        for count in counts[:-1]:
            starts.append(starts[-1] + count)
        return starts, total

    def locate(self, counts: list[Int32], wanted: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """The bin of the `wanted`-th key, the keys before it and in it, and the total.

        The first three mean nothing if the total is less than `wanted`. Two barriers.
        """
        lane, found, totals = warp.lane(), self.base() + _FOUND, self.base() + _SCAN
        in_warp = warp.reduce("add", sum(counts))
        store_shared(totals + 4 * block.warp_index(), [in_warp], lane == 0)
        block.sync()
        theirs = Int32(load_shared(totals + 4 * lane, 4, lane < self.threads // warp.SIZE)[0])
        earlier = warp.reduce("add", ptx.select(lane < block.warp_index(), theirs, 0))

        def look(nothing: tuple[()]) -> tuple[()]:
            starts = accumulate(counts, initial=earlier + warp.scan(sum(counts))[0])
            for i, (count, start) in enumerate(zip(counts, starts, strict=False)):
                here = Uint32(wanted - 1 - start) < Uint32(count)
                store_shared(found, [self.bins_per_thread * block.thread() + i, start], here)
                store_shared(found + 8, [count], here)
            return nothing

        when(Uint32(wanted - 1 - earlier) < Uint32(in_warp), look, ())  # in one warp alone
        total = warp.reduce("add", theirs)
        block.sync()
        bin, before, count, _ = map(Int32, load_shared(found, 16))
        return bin, before, count, total

    @cute.jit
    def find_bar(
        self,
        sweep: Callable[[VisitRanked], None],
        k: Int32,
        most: Int32,
        floor: Uint64,
        guess: Uint64,
        top: Uint64,
    ) -> Uint64:
        """A rank key that between k and `most` of the swept keys reach.

        `sweep(visit)` calls `visit(keys, valid)` on all keys, of which none is above `top` and at
        least k reach `floor`. Each sweep zooms in on the bin of the k-th key, so crowded data costs
        another sweep or two, and distinct keys end the search. It starts from `guess`, because a
        few very low keys would widen the bins. The bins start and end cleared.
        """
        # The lowest value is often a mask, and shared by most of the row. Leaving it out at first
        # means that a second sweep, if there is one, goes straight to its ties.
        lowest, highest = ptx.split(floor)[1], ptx.split(top)[1]
        bottom = ptx.larger(guess, ptx.join(0, lowest + Uint32(lowest < highest)))
        above = Int32(0)
        reaching = most + 1
        while reaching > most:
            window = Window.over(bottom, top, self.bins)
            sweep(self.adder(window))
            block.sync()
            counts = self.load_own()
            self.clear()
            bin, before, count, total = self.locate(counts, k - above)
            if above + total < k:  # the guess was too high
                above += total
                top = bottom - 1
                bottom = floor
            else:
                above += before
                reaching = above + count
                top -= Uint64(bin) << window.shift
                bottom = top - ptx.smaller(top - bottom, (Uint64(1) << window.shift) - 1)
        return bottom

    def adder(self, window: Window) -> VisitRanked:
        return lambda keys, valid: self.add(window, keys, valid)
