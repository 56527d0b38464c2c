"""Which kernel takes a call, and how its work is divided among threads and blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.integers import gcd, greatest, least
from native_core.kit.plan import ALIGNMENT, Decline, Launch, Reference
from native_cutedsl.primitives.sizes import LEVELS, VECTOR_BYTES, Level, levels_of, table
from native_cutedsl.primitives.tiles import LINE_BYTES, Tiles, innermost_first
from native_ops_pointwise.spec import (
    MAX_INPUTS,
    MAX_PARTS,
    TILED_KINDS,
    FlatSpec,
    Grid,
    Part,
    PartsSpec,
    Recipe,
    TilesSpec,
)

MAX_RANK = 3 + LEVELS
_BURST_BYTES = 64  # what memory delivers at once
_CACHED = 256  # elements that a block reorders well enough through L1


class Operand(NamedTuple):
    """One tensor of a launch. The result comes last."""

    reference: Reference
    strides: Sequence[int]
    align: int = ALIGNMENT
    start: int = 0
    """Elements from the tensor's address to the first that the launch touches."""

    def alignment(self, itemsize: int) -> int:
        return gcd(self.align, self.start * itemsize)


def axes_of(shape: Sequence[int], operands: Sequence[Operand]) -> tuple[Axis, ...]:
    """The fewest loops, in the order of the result's memory."""
    return merged(_in_order(shape, operands)) or (Axis(1, (1,) * len(operands)),)


def too_deep(axes: Sequence[Axis]) -> Decline | None:
    return Decline("there are too many dims that do not merge") if len(axes) > MAX_RANK else None


def lacks_tiles(recipe: Recipe, axes: Sequence[Axis]) -> Decline | None:
    if recipe.kind not in TILED_KINDS and _transposed_axis(recipe, axes):
        return Decline("an operand is transposed")
    return None


def launch(
    recipe: Recipe, axes: Sequence[Axis], operands: Sequence[Operand], alpha: float
) -> Launch:
    if transposed := _transposed_axis(recipe, axes):
        return _tiled(recipe, _lay_out(recipe, axes, *transposed), operands, alpha)
    return _flat(recipe, axes, operands, _width(recipe, axes, operands), alpha)


def padding(recipe: Recipe, axes: Sequence[Axis]) -> int:
    """See `Tiles.padding`."""
    transposed = _transposed_axis(recipe, axes)
    if transposed is None:
        return 100
    tiles = _lay_out(recipe, axes, *transposed)
    return tiles.padding(choose_tile(recipe, tiles))


def fused_cat(
    recipe: Recipe,
    shape: Sequence[int],
    dim: int,
    starts: Sequence[int],
    sources: Sequence[Operand],
    result: Operand,
) -> Launch | None:
    """One launch for a whole `cat`, so that its parts fill cache lines together. None if a source
    is transposed. More than `MAX_INPUTS` sources must have the same dtype and strides."""
    # One more operand counts the positions along the dim, which also keeps that dim from merging.
    operands = [*sources, result]
    counter = Operand(result.reference, [int(d == dim) for d in range(len(shape))])
    counted = axes_of(shape, [*sources, counter, result])
    axes = [Axis(axis.size, (*axis.strides[:-2], axis.out_stride)) for axis in counted]
    if too_deep(axes) or _transposed_axis(recipe, axes):
        return None
    shifts = [
        -start * operand.strides[dim] for start, operand in zip(starts, sources, strict=False)
    ]
    width = _width(recipe, axes, operands, starts if counted[0].strides[-2] else ())
    parts = [Part(starts[k], starts[k + 1] - starts[k], shift) for k, shift in enumerate(shifts)]
    if len(sources) <= MAX_INPUTS:
        return _flat(recipe, counted, operands, width, 1.0, parts)

    alike = [Axis(axis.size, (axis.stride, *axis.strides[-2:])) for axis in counted]
    absent = MAX_PARTS - len(sources)
    parts += [Part(shape[dim])] * absent
    one = recipe._replace(sources=recipe.sources[:1])
    spec, (*_, alpha, sizes) = _flat(one, alike, [sources[0], result], width, 1.0, parts, PartsSpec)
    references = [*(source.reference for source in sources), *[None] * absent, result.reference]
    return Launch(spec, [*references, alpha, sizes])


def choose_unroll(recipe: Recipe, width: int) -> int:
    """About 16 bytes in flight for each thread keep memory busy, and more are slower. A comparison
    writes little, and so needs more."""
    is_full = width * max(recipe.itemsizes[:-1]) == VECTOR_BYTES and recipe.kind != "compare"
    return 4 if width == 1 else 1 if is_full else 2


def choose_tile(recipe: Recipe, tiles: Tiles) -> list[int]:
    total = greatest(least(12, sum(tiles.full_bits)), recipe.room.run_bits + 5)
    *sources, result = recipe.itemsizes
    if tiles.dims[0].size * result % VECTOR_BYTES != 0:
        # Each row of the tile then starts and ends in a partly written sector. Make the rows
        # longer: as many elements as a cache line has bytes.
        result = 1
    return tiles.distribute(total, tiles.line_bits([*sources, result]))


