"""Which kernel walks a layout, and how its work is divided among threads and blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

from native_core.kit.axes import Axis
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div, gcd, greatest, least, power_above, power_below
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import MAX_CLUSTER
from native_ops_reductions.plan.layout import Layout
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    COMBINE_THREADS,
    COMBINE_UNROLL,
    MAX_ROW_THREADS,
    Recipe,
    Traversal,
)
from native_ops_reductions.variants import (
    MIN_SPLIT_STEPS,
    Traversals,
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
# From here on, reading longer runs of each row gains more than a second launch costs.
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
    combine_lanes: int = 1

    @property
    def is_split(self) -> bool:
        """Whether there is a second launch."""
        return self.traversal.finish == "split" and self.splits > 1


def choose_tiling(recipe: Recipe, layout: Layout, align: int, device: Device) -> Tiling:
    """`recipe` is the kernel's, and `align` the input's, as in its `View`."""
    itemsize, available, levels = ITEMSIZE[recipe.source], traversals(recipe), len(layout.reduced)
    if layout.count * layout.outputs == 0:
        return Tiling(closest(available, "rows", 1, levels)[0], 128, 1, 128)
    across, along = layout.kept[0], layout.reduced[0]
    width = column_width(layout, itemsize, align)
    if width and (found := closest(available, "columns", width, levels)):
        return _columns(layout, _for_count(found, layout, 64), itemsize, device)

    one_run, row_bytes = levels == 1 and along.stride == 1, along.size * itemsize
    if one_run and row_bytes > 512:  # whatever its alignment, so one recording serves them all
        return _rows(recipe, layout, 16 // itemsize, device)
    width = widest_load(along, layout.reduced[1:] + layout.kept, itemsize, align)
    if not one_run:
        return _rows(recipe, layout, width, device)

    in_order = len(layout.kept) == 1
    if width * itemsize == 16:
        # One lane per load costs a shuffle reduction per load, which pays only for a small
        # accumulator.
        loads = {4: WARP, 8: 8}.get(_accumulator_bytes(recipe), 4)
        if (
            in_order
            and row_bytes <= 16 * loads
            and (found := closest(available, "short", width, 1))
        ):
            return _short(layout, found[0])
    elif in_order and across.stride == along.size <= 128:
        return _staged(row_bytes, closest(available, "staged", 1, 1)[0])
    elif row_bytes < 128:  # mostly unaligned ends
        return _rows(recipe, layout, 1, device)
    return _rows(recipe, layout, 16 // itemsize, device)


def column_width(layout: Layout, itemsize: int, align: int) -> int:
    """The outputs that one load can serve, or 0 if memory runs along the reduced dims."""
    if not 0 < layout.kept[0].stride < (layout.reduced[0].stride or math.inf):
        return 0
    width = widest_load(layout.kept[0], layout.kept[1:] + layout.reduced, itemsize, align)
    return least(width, widest_column(itemsize))


def _for_count(found: list[Traversal], layout: Layout, long: int) -> Traversal:
    """The traversal with the largest unroll from `long` elements up, and else the smallest."""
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
    threads, lanes = 256, power_above(layout.count // traversal.width)
    return Tiling(traversal, threads, lanes, threads // lanes * traversal.unroll)


def _staged(row_bytes: int, traversal: Traversal) -> Tiling:
    fitting = greatest(STAGE_BYTES // row_bytes, WARP)
    threads = least(power_below(fitting), 128)
    return Tiling(traversal, threads, 1, fitting // threads * threads)


def _rows(recipe: Recipe, layout: Layout, width: int, device: Device) -> Tiling:
    available, rows = traversals(recipe), layout.outputs
    found = [
        t for t in closest(available, "rows", width, len(layout.reduced)) if t.finish == "split"
    ]
    traversal = _for_count(found, layout, 1024)
    steps = ceil_div(layout.count // traversal.width, traversal.unroll)  # for a lone thread
    full = device.sms * _BYTES_PER_SM // 64  # threads

    if 2 * rows <= device.sms and steps >= MIN_SPLIT_STEPS:
        return _split_rows(available, traversal, rows, steps, full, device)

    # A row gets enough lanes to read whole cache lines. Beyond a warp, each lane needs four steps
    # to pay for the barrier.
    lanes = greatest(
        least(power_above(steps), 8),
        least(power_above(ceil_div(steps, 2)), WARP),
        least(power_above(ceil_div(steps, 4)), 128),
        least(power_below(full // rows), power_above(steps), MAX_ROW_THREADS),  # fill an idle GPU
    )
    if lanes == 2 * WARP:  # not worth a barrier
        lanes = WARP
    # Over many waves, more lanes shorten the last wave. Joining them pays only for a small
    # accumulator.
    many = least(greatest(power_below(steps // 6), 128), 512)
    light = recipe.fields == 1 or _accumulator_bytes(recipe) <= 2 * ITEMSIZE[recipe.source]
    if light and steps > 6 * WARP and rows * many >= 3 * full:
        lanes = greatest(lanes, many)
    threads = greatest(lanes, 128)
    return Tiling(traversal, threads, lanes, threads // lanes)


def _split_rows(
    available: Traversals, traversal: Traversal, rows: int, steps: int, full: int, device: Device
) -> Tiling:
    """A cluster saves a launch and its scratch, but cannot fill more than half of the GPU well."""
    clustered = traversal._replace(finish="cluster")
    if device.has_clusters and clustered in available:
        for lanes in 512, 256, 128:
            cluster_lanes = lanes * MAX_CLUSTER
            threads = rows * cluster_lanes
            suits = 2 * threads <= full and (3 * threads >= full or steps <= 4 * cluster_lanes)
            if suits and rows * steps <= _CLUSTERED_STEPS:  # last, or it splits every recording
                return Tiling(clustered, lanes, lanes, 1, MAX_CLUSTER)
    splits = least(full // (256 * rows), ceil_div(steps, 256))
    return with_splits(Tiling(traversal, 256, 256, 1), splits)


def _columns(layout: Layout, traversal: Traversal, itemsize: int, device: Device) -> Tiling:
    width, unroll = traversal.width, traversal.unroll
    load, columns = width * itemsize, layout.outputs // width
    steps = ceil_div(layout.count, unroll)
    full = device.sms * _BYTES_PER_SM // greatest(unroll * load, 64)  # threads

    def lanes_down_to(row_bytes: int) -> int:
        """Enough lanes to fill the GPU, as long as a block still reads `row_bytes` of each row."""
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
    return with_splits(tiling, splits) if splits > 1 else tiling


def column_blocks(traversal: Traversal, lanes: int) -> Tiling:
    return Tiling(traversal, COLUMN_THREADS, lanes, COLUMN_THREADS // lanes * traversal.width)


def with_splits(tiling: Tiling, splits: int) -> Tiling:
    lanes = least(power_above(ceil_div(splits, COMBINE_UNROLL)), COMBINE_THREADS)
    return tiling._replace(splits=splits, combine_lanes=lanes)
