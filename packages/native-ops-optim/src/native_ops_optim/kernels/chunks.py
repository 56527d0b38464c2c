"""A block's chunk of one tensor in each list: finding it in the table, and walking over it.

A chunk is cut into *tiles* of one vector for each thread. A whole tile of aligned tensors moves as
vectors. In any other, neighbouring threads take neighbouring elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.loops import State, Walk, sweep
from native_cutedsl.primitives.memory import advance, load_global, store_global, wide
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.ptx import larger, popcount, select, smaller
from native_ops_optim.spec import THREADS, first_block


class Table(NamedTuple):
    """As `native_core.kit.lists.Addresses` describes it."""

    start: Any
    length: Any
    """The tensors in each list."""

    def word(self, position: Int32) -> Int64:
        return get(load_global, advance(self.start, position, Int32(8)), Int64)

    def first_block(self, tensor: Int32, chunk_bits: int) -> Int32:
        return Int32(first_block(self.word(tensor), wide(tensor), chunk_bits))

    def address(self, which_list: int, tensor: Int32) -> Int64:
        return self.word(1 + (1 + which_list) * self.length + tensor)


class Tile(NamedTuple):
    """A thread's elements of a tile."""

    dtype: str
    first: Int32
    """The tile's first element in its chunk."""
    stop: Int32 | None
    """The chunk's length, or None if the tile moves as vectors."""

    def accesses(self, chunk: Int64) -> list[tuple[Int64, int, Boolean | None]]:
        """The address of each, its elements, and whether they exist."""
        itemsize = ITEMSIZE[self.dtype]
        width, thread = VECTOR_BYTES // itemsize, block.thread()
        if self.stop is None:
            return [(advance(chunk, self.first + thread * width, Int32(itemsize)), width, None)]
        start, left = advance(chunk, self.first + thread, Int32(itemsize)), self.stop - self.first
        steps = range(0, width * THREADS, THREADS)
        return [(start + step * itemsize, 1, thread + step < left) for step in steps]

    def load(self, chunk: Int64) -> list[Float32]:
        """Those past the end are 0."""
        itemsize = ITEMSIZE[self.dtype]
        loads = [(load_global(at, n * itemsize, where), n) for at, n, where in self.accesses(chunk)]
        return [value for words, n in loads for value in unpack(words, self.dtype, n)]

    def store(self, chunk: Int64, values: Sequence[Float32]) -> None:
        for k, (address, count, where) in enumerate(self.accesses(chunk)):
            put(store_global, address, values[k * count : (k + 1) * count], self.dtype, where)


class Chunk:
    """Of the first `lists` lists. A block that its tensor does not need has an empty one."""

    def __init__(self, table: Table, lists: int, dtype: str, chunk_bits: int) -> None:
        self.dtype, self.tensor = dtype, _tensor_of_block(table, chunk_bits)
        skipped = wide(block.index() - table.first_block(self.tensor, chunk_bits)) << chunk_bits
        left = table.word(self.tensor + 1) - table.word(self.tensor) - skipped
        self.length = Int32(larger(smaller(left, Int64(1 << chunk_bits)), Int64(0)))
        self.starts = [
            table.address(k, self.tensor) + skipped * ITEMSIZE[dtype] for k in range(lists)
        ]

    def walk(self, visit: Callable[[list[Tile], State], State], state: State, unroll: int) -> State:
        """Visit its tiles, up to `unroll` at a time."""
        size = THREADS * VECTOR_BYTES // ITEMSIZE[self.dtype]
        is_aligned = reduce(or_, map(Int32, self.starts)) & (VECTOR_BYTES - 1) == 0
        in_vectors = select(is_aligned, self.length & -size, 0)

        def visitor(stop: Int32 | None) -> Callable[[list[Int32], State], State]:
            return lambda firsts, state: visit([Tile(self.dtype, n, stop) for n in firsts], state)

        state = sweep(Walk(Int32(0), in_vectors, Int32(size), unroll), visitor(None), state)
        return sweep(Walk(in_vectors, self.length, Int32(size)), visitor(self.length), state)


@cute.jit
def _tensor_of_block(table: Table, chunk_bits: int) -> Int32:
    """The last that starts at or before it. In each round, a warp's lanes try 32 candidates."""
    first, candidates = Int32(0), Int32(table.length)
    while candidates > 1:
        step = (candidates + (warp.SIZE - 1)) >> 5
        own = warp.lane() * step
        start = table.first_block(first + smaller(own, candidates - 1), chunk_bits)
        passed = (popcount(warp.ballot((own < candidates) & (start <= block.index()))) - 1) * step
        first += passed
        candidates = smaller(step, candidates - passed)
    return first
