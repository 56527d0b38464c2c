"""Moving a tile between a tensor of any strides and shared memory, where rows lie end to end.

Threads take the tile's elements in the order of the tensor's memory, in several unrolled accesses.
An element's index in that order is a thread's part plus an access's part, in separate bits, so its
addresses are sums of two parts too. The host computes the part of each access, and a thread only
its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import (
    Words,
    await_copies,
    load_input,
    load_shared,
    prefetch_global,
    start_cached_copy,
    start_copy,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.primitives.tiles import Access, Extent, Room, Stride, Team


class Tile(NamedTuple):
    team: Team
    extents: tuple[Extent, ...]


class Offsets(NamedTuple):
    """Where an element is, relative to the tile's first."""

    positions: tuple[Any, ...]
    offset: Any
    smem: Any
    """`offset` is in the tensor, and `smem` in shared memory. Both are in bytes."""


class StagedTensor(NamedTuple):
    address: Any
    strides: tuple[Stride, ...]
    accesses: tuple[Offsets, ...]
    smem_rows: tuple[Any, ...]
    """The shared-memory offsets of the elements of a vector that lies across rows."""
    repeats: Any
    """The tensor is broadcast along one of the tile's dims."""


class Origin(NamedTuple):
    """Where a block's tile starts, in one tensor."""

    positions: Sequence[Int32]
    offset: Int64
    """The offset that the tensor's other dims give, in elements."""
    smem: Int32


class Stage:
    """Moves the tiles of one tensor."""

    def __init__(self, room: Room, access: Access, dtype: str) -> None:
        self.room, self.access, self.itemsize = room, access, ITEMSIZE[dtype]
        self.width = 1 if access == "single" else VECTOR_BYTES // self.itemsize
        self.nbytes = self.width * self.itemsize

    def describe(self, tile: Tile, address: Int64, strides: Sequence[Stride]) -> StagedTensor:
        """In host code: compute the offsets that are the same for every thread."""
        firsts = range(0, 1 << self.room.run_bits, self.width)
        accesses = [self._offsets(tile, strides, tile.team.threads * first) for first in firsts]
        rows = range(self.width if self.access == "across" else 0)
        smem_rows = [self.smem_offset(tile, Int32(row) << tile.extents[0].bits) for row in rows]
        a, b, c = (
            (s.stride == 0) & (e.size > 1) for s, e in zip(strides, tile.extents, strict=True)
        )
        return StagedTensor(
            address, tuple(strides), tuple(accesses), tuple(smem_rows), Int32(a | b | c)
        )

    def smem_offset(self, tile: Tile, index: Int32) -> Int32:
        """Where element `index` lies. The skew puts the rows that a warp reads on different
        banks."""
        run, within = index >> self.room.run_bits, index & (1 << self.room.run_bits) - 1
        skew = (run >> tile.team.skew_bits) * VECTOR_BYTES
        return run * self.room.pitch + skew + within * self.itemsize

    def request(self, tile: Tile, tensor: StagedTensor, origin: Origin) -> Callable[[], None]:
        """Start reading. Call the returned function to finish, and then pass a barrier.

        Shared memory is undefined for what lies outside the tensor.
        """
        accesses = list(self._addresses(tile, tensor, origin))
        if self.access == "along":
            for address, smem, inside in accesses:
                start_copy(smem, address, where=inside & (tensor.repeats == 0))
                start_cached_copy(smem, address, inside & (tensor.repeats != 0))
            return await_copies
        loaded = [load_input(address, self.nbytes, inside) for address, _, inside in accesses]

        def deposit() -> None:
            for (_, smem, _), words in zip(accesses, loaded, strict=True):
                for row, element in enumerate(self._elements(words)):
                    at = smem + tensor.smem_rows[row] if row else smem
                    store_shared(at, element, nbytes=self.itemsize)

        return deposit

    def prefetch(self, tile: Tile, tensor: StagedTensor, origin: Origin) -> None:
        """Start bringing a tile into L2, for a later block."""
        for address, _, inside in self._addresses(tile, tensor, origin):
            prefetch_global(address, inside & (tensor.repeats == 0))

    def read_run(self, smem: Int32) -> Words:
        vectors = range(0, self.itemsize << self.room.run_bits, VECTOR_BYTES)
        return [word for at in vectors for word in load_shared(smem + at, VECTOR_BYTES)]

    def flush(self, tile: Tile, tensor: StagedTensor, origin: Origin) -> None:
        accesses = list(self._addresses(tile, tensor, origin))
        for first in range(0, len(accesses), 8):  # more at once would take too many registers
            batch = accesses[first : first + 8]
            loaded = [self._gather(tensor, smem) for _, smem, _ in batch]
            for (address, _, inside), words in zip(batch, loaded, strict=True):
                store_global(address, words, inside, self.nbytes)

    def _gather(self, tensor: StagedTensor, smem: Int32) -> Words:
        if self.access != "across":
            return load_shared(smem, self.nbytes)
        smem_rows = [smem, *(smem + apart for apart in tensor.smem_rows[1:])]
        parts = [word for at in smem_rows for word in load_shared(at, self.itemsize)]
        each = len(parts) // 4
        return [
            sum(part << 32 // each * k for k, part in enumerate(parts[word * each :][:each]))
            for word in range(4)
        ]

    def _elements(self, words: Words) -> list[Words]:
        if self.itemsize == 8:
            return [words[k : k + 2] for k in range(0, len(words), 2)]
        shifts = range(0, 32, 8 * self.itemsize)
        return [[word >> shift] for word in words for shift in shifts][: self.width]

    def _addresses(
        self, tile: Tile, tensor: StagedTensor, origin: Origin
    ) -> Iterator[tuple[Int64, Int32, Boolean]]:
        """This thread's addresses in both memories, and whether they are inside the tensor."""
        own = self._offsets(tile, tensor.strides, block.thread() * self.width)
        positions = [
            start + position
            for start, position in zip(origin.positions, own.positions, strict=True)
        ]
        remaining = [
            extent.size - position for extent, position in zip(tile.extents, positions, strict=True)
        ]
        offset = origin.offset + _offset(positions, tensor.strides)
        address, smem = tensor.address + offset * self.itemsize, origin.smem + own.smem
        for access in tensor.accesses:
            a, b, c = (
                position < left for position, left in zip(access.positions, remaining, strict=True)
            )
            yield address + access.offset, smem + access.smem, a & b & c

    def _offsets(self, tile: Tile, strides: Sequence[Stride], index: Int32) -> Offsets:
        dims = list(zip(tile.extents, strides, strict=True))
        positions = [
            index >> stride.shift & (Int32(1) << extent.bits) - 1 for extent, stride in dims
        ]
        on_chip = sum(
            position << e.shift for position, e in zip(positions, tile.extents, strict=True)
        )
        offset = _offset(positions, strides) * self.itemsize
        return Offsets(tuple(positions), offset, self.smem_offset(tile, on_chip))


def _offset(positions: Sequence[Int32], strides: Sequence[Stride]) -> Int64:
    return sum(
        wide(position) * stride.stride for position, stride in zip(positions, strides, strict=True)
    )
