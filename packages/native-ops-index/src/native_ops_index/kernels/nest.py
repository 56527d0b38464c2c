"""Nested loops over a dense tensor: from a piece's number to its place there and in the table.

It takes two steps, so that a thread can have all its indices in flight before it uses any.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import read_records
from native_cutedsl.primitives.bounds import Index, checked
from native_cutedsl.primitives.elements import unpack
from native_cutedsl.primitives.loops import split_by
from native_cutedsl.primitives.memory import advance, load_input
from native_cutedsl.ptx import select
from native_ops_index.spec import IndexedDim, Loop, NestShape

OUT_OF_RANGE = "index out of bounds"


class Nest(NamedTuple):
    count: Any
    loops: tuple[Loop, ...]
    dims: tuple[IndexedDim, ...]
    indices: tuple[Any, ...]
    """The address of each index tensor."""


class Place(NamedTuple):
    exists: Boolean
    table: Int64
    """Without what the indices add."""
    dense: Int64
    indices: list[Index]


def read_nest(shape: NestShape, count: Int32, indices: Sequence[Int64], sizes: Int64) -> Nest:
    records = read_records(sizes, [*[Loop] * shape.depth, *[IndexedDim] * shape.indices])
    loops, dims = records[: shape.depth], records[shape.depth :]
    return Nest(count, tuple(loops), tuple(dims), tuple(indices[: shape.indices]))


def positions(loops: Sequence[Any], number: Int32) -> list[Int32]:
    """Where each loop stands, innermost first."""
    found = []
    for loop in loops[:-1]:
        number, position = split_by(loop, number)
        found.append(position)
    return [*found, number]


def addresses(loops: Sequence[Loop], number: Int32, starts: Sequence[Int64]) -> list[Int64]:
    """`starts` are those of the table, the dense tensor and the indices."""
    for loop, position in zip(loops, positions(loops, number), strict=True):
        strides = loop[Loop._fields.index("table") :]
        starts = [advance(at, position, step) for at, step in zip(starts, strides, strict=False)]
    return list(starts)


def load_index(address: Int64, dtype: str, exists: Boolean) -> Index:
    return unpack(load_input(address, ITEMSIZE[dtype], exists), dtype, 1)[0]


def in_range(indices: Sequence[Index], dim: IndexedDim) -> list[Int32]:
    """A thread with an index out of range stops here, with a device assert."""
    wrapped = [index + select(index < 0, type(index)(dim.wrap), 0) for index in indices]
    return checked(wrapped, dim.size, OUT_OF_RANGE)


def start_place(nest: Nest, dtype: str, number: Int32, table: Int64, dense: Int64) -> Place:
    exists = number < nest.count
    table, dense, *indices = addresses(nest.loops, number, [table, dense, *nest.indices])
    return Place(exists, table, dense, [load_index(at, dtype, exists) for at in indices])


def places_in_table(nest: Nest, places: Sequence[Place]) -> list[Int64]:
    found = [place.table for place in places]
    for k, dim in enumerate(nest.dims):
        chosen = in_range([place.indices[k] for place in places], dim)
        found = [advance(at, n, dim.stride) for at, n in zip(found, chosen, strict=True)]
    return found
