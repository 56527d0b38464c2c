"""Multiply each tensor by a number that lies on the GPU.

Clipping passes exactly 1 for gradients that are within the limit, and then nothing is touched.
"""

from __future__ import annotations

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives.elements import unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import load_global
from native_ops_optim.kernels.chunks import Chunk, Table, Tile
from native_ops_optim.spec import THREADS, ScaleSpec


class Scale:
    def __init__(self, spec: ScaleSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, table: Int64, length: Int32, blocks: Int32, factor: Int64, stream: CUstream
    ) -> None:
        self.scale(Table(table, length), factor).launch(
            grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def scale(self, table: Table, address: Int64) -> None:
        (factor,) = unpack(load_global(address, ITEMSIZE[self.spec.dtype]), self.spec.dtype, 1)
        if factor != 1.0:
            self.scale_chunk(table, factor)

    def scale_chunk(self, table: Table, factor: Float32) -> None:
        chunk = Chunk(table, 1, self.spec.dtype, self.spec.chunk_bits)
        (start,) = chunk.starts

        def multiply(tiles: list[Tile], nothing: Fields) -> Fields:
            for tile, values in [(tile, tile.load(start)) for tile in tiles]:
                tile.store(start, [value * factor for value in values])
            return nothing

        chunk.walk(multiply, (), unroll=2)
