"""The last launch of a gradient for the filters, which adds up the parts of each sum in one order.

Each split has left all the sums in a row: for each channel, those of its weights and then its bias.
"""

from __future__ import annotations

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.joins import Slots, adding
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import advance, load_global, shared_base, store_global
from native_cutedsl.ptx import divide, select
from native_ops_image.spec import THREADS, FilterSumsSpec, SumsGrid


class FilterSums:
    def __init__(self, spec: FilterSumsSpec) -> None:
        self.dtype, self.joiner = spec.dtype, adding(Float32)

    @cute.jit
    def __call__(
        self, parts: Int64, filters: Int64, bias: Int64, sizes: Int64, stream: CUstream
    ) -> None:
        (grid,) = read_records(sizes, [SumsGrid])
        self.add(parts, filters, bias, grid).launch(
            grid=(cute.ceil_div(grid.sums, grid.lanes), 1, 1),
            block=(THREADS, 1, 1),
            smem=THREADS * self.joiner.nbytes,
            stream=stream,
        )

    @cute.kernel
    def add(self, parts: Int64, filters: Int64, bias: Int64, grid: SumsGrid) -> None:
        self.write_sums(parts, filters, bias, grid)

    def write_sums(self, parts: Int64, filters: Int64, bias: Int64, grid: SumsGrid) -> None:
        first_split, lane = divide(block.thread(), grid.lanes)
        number = block.index() * grid.lanes + lane

        def add_parts(splits: list[Int32], total: Float32) -> Float32:
            addresses = [advance(parts, split * grid.sums + number, Int32(4)) for split in splits]
            return total + sum(get(load_global, address, Float32) for address in addresses)

        count = select(number < grid.sums, grid.splits, 0)
        walk = Walk(first_split, count, divide(THREADS, grid.lanes)[0], 4)
        own, slots = sweep(walk, add_parts, Float32(0)), Slots(shared_base(), THREADS)
        (total,) = self.joiner.over_slices([(own,)], grid.lanes, THREADS, slots)

        channel, weight = divide(number, grid.weights + 1)
        is_bias = weight == grid.weights
        start, place = select(is_bias, bias, filters), select(is_bias, channel, number - channel)
        writes = (first_split == 0) & (number < grid.sums) & (start != 0)
        address = advance(start, place, Int32(ITEMSIZE[self.dtype]))
        put(store_global, address, total, self.dtype, writes)
