"""The 2-norm of each tensor. One launch sums each chunk's squares, and another each tensor's sums.

The order of a tensor's additions does not depend on the others in its list.
"""

from __future__ import annotations

from operator import add
from typing import Any

from cutlass import Float32, Float64, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import Number, get, put
from native_cutedsl.primitives.joins import Slots, adding, tree
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import advance, load_global, shared_base, store_global
from native_ops_optim.kernels.chunks import Chunk, Table, Tile
from native_ops_optim.spec import RESULT_BYTES, THREADS, NormsSpec

_WARPS = THREADS // warp.SIZE


class Norms:
    def __init__(self, spec: NormsSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        table: Int64,
        length: Int32,
        blocks: Int32,
        sums: Int64,
        results: Int64,
        stream: CUstream,
    ) -> None:
        self.launch(self.sum_chunks(Table(table, length), sums), blocks, stream)
        self.launch(self.finish(Table(table, length), sums, results), length, stream)

    def launch(self, kernel: Any, blocks: Int32, stream: CUstream) -> None:
        kernel.launch(
            grid=(blocks, 1, 1),
            block=(THREADS, 1, 1),
            smem=8 * _WARPS,
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def sum_chunks(self, table: Table, sums: Int64) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        total = _block_sum(self.own_squares(table))
        address = advance(sums, block.index(), Int32(4))
        put(store_global, address, [total], "float32", block.thread() == 0)

    def own_squares(self, table: Table) -> Float32:
        chunk = Chunk(table, 1, self.spec.dtype, self.spec.chunk_bits)

        def accumulate(tiles: list[Tile], total: Float32) -> Float32:
            values = [value for tile in tiles for value in tile.load(chunk.starts[0])]
            return total + tree(add, [value * value for value in values])

        return chunk.walk(accumulate, Float32(0), unroll=4)

    @cute.kernel
    def finish(self, table: Table, sums: Int64, results: Int64) -> None:
        block.follow_previous_launch(self.spec.overlap)
        total = Float32(_block_sum(self.own_sums(table, sums)))  # which overflows where aten's does
        address = advance(results, block.index(), Int32(RESULT_BYTES))
        put(store_global, address, [cute.math.sqrt(total)], self.spec.dtype, block.thread() == 0)

    def own_sums(self, table: Table, sums: Int64) -> Float64:
        def accumulate(chunks: list[Int32], total: Float64) -> Float64:
            loaded = [get(load_global, advance(sums, at, Int32(4)), Float32) for at in chunks]
            return sum(map(Float64, loaded), total)

        start, stop = (table.first_block(block.index() + k, self.spec.chunk_bits) for k in (0, 1))
        return sweep(Walk(start + block.thread(), stop, Int32(THREADS), 8), accumulate, Float64(0))


def _block_sum(value: Number) -> Number:
    """For the first thread."""
    joiner = adding(type(value))
    own = (warp.butterfly(value, add),)
    return joiner.over_block(own, Int32(_WARPS), Slots(shared_base(), _WARPS))[0]
