"""Each value's *key*: the 32-bit number of the table's row that it goes to, for sorting.

Any number of index tensors, in any layout, become one list here. So this is the only kernel of a
sorted scatter that can meet an index out of range, and it runs before the table is written.
"""

from __future__ import annotations

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import store_global, wide
from native_cutedsl.ptx import select
from native_ops_index.kernels.nest import Nest, places_in_table, read_nest, start_place
from native_ops_index.spec import NO_KEY, THREADS, KeysSpec

_UNROLL = 4


class Keys:
    def __init__(self, spec: KeysSpec) -> None:
        self.shape = spec.nest

    @cute.jit
    def __call__(
        self,
        keys: Int64,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        count: Int32,
        has_padding: Int32,
        padding: Int64,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        """If the call `has_padding`, the key of that first index is `NO_KEY`."""
        nest = read_nest(self.shape, count, [first, second, third, fourth], sizes)
        self.make(keys, nest, has_padding, padding).launch(
            grid=(cute.ceil_div(count, THREADS * _UNROLL), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def make(self, keys: Int64, nest: Nest, has_padding: Int32, padding: Int64) -> None:
        self.write_keys(keys, nest, has_padding, padding)

    def write_keys(self, keys: Int64, nest: Nest, has_padding: Int32, padding: Int64) -> None:
        first, zero = block.index() * (THREADS * _UNROLL) + block.thread(), Int64(0)
        numbers = [first + k * THREADS for k in range(_UNROLL)]
        places = [start_place(nest, self.shape.index_dtype, n, zero, zero) for n in numbers]
        skips = [(Int64(place.indices[0]) == padding) & (has_padding != 0) for place in places]
        for place, is_skipped in zip(places, skips, strict=True):
            place.indices[0] = select(is_skipped, 0, place.indices[0])
        rows = places_in_table(nest, places)
        for number, place, row, is_skipped in zip(numbers, places, rows, skips, strict=True):
            key = select(is_skipped, NO_KEY, Int32(row))
            store_global(keys + 4 * wide(number), [key], place.exists)
