"""Which kernel takes a call, and how its work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.integers import gcd, greatest, least
from native_core.kit.plan import ALIGNMENT, Decline, Launch, Reference
from native_cutedsl.primitives.sizes import LEVELS, VECTOR_BYTES, Level, levels_of, table
from native_cutedsl.primitives.tiles import LINE_BYTES, Tiles, innermost_first
from native_ops_pointwise.spec import MOST_INPUTS, FlatSpec, Part, Recipe, Span, TilesSpec

MOST_RANK = 3 + LEVELS
_BURST_BYTES = 64  # what memory delivers at once
_CACHED = 256  # elements that a block reorders well enough through L1


class Side(NamedTuple):
    """One tensor of a launch. The result comes last."""

    reference: Reference
    strides: Sequence[int]
    align: int = ALIGNMENT
    start: int = 0
    """Elements from its address."""

    def alignment(self, itemsize: int) -> int:
        return gcd(self.align, self.start * itemsize)


def axes_of(shape: Sequence[int], sides: Sequence[Side]) -> tuple[Axis, ...]:
    """The fewest loops, in the order of the result's memory."""
    return merged(_in_order(shape, sides)) or (Axis(1, (1,) * len(sides)),)


def too_deep(axes: Sequence[Axis]) -> Decline | None:
    return Decline("there are too many dims that do not merge") if len(axes) > MOST_RANK else None


def launch(recipe: Recipe, axes: Sequence[Axis], sides: Sequence[Side], alpha: float) -> Launch:
    if crossing := _crossing(recipe, axes):
        return _tiled(recipe, _lay_out(recipe, axes, *crossing), sides, alpha)
    return _flat(recipe, axes, sides, _width(recipe, axes, sides), alpha)


def padding(recipe: Recipe, axes: Sequence[Axis]) -> int:
    """See `Tiles.padding`."""
    crossing = _crossing(recipe, axes)
    if crossing is None:
        return 100
    tiles = _lay_out(recipe, axes, *crossing)
    return tiles.padding(choose_tile(recipe, tiles))


def joining(
    recipe: Recipe,
    shape: Sequence[int],
    dim: int,
    starts: Sequence[int],
    sources: Sequence[Side],
    result: Side,
) -> Launch | None:
    """A whole `cat`, so that its parts fill lines of memory together. None if that needs tiles."""
    # One more side counts the places along the dim, which also keeps that dim from merging.
    sides = [*sources, result]
    counter = Side(result.reference, [int(d == dim) for d in range(len(shape))])
    counted = axes_of(shape, [*sources, counter, result])
    axes = [Axis(axis.size, (*axis.strides[:-2], axis.out_stride)) for axis in counted]
    if too_deep(axes) or _crossing(recipe, axes):
        return None
    shifts = [-start * side.strides[dim] for start, side in zip(starts, sources, strict=False)]
    width = _width(recipe, axes, sides, starts if counted[0].strides[-2] else ())
    parts = [Part(starts[k], starts[k + 1] - starts[k], shift) for k, shift in enumerate(shifts)]
    return _flat(recipe, counted, sides, width, 1.0, parts)


def choose_turns(recipe: Recipe, width: int) -> int:
    """About 16 bytes in flight for each thread keep memory busy. More are slower."""
    return 4 if width == 1 else 1 if width * max(recipe.itemsizes[:-1]) == VECTOR_BYTES else 2


def choose_tile(recipe: Recipe, tiles: Tiles) -> list[int]:
    total = greatest(least(12, sum(tiles.whole)), recipe.room.run_bits + 5)
    *sources, result = recipe.itemsizes
    if tiles.dims[0].size * result % VECTOR_BYTES != 0:
        # A stretch of the result then has two ends that fill only part of a sector. It is made
        # longer: as many elements as a line has bytes.
        result = 1
    return tiles.share_out(total, tiles.wanted([*sources, result]))


def _in_order(shape: Sequence[int], sides: Sequence[Side]) -> list[Axis]:
    axes = [Axis(size, tuple(side.strides[d] for side in sides)) for d, size in enumerate(shape)]
    return sorted((axis for axis in axes if axis.size != 1), key=lambda axis: axis.out_stride)


def _nearest(axes: Sequence[Axis], side: int, elements: int) -> list[int]:
    """The axes that a stretch of so many elements of that side's memory runs through."""
    near, reach = [], 1
    for d in innermost_first(axes, side):
        if reach >= elements or not 0 < axes[d].strides[side] < elements:
            break
        near.append(d)
        reach = axes[d].size * axes[d].strides[side]
    return near


