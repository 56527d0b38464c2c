"""Planning the tiles that `staging` moves. This module does not import the DSL.

A tile has three dims, and lies on chip with the first innermost. Each spans a power of two, and a
name that ends in `bits` is the base-2 logarithm of a count. An `operand` is a tensor's index in the
strides of an `Axis`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.integers import ceil_div, gcd, greatest, least
from native_cutedsl.primitives.sizes import VECTOR_BYTES

Access = Literal["along", "across", "single"]
"""A tensor is moved in vectors along the first dim, in vectors along the second, or by element."""

LINE_BYTES = 128
"""A cache line, which a tile reads or writes whole if it can."""


class Room(NamedTuple):
    """Shared memory for a tile, in which each thread has a *run* of consecutive elements."""

    run_bits: int
    element_bytes: int
    """Bytes per element."""

    @property
    def pitch(self) -> int:
        """An odd number of vectors, so that neighbouring threads use other banks."""
        return ((self.element_bytes << self.run_bits) // VECTOR_BYTES | 1) * VECTOR_BYTES

    def nbytes(self, threads: int) -> int:
        return threads * self.pitch + threads // 8 * VECTOR_BYTES


class Team(NamedTuple):
    threads: Any
    skew_bits: Any
    """Shared memory skips a vector after every `2 ** skew_bits` runs. See `Stage.smem_offset`."""


class Extent(NamedTuple):
    """One dim of the tile."""

    size: Any
    """The dim's size in the tensors."""
    bits: Any
    shift: Any
    """Its lowest bit in an element's index on chip."""


class Stride(NamedTuple):
    """One dim of the tile, in one tensor."""

    shift: Any
    """Its lowest bit in an index that counts the tile's elements in the order of that memory."""
    stride: Any
    """In elements."""


def bits_for(size: int) -> int:
    return (size - 1).bit_length()


def innermost_first(axes: Sequence[Axis], operand: int) -> list[int]:
    """The numbers of the axes. Those along which the tensor is broadcast come last."""
    strides = [axis.strides[operand] for axis in axes]
    return sorted(range(len(axes)), key=lambda d: (strides[d] == 0, strides[d]))


class Tiles(NamedTuple):
    dims: tuple[Axis, ...]
    """The tile's three dims."""
    rest: tuple[Axis, ...]

    @property
    def full_bits(self) -> list[int]:
        """The bits that would span each dim."""
        return [bits_for(axis.size) for axis in self.dims]

    def line_bits(self, itemsizes: Sequence[int]) -> list[int]:
        """The bits with which every operand is moved in whole lines."""
        full_bits, line_bits = self.full_bits, [0, 0, 0]
        for operand, itemsize in enumerate(itemsizes):
            left = bits_for(LINE_BYTES // itemsize)
            for d in innermost_first(self.dims, operand):
                taken = least(full_bits[d], left)
                line_bits[d], left = greatest(line_bits[d], taken), left - taken
        return line_bits

    def distribute(self, total: int, wanted: Sequence[int]) -> list[int]:
        """Divide `total` bits among the dims. The first gets what it wants, and any that are
        left."""
        full_bits = self.full_bits
        spare = total - least(full_bits[0], wanted[0])
        third = least(wanted[2], greatest(spare - wanted[1], spare // 2))
        first = least(full_bits[0], total - third - least(wanted[1], spare - third))
        second = least(full_bits[1], total - first - third)
        return [first, second, total - first - second]

    def counts(self, bits: Sequence[int]) -> list[int]:
        return [ceil_div(axis.size, 1 << b) for axis, b in zip(self.dims, bits, strict=True)]

    def padding(self, bits: Sequence[int]) -> int:
        """The number of elements that the tiles cover, in percent of the tensor's."""
        return 100 * (prod(self.counts(bits)) << sum(bits)) // prod(a.size for a in self.dims)

    def access(self, bits: Sequence[int], operand: int, itemsize: int, align: int) -> Access:
        width = VECTOR_BYTES // itemsize
        strides = [axis.strides[operand] for axis in (*self.dims, *self.rest)]
        for d in (0, 1) if align == VECTOR_BYTES else ():
            sizes = self.dims[d].size, 1 << bits[d], *strides[:d], *strides[d + 1 :]
            if strides[d] == 1 and gcd(width, *sizes) == width:
                return "across" if d else "along"
        return "single"

    def records(self, bits: Sequence[int], room: Room, across: int) -> list[Team | Extent]:
        """`across` is the width of the vectors that lie along the second dim, or 1."""
        skew_bits = greatest(bits[0] + bits_for(across) - room.run_bits, 3)
        extents = (Extent(axis.size, bits[d], sum(bits[:d])) for d, axis in enumerate(self.dims))
        return [Team(1 << sum(bits) - room.run_bits, skew_bits), *extents]

    def strides(self, bits: Sequence[int], operand: int) -> list[Stride]:
        order = innermost_first(self.dims, operand)
        return [
            Stride(sum(bits[inner] for inner in order[: order.index(d)]), axis.strides[operand])
            for d, axis in enumerate(self.dims)
        ]
