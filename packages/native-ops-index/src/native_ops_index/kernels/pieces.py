"""A gather, or a plain scatter, in any layout: each thread moves a few pieces.

Pieces are numbered along the dense tensor, so a row gets as many neighbouring threads as it has
pieces, whatever its width. Those threads load the same index, which the L1 cache serves once.
"""

from __future__ import annotations

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import Words, load_input, store_global, store_once
from native_ops_index.kernels.nest import (
    Nest,
    advance,
    places_in_table,
    positions,
    read_nest,
    start_place,
)
from native_ops_index.spec import THREADS, PiecesSpec, unroll_for


class Pieces:
    def __init__(self, spec: PiecesSpec) -> None:
        self.spec, self.unroll = spec, unroll_for(spec.piece_bytes, spec.pieces)

    @cute.jit
    def __call__(
        self,
        table: Int64,
        dense: Int64,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        count: Int32,
        row_pieces: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        nest = read_nest(self.spec.nest, count, [first, second, third, fourth], sizes)
        self.move(table, dense, nest, row_pieces).launch(
            grid=(cute.ceil_div(count, THREADS * self.unroll), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def move(self, table: Int64, dense: Int64, nest: Nest, row_pieces: Int32) -> None:
        self.move_pieces(table, dense, nest, row_pieces)

    def move_pieces(self, table: Int64, dense: Int64, nest: Nest, row_pieces: Int32) -> None:
        nbytes, dtype, row = self.spec.piece_bytes, self.spec.nest.index_dtype, nest.loops[0]
        first = block.index() * (THREADS * self.unroll) + block.thread()
        numbers = [first + k * THREADS for k in range(self.unroll)]
        places = [start_place(nest, dtype, number, table, dense) for number in numbers]

        # A thread's pieces of one row lie as far apart as the innermost loop is long.
        gaps = [k * row.size for k in range(self.spec.pieces)]
        exist = [
            place.exists & (positions(nest.loops, number)[0] + gap < row_pieces)
            if k
            else place.exists
            for number, place in zip(numbers, places, strict=True)
            for k, gap in enumerate(gaps)
        ]

        def spread(starts: list[Int64]) -> list[Int64]:
            return [
                advance(at, gap, Int32(nbytes)) if k else at
                for at in starts
                for k, gap in enumerate(gaps)
            ]

        def load(addresses: list[Int64]) -> list[Words]:
            return [
                load_input(at, nbytes, where) for at, where in zip(addresses, exist, strict=True)
            ]

        in_dense = spread([place.dense for place in places])
        if self.spec.writes_table:  # the values do not wait for the indices
            pieces, targets = load(in_dense), spread(places_in_table(nest, places))
        else:
            pieces, targets = load(spread(places_in_table(nest, places))), in_dense
        store = store_global if self.spec.writes_table else store_once
        for target, piece, where in zip(targets, pieces, exist, strict=True):
            store(target, piece, where, nbytes)
