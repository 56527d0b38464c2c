"""How the work of each kernel is divided among threads and blocks."""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.integers import ceil_div, gcd, greatest, isqrt, least, power_above, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import MAX_CLUSTER
from native_ops_norm.spec import (
    COMBINE_THREADS,
    GRADIENT_THREADS,
    PIXEL_THREADS,
    BatchRecipe,
    Finish,
    PixelsSpec,
    Recipe,
    Stage,
    column_threads,
    plane_header_bytes,
)

WARP = 32

# The `rows` kernel.

_RESERVED_BYTES = 2 * 1024 + 256  # for each block: the driver's, our header, and padding
# A chunk of this size keeps memory busy. Larger ones only make a small batch wait longer.
_CHUNK_BYTES = 32 * 1024
# Chunks start on whole cache lines.
_CHUNK_STEP = 64
# A smaller team would move a fraction of a sector at a time, so its whole warp moves its row.
_MIN_COPY_LANES = 8


class RowsTiling(NamedTuple):
    """It fixes the order of a row's additions."""

    width: int
    lanes: int
    chunk: int
    finish: Finish = "block"
    streams: bool = False
    """See `RowsSpec`."""

    def needs_its_warp(self, recipe: Recipe) -> bool:
        """Whether a team is too small to move its row, even one that adjoins no other."""
        return not recipe.loads_vectors(self.width) and self.lanes < _MIN_COPY_LANES


