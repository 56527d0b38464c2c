"""Every kernel that the plan can choose.

Each dtype has kernels for a scan in that dtype, and so do the casts that programs make. Any other
cast is made by a copy, as in aten. Only the common recipes have kernels that move vectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from native_core.kit.plan import Context
from native_cutedsl.primitives.tiles import Access
from native_ops_scan.ops import OPS
from native_ops_scan.spec import Recipe, ScanSpec
from native_ops_scan.tiling import choose_run_bits

# Pairs of a source's dtype and a result's.
_COMMON = [(dtype, dtype) for dtype in ("float32", "bfloat16", "float16")]
_AUTOCAST = [("bfloat16", "float32"), ("float16", "float32")]
_POSITIONS = [
    *((mask, "int64") for mask in ("bool", "uint8", "int32", "int64")),
    ("int32", "int32"),
]

_IN_VECTORS = {"cumsum": [*_COMMON, *_AUTOCAST, *_POSITIONS, ("float64", "float64")]}
_CASTS_BY_ELEMENT = {"cumsum": [("bool", "int32"), ("bool", "float32")], "cumprod": _AUTOCAST}


def moves_vectors(recipe: Recipe) -> bool:
    return (recipe.source, recipe.result) in _IN_VECTORS.get(recipe.kind, _COMMON)


def has_kernel(kind: str, source: str, result: str) -> bool:
    if source == result:
        return result != "bool" or kind in ("cummax", "cummin")
    return (source, result) in (*_IN_VECTORS.get(kind, ()), *_CASTS_BY_ELEMENT.get(kind, ()))


def variants(at: Context) -> Iterator[ScanSpec]:
    kind: Any = at.op.strip("_")
    dtypes = next(op.dtypes for op in OPS if op.name == at.op) or ()
    for source, result in product(dtypes, dtypes):
        if has_kernel(kind, source, result):
            usual, long = (choose_run_bits(kind, source, result, row) for row in (False, True))
            for run_bits in sorted({usual, long}):
                recipe = Recipe(kind, source, result, run_bits)
                for access, chained in _accesses(recipe, run_bits == usual, run_bits == long):
                    yield ScanSpec(recipe, access, chained, chained and at.device.can_overlap)


def _accesses(
    recipe: Recipe, for_other_shapes: bool, for_long_rows: bool
) -> list[tuple[Access, bool]]:
    """The (access, chained) pairs that a recipe is compiled for. Only long rows are chained with
    vectors `along` the scan, and only columns are read `across` it."""
    accesses: list[tuple[Access, bool]] = [("single", False), ("single", True)]
    if moves_vectors(recipe):
        accesses.append(("along", False))
        if for_long_rows:
            accesses.append(("along", True))
        if for_other_shapes:
            accesses += [("across", False), ("across", True)]
    return accesses
