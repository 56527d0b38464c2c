"""The batch-invariant order of a reduction, and how each layout's threads follow it.

A row, with its dims in their own order, is cut into *tiles* of consecutive elements. The tiles go
round-robin to the row's *lanes*, whose number is a power of two, and each lane adds its tiles one
by one. The first lane also takes the remainder, as one smaller tile for each set bit of its size.
Then neighbouring lanes are joined, in a perfect binary tree.

All that follows from the row's length and dtype. A lane is a thread. How many of them share a block
is free to suit the batch and the layout, since the tree is the same wherever blocks cut it.
"""

from __future__ import annotations

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import greatest, least, power_above, power_below
from native_ops_reductions.plan.layout import Layout
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    COMBINE_THREADS,
    COMBINE_UNROLL,
    MAX_ORDERED_THREADS,
    Recipe,
    Traversal,
)
from native_ops_reductions.tiling import (
    STAGE_BYTES,
    WARP,
    Tiling,
    column_blocks,
    column_width,
    widest_load,
    with_splits,
)
from native_ops_reductions.variants import Traversals, closest, ordered_traversals, tile_of

_MAX_ROW_LANES = 1 << 17  # enough for one row to keep memory busy
_MAX_SPLITS = COMBINE_THREADS * COMBINE_UNROLL


def row_lanes_of(tiles: int) -> int:
    """A short row has enough lanes to read whole cache lines. A longer one gives each more
    tiles."""
    wanted = least(tiles // 2, 8), least(tiles // 4, WARP), least(tiles // 8, _MAX_ROW_LANES)
    return power_below(greatest(*wanted))


def ordered_tiling(recipe: Recipe, layout: Layout, align: int) -> Tiling:
    """`layout` must have been coalesced with `indexed=True`."""
    itemsize, available = ITEMSIZE[recipe.source], ordered_traversals(recipe)
    row_lanes = row_lanes_of(layout.count // tile_of(itemsize))
    width = column_width(layout, itemsize, align)
    if width and (found := closest(available, "columns", width, len(layout.reduced))):
        tiling = _columns(layout, found[0], itemsize, row_lanes)
    else:
        tiling = _rows(layout, available, itemsize, align, row_lanes)
    return with_splits(tiling, row_lanes // tiling.lanes) if row_lanes > tiling.lanes else tiling


def _rows(
    layout: Layout, available: Traversals, itemsize: int, align: int, row_lanes: int
) -> Tiling:
    along, *outer = layout.reduced
    tile, width = tile_of(itemsize), 16 // itemsize
    lanes = row_lanes if row_lanes <= MAX_ORDERED_THREADS else 256
    threads = greatest(lanes, 128)
    teams, levels = threads // lanes, len(layout.reduced)
    # Only whole tiles are read in vectors, so a lone run may have any length.
    if along.size % tile == 0 if outer else along.size >= tile:
        others = *outer, *layout.kept
        if widest_load(along._replace(size=tile), others, itemsize, align) == width:
            return Tiling(closest(available, "rows", width, levels)[0], threads, lanes, teams)
    staged = closest(available, "staged", 1, levels)
    if staged and along.stride == 1 and len(layout.kept) == 1:
        if layout.kept[0].stride == along.size and row_lanes <= 8:
            steps = greatest(STAGE_BYTES // (teams * along.size * itemsize), 1)
            return Tiling(staged[0], threads, lanes, teams * steps)
    return Tiling(closest(available, "rows", 1, levels)[0], threads, lanes, teams)


def _columns(layout: Layout, traversal: Traversal, itemsize: int, row_lanes: int) -> Tiling:
    """A block reads a whole line of each row, or half of one if that spares a second launch."""
    lanes = greatest(
        COLUMN_THREADS * traversal.width * itemsize // 128,
        COLUMN_THREADS // power_above(layout.outputs // traversal.width),
        row_lanes // _MAX_SPLITS,
    )
    lanes = row_lanes if row_lanes <= least(2 * lanes, COLUMN_THREADS) else lanes
    return column_blocks(traversal, lanes)