def _in_order(shape: Sequence[int], operands: Sequence[Operand]) -> list[Axis]:
    axes = [
        Axis(size, tuple(operand.strides[d] for operand in operands))
        for d, size in enumerate(shape)
    ]
    return sorted((axis for axis in axes if axis.size != 1), key=lambda axis: axis.out_stride)


def _nearest(axes: Sequence[Axis], operand: int, elements: int) -> list[int]:
    """The axes that `elements` consecutive elements of the operand's memory run through."""
    near, reach = [], 1
    for d in innermost_first(axes, operand):
        if reach >= elements or not 0 < axes[d].strides[operand] < elements:
            break
        near.append(d)
        reach = axes[d].size * axes[d].strides[operand]
    return near


def _transposed_axis(recipe: Recipe, axes: Sequence[Axis]) -> tuple[int, int] | None:
    """A source, and an axis along which its neighbours lie far apart in the result."""
    # Tiles cost arithmetic more than they cost a copy, so arithmetic accepts reading single
    # sectors.
    granule = _BURST_BYTES if recipe.kind == "copy" else _BURST_BYTES // 2
    for operand, itemsize in enumerate(recipe.itemsizes[:-1]):
        if prod(axis.size for axis in axes if axis.strides[operand] == 0) >= 8:
            continue  # it is broadcast, and a small share of the traffic
        for d in _nearest(axes, operand, granule // itemsize):
            inner = [
                axis.size for axis in axes[:d] if axis.strides[operand] > axes[d].strides[operand]
            ]
            if prod(inner) > 4 and prod(axis.size for axis in axes[: d + 1]) > _CACHED:
                return operand, d
    return None


def _lay_out(recipe: Recipe, axes: Sequence[Axis], operand: int, across: int) -> Tiles:
    sizes = recipe.itemsizes
    near = [d for s in (-1, operand) for d in _nearest(axes, s, LINE_BYTES // sizes[s])]
    order = list(dict.fromkeys([0, across, *near, *range(len(axes))]))
    ordered = [*(axes[d] for d in order), *[Axis(1, (0,) * len(sizes))] * (3 - len(axes))]
    return Tiles(tuple(ordered[:3]), tuple(ordered[3:]))


def _width(
    recipe: Recipe, axes: Sequence[Axis], operands: Sequence[Operand], cuts: Sequence[int] = ()
) -> int:
    """A source may be broadcast along the innermost axis. Otherwise vectors must be aligned."""
    inner, *outer = axes
    numbers = [inner.size, *cuts]
    for k, (operand, itemsize) in enumerate(zip(operands, recipe.itemsizes, strict=True)):
        if inner.strides[k] == 1:
            numbers += [operand.alignment(itemsize) // itemsize, *(a.strides[k] for a in outer)]
        elif inner.strides[k] != 0:
            return 1
    widest = VECTOR_BYTES // max(recipe.itemsizes)
    return next(width for width in (widest, min(widest, 4), 1) if gcd(width, *numbers) == width)


def _flat(
    recipe: Recipe,
    axes: Sequence[Axis],
    operands: Sequence[Operand],
    width: int,
    alpha: float,
    parts: Sequence[Part] = (),
    kind: type[FlatSpec] = FlatSpec,
) -> Launch:
    # Each loop costs a division, which only single elements notice.
    rank = next(r for r in ((2, 3, 4) if width == 1 else (4,)) + (MAX_RANK,) if len(axes) <= r)
    padded = [*axes, *[Axis(1, (0,) * len(axes[0].strides))] * (rank - len(axes))]
    sizes = table(
        Grid(prod(axis.size for axis in axes) // width, operands[-1].start),
        *(Level.of(axis.size) for axis in padded),
        *zip(*(axis.strides for axis in padded), strict=True),
        *parts,
    )
    spec = kind(recipe, width, rank, choose_unroll(recipe, width))
    return Launch(spec, [*_references(operands), alpha, sizes])


def _tiled(recipe: Recipe, tiles: Tiles, operands: Sequence[Operand], alpha: float) -> Launch:
    bits, pairs = choose_tile(recipe, tiles), list(zip(operands, recipe.itemsizes, strict=True))
    accesses = [tiles.access(bits, k, size, s.alignment(size)) for k, (s, size) in enumerate(pairs)]
    across = (VECTOR_BYTES // pairs[k][1] for k, kind in enumerate(accesses) if kind == "across")
    counts = tiles.counts(bits)
    records: list[Iterable[int]] = [
        Grid(prod(counts) * prod(axis.size for axis in tiles.rest), operands[-1].start),
        *tiles.records(bits, recipe.room, next(across, 1)),
        *map(Level.of, counts),
    ]
    for k in range(len(operands)):
        rest = [Axis(axis.size, (axis.strides[k],)) for axis in tiles.rest]
        records += [*tiles.strides(bits, k), *levels_of(rest, 1)]
    return Launch(
        TilesSpec(recipe, tuple(accesses)), [*_references(operands), alpha, table(*records)]
    )


def _references(operands: Sequence[Operand]) -> list[Reference | None]:
    *sources, result = (operand.reference for operand in operands)
    return [*sources, *[None] * (MAX_INPUTS - len(sources)), result]
