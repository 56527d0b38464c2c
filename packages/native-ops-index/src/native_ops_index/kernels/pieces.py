"""A gather, or a plain scatter, in any layout: each thread moves a few pieces.

Pieces are numbered along the dense tensor, so a row gets as many neighbouring threads as it has
pieces, whatever its width. Those threads load the same index, which the L1 cache serves once.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import Words, load_input, store_global
from native_cutedsl.ptx import emit
from native_ops_index.kernels.nest import Nest, places_in_table, read_nest, start_place
from native_ops_index.spec import THREADS, PiecesSpec, unroll_for


class Pieces:
    def __init__(self, spec: PiecesSpec) -> None:
        self.spec, self.unroll = spec, unroll_for(spec.piece_bytes)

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
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        nest = read_nest(self.spec.nest, count, [first, second, third, fourth], sizes)
        self.move(table, dense, nest).launch(
            grid=(cute.ceil_div(count, THREADS * self.unroll), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def move(self, table: Int64, dense: Int64, nest: Nest) -> None:
        self.move_pieces(table, dense, nest)

    def move_pieces(self, table: Int64, dense: Int64, nest: Nest) -> None:
        nbytes, dtype = self.spec.piece_bytes, self.spec.nest.index_dtype
        first = block.index() * (THREADS * self.unroll) + block.thread()
        numbers = [first + k * THREADS for k in range(self.unroll)]
        places = [start_place(nest, dtype, number, table, dense) for number in numbers]
        if self.spec.writes_table:
            pieces = [load_input(place.dense, nbytes, place.exists) for place in places]
            for place, at, piece in zip(places, places_in_table(nest, places), pieces, strict=True):
                store_global(at, piece, place.exists, nbytes)
        else:
            sources = zip(places, places_in_table(nest, places), strict=True)
            pieces = [load_input(at, nbytes, place.exists) for place, at in sources]
            for place, piece in zip(places, pieces, strict=True):
                _store_once(place.dense, piece, place.exists, nbytes)


def _store_once(address: Int64, piece: Words, where: Boolean, nbytes: int) -> None:
    """A store that the L2 cache drops first, so that it keeps the table's rows instead."""
    words = ", ".join(f"${2 + k}" for k in range(len(piece)))
    kind = f"v{len(piece)}.b32" if len(piece) > 1 else f"b{8 * nbytes}"
    emit(f"@$1 st.global.cs.{kind} [$0], {{{words}}};", [], address, Boolean(where), *piece)
