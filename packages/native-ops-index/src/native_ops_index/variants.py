"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import get_args

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.sorting.plan import sort_specs
from native_ops_index.plan.indexing import INDEX_DTYPES
from native_ops_index.spec import (
    MAX_COUNT,
    MAX_INDICES,
    NEST_DEPTHS,
    BagsSpec,
    BandsSpec,
    KeysSpec,
    Kind,
    NestShape,
    PiecesSpec,
    Recipe,
    RotateSpec,
    RunsSpec,
    StagedSpec,
    TallySpec,
)
from native_ops_index.tiling import pieces_for_a_thread

_PIECE_BYTES = 16, 8, 4, 2, 1
_BAG_DTYPES = "float32", "bfloat16", "float16"
_NESTS = [
    *(NestShape(depth, 1, dtype) for depth in NEST_DEPTHS for dtype in INDEX_DTYPES),
    *(NestShape(NEST_DEPTHS[-1], count, "int64") for count in range(2, MAX_INDICES + 1)),
]


def combined_piece_bytes(kind: Kind, itemsize: int, has_bags: bool = False) -> list[int]:
    """Widest first. The rarer kinds have only whole vectors and single elements."""
    if kind in ("sum", "last") and not has_bags:
        return [size for size in _PIECE_BYTES if size >= itemsize]
    return [VECTOR_BYTES, itemsize]


def most_pieces(kind: Kind, piece_bytes: int, has_bags: bool = False) -> int:
    """For a thread that combines runs: as many as fill the registers of one vector."""
    return VECTOR_BYTES // max(piece_bytes, 4) if kind != "last" and not has_bags else 1


def variants(at: Context) -> Iterator[Spec]:
    """The ops share their kernels, so each lists them all."""
    yield from _moves()
    yield from _sums(at)
    for dtype, index_dtype, size in product(_BAG_DTYPES, INDEX_DTYPES, _PIECE_BYTES):
        if size >= ITEMSIZE[dtype]:
            yield BagsSpec(dtype, size, index_dtype)
    for depth, size, element in product(NEST_DEPTHS, _PIECE_BYTES, _PIECE_BYTES):
        if element == size or element < size >= 4:
            yield RotateSpec(depth, size, element)


def _moves() -> Iterator[Spec]:
    yield from map(BandsSpec, INDEX_DTYPES)
    for writes_table in False, True:
        for nest, size in product(_NESTS, _PIECE_BYTES):
            for pieces in {1, pieces_for_a_thread(MAX_COUNT, size)}:
                yield PiecesSpec(nest, size, pieces, writes_table)
        for itemsize, index_dtype in product(_PIECE_BYTES[1:], INDEX_DTYPES):
            for size in VECTOR_BYTES, max(itemsize, 4):
                yield StagedSpec(itemsize, size, index_dtype, writes_table)


def _sums(at: Context) -> Iterator[Spec]:
    yield from map(KeysSpec, _NESTS)
    yield from (TallySpec(nest, dtype) for nest in _NESTS for dtype in ("int32", "int64"))
    yield from sort_specs("int32", at.device)
    overlap = at.device.can_overlap
    for kind in get_args(Kind):
        for dtype in ["uint8"] if kind == "last" else FLOATS:
            for size in combined_piece_bytes(kind, ITEMSIZE[dtype]):
                for pieces in {1, most_pieces(kind, size)}:
                    yield RunsSpec(Recipe(kind, dtype, size, pieces), "values", overlap)
                    yield RunsSpec(Recipe(kind, dtype, size, pieces), "partials", overlap)
    for dtype in _BAG_DTYPES:
        for size in combined_piece_bytes("sum", ITEMSIZE[dtype], has_bags=True):
            yield RunsSpec(Recipe("sum", dtype, size), "bags", overlap)
