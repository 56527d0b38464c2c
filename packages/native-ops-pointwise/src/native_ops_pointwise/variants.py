"""Every kernel that the plans can choose. A call that would need another is left to aten.

All dtypes in all layouts would take thousands. So the more programs use a recipe, the more layouts
it has kernels for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, permutations, product
from typing import NamedTuple

from native_core.kit.plan import Context
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.primitives.tiles import Access
from native_ops_pointwise.spec import ACTIVATIONS, FlatSpec, PartsSpec, Recipe, TilesSpec
from native_ops_pointwise.tiling import choose_unroll

_HALVES = "bfloat16", "float16"
_KINDS = "add", "mul", "div"

Accesses = Sequence[tuple[Access, ...]]

# A result's innermost dim is a tile's first, so it is never written across.
_TILED_COPIES: Accesses = [
    (source, result) for source in ("along", "across", "single") for result in ("along", "single")
]
# A result lies as the first operand does, unless that is broadcast, so few mixes of accesses occur.
_ALIGNED_OR_NOT: Accesses = [("along", "across", "along"), ("single", "single", "single")]
_TILED_ARITHMETIC: Accesses = [
    *_ALIGNED_OR_NOT,
    ("across", "along", "along"),
    ("along", "along", "along"),
    ("along", "single", "along"),
    ("single", "across", "along"),
    ("single", "across", "single"),
    ("single", "single", "along"),
]


class Ranks(NamedTuple):
    """The ranks that a recipe's flat kernels are compiled for, at each width."""

    vectors: Sequence[int]
    elements: Sequence[int] = ()
    half_vectors: Sequence[int] = ()
    """Four elements, where a whole vector has eight."""


_ALL = Ranks((4, 6), (2, 3, 4, 6), (4, 6))
_USUAL = Ranks((4,), (2, 3, 4), (4,))
_FEW = Ranks((4,), (2,))
_ALIGNED = Ranks((4,))


def variants(at: Context) -> Iterator[FlatSpec | TilesSpec]:
    name = at.op.rstrip("_")
    if name in ("copy", "cat"):
        yield from _copies()
    if name == "cat":
        yield from _fused_cats()
    if (kind := {"sub": "add", "neg": "mul"}.get(name, name)) in _KINDS:
        yield from _arithmetic(kind)
    elif name not in ("copy", "cat"):  # which share the rest
        yield from _masks_and_activations()


def _copies() -> Iterator[FlatSpec | TilesSpec]:
    for dtype in "int16", "int32", "int64":
        yield from _kernels(Recipe("copy", (dtype,), dtype, dtype), _ALL, _TILED_COPIES)
    for half in _HALVES:
        for source, result in permutations((half, "float32")):
            yield from _kernels(Recipe("copy", (source,), result, result), _ALL, _TILED_COPIES)
        yield from _kernels(Recipe("copy", (half,), "float64", "float64"), _FEW)
    for source, result in permutations(_HALVES):
        yield from _kernels(Recipe("copy", (source,), result, result), _USUAL)
    for source, result in permutations(("float32", "float64")):
        yield from _kernels(Recipe("copy", (source,), result, result), _FEW)


def _fused_cats() -> Iterator[FlatSpec | TilesSpec]:
    """A whole `cat` in one launch."""
    for dtype, parts in product(("int16", "int32"), (2, 3, 4)):
        recipe = Recipe("copy", (dtype,) * parts, dtype, dtype)
        yield from _kernels(recipe, _ALL if parts == 2 else _USUAL)
    for dtype in "int16", "int32":
        yield from _kernels(Recipe("copy", (dtype,), dtype, dtype), _USUAL, kind=PartsSpec)
    yield from _kernels(Recipe("copy", ("int64", "int64"), "int64", "int64"), _FEW)
    for half in _HALVES:
        for sources in permutations((half, "float32")):
            yield from _kernels(Recipe("copy", sources, "float32", "float32"), _FEW)


def _arithmetic(kind: str) -> Iterator[FlatSpec | TilesSpec]:
    # A division in tiles is bound by arithmetic: one in five would be slower than aten's.
    same, mixed = ((), ()) if kind == "div" else (_TILED_ARITHMETIC, _ALIGNED_OR_NOT)
    for dtype in "float32", *_HALVES:
        yield from _kernels(Recipe(kind, (dtype, dtype), dtype, dtype), _ALL, same)
        if kind == "mul":  # by a number
            yield from _kernels(Recipe(kind, (dtype,), dtype, dtype), _ALL)
    for operands in (1, 2) if kind == "mul" else (2,):
        yield from _kernels(Recipe(kind, ("float64",) * operands, "float64", "float64"), _FEW)

    for half in _HALVES:
        for sources in permutations((half, "float32")):
            yield from _kernels(Recipe(kind, sources, "float32", "float32"), _USUAL, mixed)
            if kind == "mul" or sources[0] == half:  # the float32 one has no dims
                yield from _kernels(Recipe(kind, sources, half, half), _ALIGNED)
        yield from _kernels(Recipe(kind, (half, "float32"), "float32", half), _FEW)  # in place
    if kind == "add":
        for sources in permutations(_HALVES):
            yield from _kernels(Recipe(kind, sources, "float32", "float32"), _ALIGNED)


def _masks_and_activations() -> Iterator[FlatSpec | TilesSpec]:
    for dtype in "float32", *_HALVES:
        for sources in ("bool", dtype), ("bool", dtype, dtype):
            yield from _kernels(Recipe("where", sources, dtype, dtype), _USUAL)
        yield from _kernels(Recipe("compare", (dtype, dtype), dtype, "bool"), _USUAL)
        for kind in ACTIVATIONS:  # on single elements, they would be bound by arithmetic
            inputs = (dtype,) * (1 + kind.endswith("backward"))
            yield from _kernels(Recipe(kind, inputs, dtype, dtype), _ALIGNED)


def _kernels(
    recipe: Recipe, ranks: Ranks, tiled: Accesses = (), kind: type[FlatSpec] = FlatSpec
) -> Iterator[FlatSpec | TilesSpec]:
    widest = VECTOR_BYTES // max(recipe.itemsizes)
    for width, listed in {4: ranks.half_vectors, widest: ranks.vectors, 1: ranks.elements}.items():
        if width <= widest:
            yield from (kind(recipe, width, r, choose_unroll(recipe, width)) for r in listed)
    yield from (TilesSpec(recipe, accesses) for accesses in tiled)


KERNELS = frozenset(
    chain(_copies(), _fused_cats(), *map(_arithmetic, _KINDS), _masks_and_activations())
)