def _crossing(recipe: Recipe, axes: Sequence[Axis]) -> tuple[int, int] | None:
    """A source, and an axis along which its neighbours lie far apart in the result."""
    # Arithmetic in tiles costs more than a copy does, so it bears with reading single sectors.
    piece = _BURST_BYTES if recipe.kind == "copy" else _BURST_BYTES // 2
    for side, itemsize in enumerate(recipe.itemsizes[:-1]):
        if prod(axis.size for axis in axes if axis.strides[side] == 0) >= 8:
            continue  # it is broadcast, and a small share of the traffic
        for d in _nearest(axes, side, piece // itemsize):
            inner = [axis.size for axis in axes[:d] if axis.strides[side] > axes[d].strides[side]]
            if prod(inner) > 4 and prod(axis.size for axis in axes[: d + 1]) > _CACHED:
                return side, d
    return None


def _lay_out(recipe: Recipe, axes: Sequence[Axis], side: int, across: int) -> Tiles:
    sizes = recipe.itemsizes
    near = [d for s in (-1, side) for d in _nearest(axes, s, LINE_BYTES // sizes[s])]
    order = list(dict.fromkeys([0, across, *near, *range(len(axes))]))
    ordered = [*(axes[d] for d in order), *[Axis(1, (0,) * len(sizes))] * (3 - len(axes))]
    return Tiles(tuple(ordered[:3]), tuple(ordered[3:]))


def _width(
    recipe: Recipe, axes: Sequence[Axis], sides: Sequence[Side], cuts: Sequence[int] = ()
) -> int:
    """A source may be broadcast along the innermost axis. Otherwise vectors must be aligned."""
    inner, *outer = axes
    numbers = [inner.size, *cuts]
    for k, (side, itemsize) in enumerate(zip(sides, recipe.itemsizes, strict=True)):
        if inner.strides[k] == 1:
            numbers += [side.alignment(itemsize) // itemsize, *(a.strides[k] for a in outer)]
        elif inner.strides[k] != 0:
            return 1
    widest = VECTOR_BYTES // max(recipe.itemsizes)
    return next(width for width in (widest, min(widest, 4), 1) if gcd(width, *numbers) == width)


def _flat(
    recipe: Recipe,
    axes: Sequence[Axis],
    sides: Sequence[Side],
    width: int,
    alpha: float,
    parts: Sequence[Part] = (),
) -> Launch:
    # Each loop costs a division, which only single elements notice.
    rank = next(r for r in ((2, 3, 4) if width == 1 else (4,)) + (MOST_RANK,) if len(axes) <= r)
    padded = [*axes, *[Axis(1, (0,) * len(axes[0].strides))] * (rank - len(axes))]
    sizes = table(
        Span(prod(axis.size for axis in axes) // width, sides[-1].start),
        *(Level.of(axis.size) for axis in padded),
        *zip(*(axis.strides for axis in padded), strict=True),
        *parts,
    )
    spec = FlatSpec(recipe, width, rank, choose_turns(recipe, width))
    return Launch(spec, [*_references(sides), alpha, sizes])


def _tiled(recipe: Recipe, tiles: Tiles, sides: Sequence[Side], alpha: float) -> Launch:
    bits, pairs = choose_tile(recipe, tiles), list(zip(sides, recipe.itemsizes, strict=True))
    accesses = [tiles.access(bits, k, size, s.alignment(size)) for k, (s, size) in enumerate(pairs)]
    across = (VECTOR_BYTES // pairs[k][1] for k, kind in enumerate(accesses) if kind == "across")
    counts = tiles.counts(bits)
    records: list[Iterable[int]] = [
        Span(prod(counts) * prod(axis.size for axis in tiles.rest), sides[-1].start),
        *tiles.records(bits, recipe.room, next(across, 1)),
        *map(Level.of, counts),
    ]
    for k in range(len(sides)):
        rest = [Axis(axis.size, (axis.strides[k],)) for axis in tiles.rest]
        records += [*tiles.strides(bits, k), *levels_of(rest, 1)]
    return Launch(TilesSpec(recipe, tuple(accesses)), [*_references(sides), alpha, table(*records)])


def _references(sides: Sequence[Side]) -> list[Reference | None]:
    *sources, result = (side.reference for side in sides)
    return [*sources, *[None] * (MOST_INPUTS - len(sources)), result]
