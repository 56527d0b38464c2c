"""The batch-invariant order of a reduction, and how each layout's threads follow it.

A row, with its dims in their own order, is cut into *tiles* of consecutive elements. Those are
dealt in turn to a power of two of *strands*, each of which adds its own up one by one. The first
strand also takes the rest, as one smaller tile for each bit of its size. Then neighbouring strands
are joined, in a perfect binary tree.

All that follows from the row's length and dtype. A strand is a thread, and how many of them share a
block is free to suit the batch and the layout, since every cut of that tree is the same tree.
"""

from __future__ import annotations

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import greatest, least, power_above, power_below
from native_ops_reductions.plan.layout import Layout
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    MAX_ORDERED_THREADS,
    MERGE_THREADS,
    MERGE_UNROLL,
    Recipe,
    Traversal,
)
from native_ops_reductions.tiling import (
    STAGE_BYTES,
    WARP,
    Tiling,
    column_blocks,
    column_vector,
    widest_load,
    with_merge,
)
from native_ops_reductions.variants import Menu, closest, ordered_traversals, tile_of

_MOST_STRANDS = 1 << 17  # enough for one row to keep memory busy
_MOST_SPLITS = MERGE_THREADS * MERGE_UNROLL


def strands_of(tiles: int) -> int:
    """A short row has enough to be read in whole lines. A longer one gives each strand more."""
    wanted = least(tiles // 2, 8), least(tiles // 4, WARP), least(tiles // 8, _MOST_STRANDS)
    return power_below(greatest(*wanted))


def ordered_tiling(recipe: Recipe, layout: Layout, align: int) -> Tiling:
    """Of a layout that was coalesced as `indexed`."""
    itemsize, menu = ITEMSIZE[recipe.source], ordered_traversals(recipe)
    strands = strands_of(layout.count // tile_of(itemsize))
    vector = column_vector(layout, itemsize, align)
    if vector and (found := closest(menu, "columns", vector, len(layout.reduced))):
        tiling = _columns(layout, found[0], itemsize, strands)
    else:
        tiling = _rows(layout, menu, itemsize, align, strands)
    return with_merge(tiling, strands // tiling.lanes) if strands > tiling.lanes else tiling


def _rows(layout: Layout, menu: Menu, itemsize: int, align: int, strands: int) -> Tiling:
    along, *outer = layout.reduced
    tile, vector = tile_of(itemsize), 16 // itemsize
    lanes = strands if strands <= MAX_ORDERED_THREADS else 256
    threads = greatest(lanes, 128)
    teams, levels = threads // lanes, len(layout.reduced)
    # Only whole tiles are read in vectors, so a lone run may have any length.
    if along.size % tile == 0 if outer else along.size >= tile:
        others = *outer, *layout.kept
        if widest_load(along._replace(size=tile), others, itemsize, align) == vector:
            return Tiling(closest(menu, "rows", vector, levels)[0], threads, lanes, teams)
    staged = closest(menu, "staged", 1, levels)
    if staged and along.stride == 1 and len(layout.kept) == 1:
        if layout.kept[0].stride == along.size and strands <= 8:
            turns = greatest(STAGE_BYTES // (teams * along.size * itemsize), 1)
            return Tiling(staged[0], threads, lanes, teams * turns)
    return Tiling(closest(menu, "rows", 1, levels)[0], threads, lanes, teams)


def _columns(layout: Layout, traversal: Traversal, itemsize: int, strands: int) -> Tiling:
    """A block reads a whole line of each row, or half of one if that spares a second launch."""
    lanes = greatest(
        COLUMN_THREADS * traversal.vector * itemsize // 128,
        COLUMN_THREADS // power_above(layout.outputs // traversal.vector),
        strands // _MOST_SPLITS,
    )
    lanes = strands if strands <= least(2 * lanes, COLUMN_THREADS) else lanes
    return column_blocks(traversal, lanes)