def rows_tiling(
    recipe: Recipe, width: int, length: int, device: Device, channel: int | None = None
) -> RowsTiling:
    """`channel` is the number of elements in a group norm's channel."""
    nbytes = length * recipe.inputs * recipe.itemsize
    blocks, finish = _splits_for(nbytes, device)
    streams = False
    if finish == "split" and can_stream(recipe, width):  # a cluster may hold the gradient alone
        if (half := _splits_for(nbytes // 2, device))[1] == "cluster":
            (blocks, finish), streams = half, True
    chunk = length if finish == "block" else round_up(ceil_div(length, blocks), _CHUNK_STEP)

    # A thread has enough elements to pay for its joins, and a team reads whole sectors.
    positions = ceil_div(chunk, width)
    lanes = power_above(ceil_div(positions, _elements_each(recipe, length) if width == 1 else 4))
    if width > 1:
        lanes = greatest(lanes, least(power_above(positions), 4))
    elif recipe.result != recipe.source:  # whose results are stored one by one
        lanes = greatest(lanes, least(power_above(ceil_div(positions, 4)), WARP))
    else:  # the rows of a warp's teams would otherwise start on the same few banks
        lanes = greatest(lanes, gcd(length * recipe.itemsize, 128) // 16)
    if channel is not None and recipe.backward:  # a thread adds up its channels one after another
        lanes = greatest(lanes, power_above(ceil_div(chunk, 4 * channel)))
    staged = chunk * recipe.itemsize * (recipe.inputs - streams)
    limit = 512 if staged > _smem_per_block(device, 4) else 256
    return RowsTiling(width, least(lanes, limit), chunk, finish, streams)


def _elements_each(recipe: Recipe, length: int) -> int:
    """The most elements that a thread takes at a width of 1. More would save joins, but slow down a
    small call, where aten's softmax gives each short row a whole warp."""
    if recipe.parameters or length > 256:
        return 32
    return 16 if recipe.itemsize == 2 else 14  # float32's exact exponential takes longer


def can_stream(recipe: Recipe, width: int) -> bool:
    return recipe.kind == "log_softmax" and recipe.backward and recipe.loads_vectors(width)


def _smem_per_block(device: Device, blocks: int) -> int:
    """The bytes of rows that a block can hold, if `blocks` of them share an SM."""
    return device.smem // blocks - _RESERVED_BYTES


def _splits_for(nbytes: int, device: Device) -> tuple[int, Finish]:
    """The blocks that share a row of `nbytes`.

    Blocks that share an SM overlap one's copy with another's arithmetic. Even one that fills an SM
    is quicker than reading the row twice.
    """
    if nbytes <= _smem_per_block(device, 4 if device.has_clusters else 2):
        return 1, "block"
    splits = ceil_div(nbytes, _CHUNK_BYTES)
    if device.has_clusters and nbytes <= MAX_CLUSTER * _smem_per_block(device, 1):
        return least(greatest(splits, 2), MAX_CLUSTER), "cluster"
    return splits, "split"


# The `columns` kernel.

# Each column has a summary in registers, and more than four of them crowd out the tile.
COLUMN_WIDTH = 4
COLUMN_UNROLLS = 4, 8
SHORT_COLUMN = 32
"""A dim of up to this length is read once, and its tiling depends on nothing else."""
# With this many slices, a block's lanes still read 64 bytes or more side by side.
_SLICES = 16
# A block walks down this many tiles, or more, before a second launch costs less than the wait.
_UNSPLIT_TILES, _SPLIT_TILES = 8, 4


class ColumnsTiling(NamedTuple):
    """It fixes the order of a column's additions."""

    unroll: int
    slices: int
    tiles: int
    """Tiles that each block walks down."""
    splits: int


def columns_tiling(length: int, inner: int) -> ColumnsTiling:
    """`inner` is the product of the later dims, and may be the batch. It counts only where it does
    for aten: on a long dim, few columns leave threads over, which then share each column."""
    unroll = COLUMN_UNROLLS[0] if length <= COLUMN_UNROLLS[0] else COLUMN_UNROLLS[1]
    steps = ceil_div(length, unroll)
    slices = least(power_above(steps), greatest(column_threads(1) // power_above(inner), _SLICES))
    tiles = in_all = ceil_div(steps, slices)
    if in_all > _UNSPLIT_TILES:
        # Every split reads the summaries of all, which stay about an eighth of its own elements.
        tiles = greatest(isqrt(4 * in_all // slices), _SPLIT_TILES)
    return ColumnsTiling(unroll, slices, tiles, ceil_div(in_all, tiles))


# The `gradients` kernel.

# A block has at least this many threads, which share the work of adding up its teams' sums.
_MIN_THREADS = 256
# Where blocks share a row, one takes up to this many rows, in this many steps. It then writes the
# totals of its columns itself, which spares a small call a launch.
_FEW_ROWS, _FEW_STEPS = 1024, 16


class GradientsTiling(NamedTuple):
    lanes: int
    """Threads that share a row. With the width, it fixes the order of that row's additions."""
    threads: int
    across: int
    """Blocks that share a row."""
    down: int
    """Blocks that stride over the rows."""


def gradients_unroll(width: int) -> int:
    """The largest unroll that spills no registers. A spill would cost a third of the speed."""
    return {1: 8, 4: 3, 8: 2}[width]


def sees_whole_rows(length: int, width: int) -> bool:
    return length <= GRADIENT_THREADS * gradients_unroll(width) * width


def gradients_tiling(
    width: int, length: int, rows: int, whole: bool, has_totals: bool, device: Device
) -> GradientsTiling:
    """The number of rows may choose the lanes only if no input's gradient is computed."""
    each = gradients_unroll(width) * width
    lanes = ceil_div(length, each)
    if not whole:  # narrow teams spread even a few rows over the GPU, and leave few partial sums
        narrow = GRADIENT_THREADS * _FEW_STEPS // _FEW_ROWS
        lanes = least(lanes, narrow if rows <= _FEW_ROWS else WARP)
    lanes = round_up(lanes, WARP) if lanes > WARP else power_above(lanes)
    across = ceil_div(length, lanes * each)

    teams = greatest(_MIN_THREADS // lanes, 1)
    if has_totals:  # every block leaves partial sums, so there are few large ones
        wanted = ceil_div(rows, device.sms) if whole else rows
        teams = least(greatest(teams, wanted), GRADIENT_THREADS // lanes)
    elif GRADIENT_THREADS % (teams * lanes) >= lanes:  # an SM would have room for another team
        teams = 1
    threads = round_up(teams * lanes, WARP)
    steps = ceil_div(rows, threads // lanes)
    resident = device.sms * (GRADIENT_THREADS // threads)  # they take all the registers
    if not whole:  # two waves even out the blocks of a row, which seldom divide the SMs
        down = least(ceil_div(2 * resident, across), (steps - 1) // (_FEW_STEPS // 2))
    elif has_totals:  # as few as end equally soon
        down = ceil_div(steps, ceil_div(steps, resident)) if steps > 2 else 1
    else:
        down = least(steps, resident)
    return GradientsTiling(lanes, threads, across, greatest(down, 1))


# The `planes` kernel.

_SUMMARISED_BYTES, _WRITTEN_BYTES = 32 * 1024, 16 * 1024
_BYTES_EACH = 64
_MOST_LANES, _MOST_SPLIT_LANES, _MOST_LANES_ALONE = 256, 128, 512
_BLOCKS_PER_SM, _CLUSTER_BLOCKS_PER_SM = 2, 1
_CLUSTER_CHUNK = 52 * 1024
HINT = False


class PlanesTiling(NamedTuple):
    """It fixes the order of a channel's additions, and does not depend on how many there are."""

    stage: Stage
    chunk: int
    lanes: int


def held_planes_tiling(positions: int, staged: int, device: Device) -> PlanesTiling | None:
    """For `staged` bytes at each position. None if no block or cluster can hold a channel."""
    nbytes = positions * staged
    if nbytes <= _smem_per_block(device, _BLOCKS_PER_SM if device.has_clusters else 1):
        return _planes_tiling("block", positions, 1, staged, device)
    room = _smem_per_block(device, _CLUSTER_BLOCKS_PER_SM) - plane_header_bytes("cluster")
    if not device.has_clusters or nbytes > MAX_CLUSTER * room:
        return None
    splits = least(greatest(ceil_div(nbytes, _CLUSTER_CHUNK), 2), MAX_CLUSTER)
    return _planes_tiling("cluster", positions, splits, staged, device)


def split_planes_tiling(stage: Stage, positions: int, staged: int, device: Device) -> PlanesTiling:
    each = _SUMMARISED_BYTES if stage == "summarise" else _WRITTEN_BYTES
    return _planes_tiling(stage, positions, ceil_div(positions * staged, each), staged, device)


def _planes_tiling(
    stage: Stage, positions: int, splits: int, staged: int, device: Device
) -> PlanesTiling:
    # Chunks start on whole cache lines, where the planes do.
    chunk = least(round_up(ceil_div(positions, splits), 16), positions)
    nbytes, limit = chunk * staged, _MOST_SPLIT_LANES
    if stage in ("block", "cluster"):
        limit = _MOST_LANES_ALONE if nbytes > _smem_per_block(device, 4) else _MOST_LANES
    lanes = greatest(power_above(ceil_div(nbytes, _BYTES_EACH)), least(power_above(chunk), 8))
    return PlanesTiling(stage, chunk, least(lanes, limit))


def team_threads(lanes: int) -> int:
    """The threads of a block whose teams have `lanes`."""
    return lanes if lanes > WARP else 128


# The `pixels` kernel.

_SUMMARISED_ROW_BYTES, _WRITTEN_ROW_BYTES = 256, 256
_FOLDED_COLUMNS = 1024
UNROLLS = {"summarise": (4, 4), "write": (4, 4)}


def pixel_unroll(recipe: BatchRecipe, stage: Stage, width: int) -> int:
    return UNROLLS[stage][recipe.backward] * (2 if width == 1 else 1)


def resident_pixel_blocks(spec: PixelsSpec) -> int:
    """Blocks that share an SM, which limits their registers."""
    loads = spec.unroll * spec.recipe.inputs
    if spec.width == 1 or (loads <= 4 and spec.stage == "write") or loads <= 2:
        return 4
    return 3 if loads <= (8 if spec.stage == "write" else 4) else 2


def pixels_per_row(recipe: BatchRecipe, channels: int, width: int) -> int:
    """Enough for whole vectors. A short row takes more, to fill the lanes of its blocks."""
    run = _SUMMARISED_ROW_BYTES // recipe.itemsize
    filling = least(power_above(channels), run) // gcd(channels, run)
    worthwhile = power_above(ceil_div(_FOLDED_COLUMNS, channels))
    return greatest(width // gcd(channels, width), least(filling, worthwhile))


def pixel_lanes(spec: PixelsSpec, columns: int) -> int:
    row_bytes = _SUMMARISED_ROW_BYTES if spec.stage == "summarise" else _WRITTEN_ROW_BYTES
    most = least(row_bytes // spec.recipe.itemsize, PIXEL_THREADS)
    return least(power_above(columns), most) // spec.width


def combine_lanes(items: int) -> int:
    """A thread reads up to four partial summaries at once."""
    return least(
        greatest(power_above(ceil_div(items, 4)), least(power_above(items), WARP)), COMBINE_THREADS
    )
