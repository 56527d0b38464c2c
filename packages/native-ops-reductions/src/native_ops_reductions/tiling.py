"""Which kernel walks a layout, and how its work is dealt to threads and blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, gcd, greatest, least, power_above, power_below
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import MOST_CLUSTER
from native_ops_reductions.plan.layout import Layout
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    MAX_ROW_THREADS,
    MERGE_THREADS,
    MERGE_UNROLL,
    Recipe,
    Traversal,
)
from native_ops_reductions.variants import (
    FEWEST_SPLIT_STEPS,
    Menu,
    closest,
    traversals,
    widest_column,
)

WARP = 32

# Memory saturates with about this much in flight. More only adds accumulators to join.
_BYTES_PER_SM = 64 * 1024
# Many small stages overlap one another's copies and arithmetic better than a few large ones.
STAGE_BYTES = 4 * 1024
# About 40 MB. On more, filling the whole GPU gains more than a second launch costs.
_CLUSTERED_STEPS = 600_000
# From here on, reading longer pieces of each row gains more than a second launch costs.
_LARGE_COLUMNS_BYTES = 64_000_000
# Up to here the GPU is done before the host has made a second launch, even if blocks are narrow.
_ONE_LAUNCH_BYTES, _ONE_LAUNCH_COUNT = 24 << 20, 3072


class Tiling(NamedTuple):
    traversal: Traversal
    threads: int
    lanes: int
    """Threads of a block that share an output."""
    block_outputs: int
    splits: int = 1
    """Blocks that share an output."""
    merge_lanes: int = 1

    @property
    def merges(self) -> bool:
        """Whether there is a second launch."""
        return self.traversal.finish == "merge" and self.splits > 1


def choose_tiling(recipe: Recipe, layout: Layout, align: int, device: Device) -> Tiling:
    """`recipe` is the kernel's, and `align` the input's, as in its `View`."""
    itemsize, menu, levels = ITEMSIZE[recipe.source], traversals(recipe), len(layout.reduced)
    if layout.count * layout.outputs == 0:
        return Tiling(closest(menu, "rows", 1, levels)[0], 128, 1, 128)
    across, along = layout.kept[0], layout.reduced[0]
    vector = column_vector(layout, itemsize, align)
    if vector and (found := closest(menu, "columns", vector, levels)):
        return _columns(layout, _for_count(found, layout, 64), itemsize, device)

    one_run, row_bytes = levels == 1 and along.stride == 1, along.size * itemsize
    if one_run and row_bytes > 512:  # whatever its alignment, so one recording serves them all
        return _rows(recipe, layout, 16 // itemsize, device)
    vector = widest_load(along, layout.reduced[1:] + layout.kept, itemsize, align)
    if not one_run:
        return _rows(recipe, layout, vector, device)

    in_order = len(layout.kept) == 1
    if vector * itemsize == 16:
        # A lane for each load means a butterfly for each, which only a light accumulator affords.
        loads = {4: WARP, 8: 8}.get(_accumulator_bytes(recipe), 4)
        if in_order and row_bytes <= 16 * loads and (found := closest(menu, "short", vector, 1)):
            return _short(layout, found[0])
    elif in_order and across.stride == along.size <= 128:
        return _staged(row_bytes, closest(menu, "staged", 1, 1)[0])
    elif row_bytes < 128:  # mostly unaligned ends
        return _rows(recipe, layout, 1, device)
    return _rows(recipe, layout, 16 // itemsize, device)


def column_vector(layout: Layout, itemsize: int, align: int) -> int:
    """The outputs that one load can serve, or 0 if memory runs along the reduced dims."""
    if not 0 < layout.kept[0].stride < (layout.reduced[0].stride or math.inf):
        return 0
    vector = widest_load(layout.kept[0], layout.kept[1:] + layout.reduced, itemsize, align)
    return least(vector, widest_column(itemsize))


def _for_count(found: list[Traversal], layout: Layout, long: int) -> Traversal:
    """The one with the longest steps from `long` elements, and else that with the shortest."""
    return found[-1] if len(found) > 1 and layout.count >= long else found[0]


def _accumulator_bytes(recipe: Recipe) -> int:
    return recipe.fields * ITEMSIZE[recipe.acc] * (2 if recipe.compensated else 1)


def widest_load(inner: Axis, others: tuple[Axis, ...], itemsize: int, align: int) -> int:
    """The most elements of `inner` that one aligned load can take everywhere."""
    if inner.stride != 1:
        return 1
    strides = (axis.stride for axis in others)
    return gcd(align // itemsize, inner.size, *strides)


def _short(layout: Layout, traversal: Traversal) -> Tiling:
    threads, lanes = 256, power_above(layout.count // traversal.vector)
    return Tiling(traversal, threads, lanes, threads // lanes * traversal.unroll)


def _staged(row_bytes: int, traversal: Traversal) -> Tiling:
    fitting = greatest(STAGE_BYTES // row_bytes, WARP)
    threads = least(power_below(fitting), 128)
    return Tiling(traversal, threads, 1, fitting // threads * threads)


def _rows(recipe: Recipe, layout: Layout, vector: int, device: Device) -> Tiling:
    menu, rows = traversals(recipe), layout.outputs
    found = [t for t in closest(menu, "rows", vector, len(layout.reduced)) if t.finish == "merge"]
    traversal = _for_count(found, layout, 1024)
    steps = ceil_div(layout.count // traversal.vector, traversal.unroll)  # for a lone thread
    full = device.sms * _BYTES_PER_SM // 64  # threads

    if 2 * rows <= device.sms and steps >= FEWEST_SPLIT_STEPS:
        return _split_rows(menu, traversal, rows, steps, full, device)

    # A row gets enough lanes to read whole lines, and past a warp four steps to pay for a barrier.
    lanes = greatest(
        least(power_above(steps), 8),
        least(power_above(ceil_div(steps, 2)), WARP),
        least(power_above(ceil_div(steps, 4)), 128),
        least(power_below(full // rows), power_above(steps), MAX_ROW_THREADS),  # fill an idle GPU
    )
    if lanes == 2 * WARP:  # not worth a barrier
        lanes = WARP
    # Over many waves, more lanes shorten the last. Only a light accumulator affords their joins.
    many = least(greatest(power_below(steps // 6), 128), 512)
    light = recipe.fields == 1 or _accumulator_bytes(recipe) <= 2 * ITEMSIZE[recipe.source]
    if light and steps > 6 * WARP and rows * many >= 3 * full:
        lanes = greatest(lanes, many)
    threads = greatest(lanes, 128)
    return Tiling(traversal, threads, lanes, threads // lanes)


def _split_rows(
    menu: Menu, traversal: Traversal, rows: int, steps: int, full: int, device: Device
) -> Tiling:
    """A cluster spares a launch and its scratch, but packs badly beyond half of the GPU."""
    clustered = traversal._replace(finish="cluster")
    if device.has_clusters and clustered in menu:
        for lanes in 512, 256, 128:
            share = lanes * MOST_CLUSTER
            threads = rows * share
            suits = 2 * threads <= full and (3 * threads >= full or steps <= 4 * share)
            if suits and rows * steps <= _CLUSTERED_STEPS:  # last, or it splits every recording
                return Tiling(clustered, lanes, lanes, 1, MOST_CLUSTER)
    splits = least(full // (256 * rows), ceil_div(steps, 256))
    return with_merge(Tiling(traversal, 256, 256, 1), splits)


def _columns(layout: Layout, traversal: Traversal, itemsize: int, device: Device) -> Tiling:
    vector, unroll = traversal.vector, traversal.unroll
    load, columns = vector * itemsize, layout.outputs // vector
    steps = ceil_div(layout.count, unroll)
    full = device.sms * _BYTES_PER_SM // greatest(unroll * load, 64)  # threads

    def lanes_down_to(row_bytes: int) -> int:
        """Slices enough to fill the GPU, if a block still reads `row_bytes` of each row."""
        wanted = least(power_below(full // columns), power_below(steps))
        return greatest(
            least(wanted, COLUMN_THREADS * load // row_bytes),
            COLUMN_THREADS // power_above(columns),
            1,
        )

    nbytes = layout.count * layout.outputs * itemsize
    large = nbytes >= _LARGE_COLUMNS_BYTES
    lanes = lanes_down_to(128 if large else 64)
    if 2.2 * lanes * columns >= full or steps <= 2 * lanes:  # too little left for a second launch
        return column_blocks(traversal, lanes)
    small = nbytes <= _ONE_LAUNCH_BYTES and layout.count <= _ONE_LAUNCH_COUNT
    if small or traversal.finish == "block":
        return column_blocks(traversal, lanes_down_to(32))
    tiling = column_blocks(traversal, lanes_down_to(256 if large and load >= 8 else 128))
    blocks = ceil_div(layout.outputs, tiling.block_outputs)
    splits = least(full // (blocks * COLUMN_THREADS), steps // tiling.lanes)
    return with_merge(tiling, splits) if splits > 1 else tiling


def column_blocks(traversal: Traversal, lanes: int) -> Tiling:
    return Tiling(traversal, COLUMN_THREADS, lanes, COLUMN_THREADS // lanes * traversal.vector)


def with_merge(tiling: Tiling, splits: int) -> Tiling:
    lanes = least(power_above(ceil_div(splits, MERGE_UNROLL)), MERGE_THREADS)
    return tiling._replace(splits=splits, merge_lanes=lanes)
