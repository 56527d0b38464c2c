"""Moving a tile between a tensor of any strides and shared memory, where rows lie end to end.

Threads take the tile's elements in the order of the tensor's memory. An element's index in that
order is its thread's bits beside its turn's, so its addresses are sums of two parts. The host works
out each turn's, and a thread only its own.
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


class Spot(NamedTuple):
    """Where an element is, from the tile's first."""

    places: tuple[Any, ...]
    offset: Any
    home: Any
    """Both in bytes: in the tensor, and in shared memory."""


class Operand(NamedTuple):
    address: Any
    strides: tuple[Stride, ...]
    turns: tuple[Spot, ...]
    homes: tuple[Any, ...]
    """Of the elements of a vector that lies across rows."""
    repeats: Any
    """The tensor is broadcast along one of the tile's dims."""


class Corner(NamedTuple):
    """Where a block's tile starts, in one tensor."""

    places: Sequence[Int32]
    offset: Int64
    """Of the tensor's other dims, in elements."""
    home: Int32


class Stage:
    """For one of the tensors."""

    def __init__(self, room: Room, access: Access, dtype: str) -> None:
        self.room, self.access, self.itemsize = room, access, ITEMSIZE[dtype]
        self.width = 1 if access == "single" else VECTOR_BYTES // self.itemsize
        self.nbytes = self.width * self.itemsize

    def describe(self, tile: Tile, address: Int64, strides: Sequence[Stride]) -> Operand:
        """In host code."""
        firsts = range(0, 1 << self.room.run_bits, self.width)
        turns = [self._spot(tile, strides, tile.team.threads * first) for first in firsts]
        rows = range(self.width if self.access == "across" else 0)
        homes = [self.home(tile, Int32(row) << tile.extents[0].bits) for row in rows]
        a, b, c = (
            (s.first == 0) & (e.size > 1) for s, e in zip(strides, tile.extents, strict=True)
        )
        return Operand(address, tuple(strides), tuple(turns), tuple(homes), Int32(a | b | c))

    def home(self, tile: Tile, index: Int32) -> Int32:
        """The skew puts the rows that a warp reaches together on different banks."""
        run, within = index >> self.room.run_bits, index & (1 << self.room.run_bits) - 1
        skew = (run >> tile.team.skew_bits) * VECTOR_BYTES
        return run * self.room.pitch + skew + within * self.itemsize

    def request(self, tile: Tile, operand: Operand, corner: Corner) -> Callable[[], None]:
        """Start reading. The result finishes that, and a barrier must follow it.

        What lies outside the tensor is left as it may be.
        """
        turns = list(self._turns(tile, operand, corner))
        if self.access == "along":
            for address, home, inside in turns:
                start_copy(home, address, where=inside & (operand.repeats == 0))
                start_cached_copy(home, address, inside & (operand.repeats != 0))
            return await_copies
        loaded = [load_input(address, self.nbytes, inside) for address, _, inside in turns]

        def deposit() -> None:
            for (_, home, _), words in zip(turns, loaded, strict=True):
                for row, element in enumerate(self._elements(words)):
                    at = home + operand.homes[row] if row else home
                    store_shared(at, element, nbytes=self.itemsize)

        return deposit

    def prefetch(self, tile: Tile, operand: Operand, corner: Corner) -> None:
        """Start bringing a tile into L2, for a later block."""
        for address, _, inside in self._turns(tile, operand, corner):
            prefetch_global(address, inside & (operand.repeats == 0))

    def read_run(self, home: Int32) -> Words:
        vectors = range(0, self.itemsize << self.room.run_bits, VECTOR_BYTES)
        return [word for at in vectors for word in load_shared(home + at, VECTOR_BYTES)]

    def flush(self, tile: Tile, operand: Operand, corner: Corner) -> None:
        turns = list(self._turns(tile, operand, corner))
        for first in range(0, len(turns), 8):  # more at once would take too many registers
            batch = turns[first : first + 8]
            loaded = [self._gather(operand, home) for _, home, _ in batch]
            for (address, _, inside), words in zip(batch, loaded, strict=True):
                store_global(address, words, inside, self.nbytes)

    def _gather(self, operand: Operand, home: Int32) -> Words:
        if self.access != "across":
            return load_shared(home, self.nbytes)
        homes = [home, *(home + further for further in operand.homes[1:])]
        parts = [word for at in homes for word in load_shared(at, self.itemsize)]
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

    def _turns(
        self, tile: Tile, operand: Operand, corner: Corner
    ) -> Iterator[tuple[Int64, Int32, Boolean]]:
        """This thread's addresses in both memories, and whether they are inside the tensor."""
        own = self._spot(tile, operand.strides, block.thread() * self.width)
        places = [start + place for start, place in zip(corner.places, own.places, strict=True)]
        room = [extent.size - place for extent, place in zip(tile.extents, places, strict=True)]
        offset = corner.offset + _offset(places, operand.strides)
        address, home = operand.address + offset * self.itemsize, corner.home + own.home
        for turn in operand.turns:
            a, b, c = (place < left for place, left in zip(turn.places, room, strict=True))
            yield address + turn.offset, home + turn.home, a & b & c

    def _spot(self, tile: Tile, strides: Sequence[Stride], index: Int32) -> Spot:
        dims = list(zip(tile.extents, strides, strict=True))
        places = [index >> stride.shift & (Int32(1) << extent.bits) - 1 for extent, stride in dims]
        on_chip = sum(place << e.home for place, e in zip(places, tile.extents, strict=True))
        offset = _offset(places, strides) * self.itemsize
        return Spot(tuple(places), offset, self.home(tile, on_chip))


def _offset(places: Sequence[Int32], strides: Sequence[Stride]) -> Int64:
    return sum(wide(place) * stride.first for place, stride in zip(places, strides, strict=True))
