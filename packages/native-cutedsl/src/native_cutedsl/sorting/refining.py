"""A block's sort of rank keys that stays quick where a few values have many ties each.

Logits that were once bfloat16 are such keys: far apart, and each shared by hundreds of elements.
They crowd the bins of an even window. So each bin is cut again, into as many parts as it has keys:
by the index if its keys all tie, and else by their next bits. The merge sort takes what is still
crowded then.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutlass import Float32, Int32, Uint32, Uint64, cute

from native_cutedsl.primitives import block
from native_cutedsl.primitives.histogram import Binning, Histogram, Window
from native_cutedsl.primitives.memory import load_shared, lone_shared_base
from native_cutedsl.primitives.sizes import KEY_BYTES
from native_cutedsl.primitives.sort import Sorter, WriteRanked, load_key
from native_cutedsl.ptx import compute, emit, select, split
from native_cutedsl.sorting.spec import BINS_EACH, sorter_bytes

# A bin's word is its end in the low half, and this flag if its keys do not all tie.
_MIXED = 1 << 16


@dataclass(frozen=True)
class FinerBins:
    """A key's estimated rank, scaled to the number of bins."""

    window: Window
    coarse: Histogram
    scale: Uint32
    """The bins for each key, in units of 2 ** -16."""

    def bin(self, key: Uint64) -> Int32:
        window, bin = self.window, self.window.bin(key)
        (start,) = load_shared(self.coarse.address(bin - 1), 2, bin > 0)
        (word,) = load_shared(self.coarse.address(bin), 4)
        next_bits = split(compute("shl.b64", Uint64, window.top - key, 64 - Int32(window.shift)))[1]
        by_index = (word < _MIXED) & (window.shift > 32)
        part = select(by_index, ~split(key)[0], next_bits)
        within = compute("mul.hi.u32", Uint32, part, ((word & _MIXED - 1) - start) << 16)
        return compute("mul.hi.u32", Int32, (start << 16) + within, self.scale)


@dataclass(frozen=True)
class RefiningSorter(Sorter):
    """It sorts fewer than 2 ** 16 keys."""

    @staticmethod
    def at_start(threads: int, capacity: Int32) -> RefiningSorter:
        """A full one, in the first `sorter_bytes` of shared memory."""
        keys = lone_shared_base() + sorter_bytes(threads, 0)
        histogram = Histogram(threads, BINS_EACH, is_lone=True)
        return RefiningSorter(histogram, keys, keys + KEY_BYTES * capacity, capacity)

    def write_crowded(self, window: Binning, k: Int32, write: WriteRanked) -> None:
        assert isinstance(window, Window)
        finer = replace(self.histogram, skipped=self.histogram.bins)
        finer.clear()
        self.place(window)
        self.flag_mixed_bins(window)
        # One bin is left over, so that rounding cannot lead past the last.
        scale = Uint32(Float32((finer.bins - 1) << 16) / Float32(self.count))
        sorter = Sorter(finer, self.spare, self.keys, self.count, self.skip)
        sorter.write_by_bins(FinerBins(window, self.histogram, scale), k, write)

    @cute.jit
    def flag_mixed_bins(self, window: Window) -> None:
        for position in range(block.thread() + 1, self.count, self.histogram.threads):
            key, before = load_key(self.spare, position), load_key(self.spare, position - 1)
            bin = window.bin(key)
            if (split(key)[1] != split(before)[1]) & (bin == window.bin(before)):
                emit("red.shared.or.b32 [$0], $1;", [], self.histogram.address(bin), _MIXED)
        block.sync()
