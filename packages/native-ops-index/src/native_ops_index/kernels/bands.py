"""A gather of wide rows from a table that is too large for the L2 cache.

The table is cut into *bands* of rows that do fit, and one band is finished before the next, so each
row comes from memory once however often it is chosen. For each band, a block reads its share of the
indices again, lists those that fall in the band, and copies their rows whole.
"""

from __future__ import annotations

from cutlass import Int32, Int64, Uint32, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import NUMBERS, get
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    advance,
    load_input,
    load_once,
    load_shared,
    shared_base,
    store_once,
    store_shared,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.ptx import divide, smaller
from native_ops_index.kernels.nest import Nest, in_range, positions, read_nest
from native_ops_index.spec import MOST_SHARED, THREADS, BandsSpec, NestShape

_UNROLL = 4
_LISTED_BYTES = 8  # a row of the table, and the row of the result that it goes to


class Bands:
    """The nest's loops are the vectors of a row, and the indices."""

    def __init__(self, spec: BandsSpec) -> None:
        self.dtype = spec.index_dtype

    @cute.jit
    def __call__(
        self,
        table: Int64,
        dense: Int64,
        indices: Int64,
        share: Int32,
        bands: Int32,
        band_rows: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        """A block has a `share` of the indices, of at most `MOST_SHARED`."""
        nest = read_nest(NestShape(2, 1, self.dtype), Int32(0), [indices], sizes)
        shares = cute.ceil_div(nest.loops[1].size, share)
        self.gather(table, dense, nest, share, shares, band_rows).launch(
            grid=(bands * shares, 1, 1),
            block=(THREADS, 1, 1),
            smem=block.SCRATCH_BYTES + MOST_SHARED * _LISTED_BYTES,
            stream=stream,
        )

    @cute.kernel
    def gather(
        self, table: Int64, dense: Int64, nest: Nest, share: Int32, shares: Int32, band_rows: Int32
    ) -> None:
        band, number = divide(block.index(), shares)
        count = self.list_rows(nest, number * share, share, band * band_rows, band_rows)
        _copy_rows(table, dense, nest, count)

    def list_rows(self, nest: Nest, first: Int32, share: Int32, low: Int32, rows: Int32) -> Int32:
        """Of the indices from `first`, those that choose one of so many `rows` from `low`."""
        chosen, each = nest.loops[1], MOST_SHARED // THREADS
        numbers = [first + each * block.thread() + k for k in range(each)]
        exist = [number < smaller(first + share, chosen.size) for number in numbers]
        addresses = (advance(nest.indices[0], number, chosen.first_index) for number in numbers)
        indices = [
            get(load_once, address, NUMBERS[self.dtype], exists)
            for address, exists in zip(addresses, exist, strict=True)
        ]
        found = in_range(indices, nest.dims[0])
        are_listed = [
            exists & (Uint32(row - low) < Uint32(rows))
            for row, exists in zip(found, exist, strict=True)
        ]
        slot, count = block.scan(sum(map(Int32, are_listed)), THREADS, shared_base())
        for row, number, is_listed in zip(found, numbers, are_listed, strict=True):
            store_shared(_listed(slot), [row, number], is_listed)
            slot += Int32(is_listed)
        block.sync()
        return count


def _listed(slot: Int32) -> Int32:
    return shared_base() + block.SCRATCH_BYTES + _LISTED_BYTES * slot


def _copy_rows(table: Int64, dense: Int64, nest: Nest, count: Int32) -> None:
    (vectors, chosen), step = nest.loops, Int32(VECTOR_BYTES)
    total = count * vectors.size

    def copy(firsts: list[Int32], nothing: tuple[()]) -> tuple[()]:
        moves = []
        for number in (firsts[0] + k * THREADS for k in range(_UNROLL)):
            exists, (vector, slot) = number < total, positions(nest.loops, number)
            row, position = load_shared(_listed(slot), _LISTED_BYTES, exists)
            source = advance(advance(table, row, nest.dims[0].stride), vector, step)
            target = advance(advance(dense, position, chosen.dense), vector, step)
            moves.append((target, load_input(source, VECTOR_BYTES, exists), exists))
        for target, words, exists in moves:
            store_once(target, words, exists, VECTOR_BYTES)
        return nothing

    sweep(Walk(block.thread(), total, Int32(_UNROLL * THREADS)), copy, ())
