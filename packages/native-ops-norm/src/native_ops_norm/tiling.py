"""How the work of each kernel is divided among threads and blocks."""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.integers import ceil_div, gcd, greatest, isqrt, least, power_above, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import MAX_CLUSTER, VECTOR_BYTES
from native_ops_norm.spec import (
    COMBINE_THREADS,
    FROZEN_THREADS,
    GRADIENT_THREADS,
    PIXEL_THREADS,
    BatchRecipe,
    Finish,
    GradientsSpec,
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
TRANSPOSED_THREADS = 512
# With fewer rows in a block, reading them side by side would waste most of each sector.
_MIN_TRANSPOSED_BYTES = 16
# In waves, L2 holds about a row of the input and one of the result, in each of its two halves.
_WAVE_ROW_BYTES, _WAVES_BYTES = 12 << 20, 48 << 20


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

    def can_transpose(self, recipe: Recipe) -> bool:
        side_by_side = TRANSPOSED_THREADS // self.lanes * recipe.itemsize
        fits = self.finish == "block" and side_by_side >= _MIN_TRANSPOSED_BYTES
        return fits and has_transposing_rows(recipe, self.width)


def has_transposing_rows(recipe: Recipe, width: int) -> bool:
    return recipe.kind in ("layer", "rms") and not recipe.backward and width == recipe.full_width


def has_waves(recipe: Recipe, width: int) -> bool:
    return recipe.kind == "group" and not recipe.backward and width == recipe.full_width


def in_waves(tiling: RowsTiling, recipe: Recipe, length: int, rows: int) -> RowsTiling:
    """Waves give the bits that two launches give, so the number of rows may choose them."""
    nbytes = length * recipe.itemsize
    gains = tiling.finish == "split" and nbytes <= _WAVE_ROW_BYTES and rows * nbytes > _WAVES_BYTES
    return tiling._replace(finish="waves") if gains and has_waves(recipe, tiling.width) else tiling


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
# With no sums it has at least so many. An SM has barriers for only four blocks that number theirs.
_FROZEN_BLOCK = FROZEN_THREADS // 4
# Over more steps, persistent blocks drift apart and scatter their accesses. With no sums to keep, a
# block then takes only two steps, as far as the grid's second axis allows.
_PERSISTENT_STEPS, _MOST_DOWN = 12, 65535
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


def can_transpose_gradients(recipe: Recipe, width: int, length: int) -> bool:
    """It takes asynchronous copies of single elements, and teams of at least 8 lanes, of which a
    block has enough."""
    each = gradients_unroll(width) * width
    most = GRADIENT_THREADS * recipe.itemsize // _MIN_TRANSPOSED_BYTES
    return recipe.itemsize == 4 and width > 1 and 4 * each < length <= most * each


def gradients_tiling(
    spec: GradientsSpec, length: int, rows: int, has_totals: bool, device: Device
) -> GradientsTiling:
    """The number of rows may choose the lanes only if no input's gradient is computed."""
    each, whole = spec.unroll * spec.width, spec.whole
    lanes = ceil_div(length, each)
    if not whole:  # narrow teams spread even a few rows over the GPU, and leave few partial sums
        narrow = GRADIENT_THREADS * _FEW_STEPS // _FEW_ROWS
        lanes = least(lanes, narrow if rows <= _FEW_ROWS else WARP)
    lanes = round_up(lanes, WARP) if lanes > WARP else power_above(lanes)
    across = ceil_div(length, lanes * each)

    teams = ceil_div(_FROZEN_BLOCK, lanes) if spec.frozen else greatest(_MIN_THREADS // lanes, 1)
    if has_totals:  # every block leaves partial sums, so there are few large ones
        wanted = ceil_div(rows, device.sms) if whole else rows
        teams = least(greatest(teams, wanted), GRADIENT_THREADS // lanes)
    threads = round_up(teams * lanes, WARP)
    steps = ceil_div(rows, threads // lanes)
    per_sm = spec.threads // threads  # they take all the registers
    if spec.frozen:  # or all the shared memory, with two stages of each input
        staged = threads * 4 * spec.unroll * VECTOR_BYTES
        per_sm = least(per_sm, greatest(device.smem // staged, 1))
    resident = device.sms * per_sm
    if not whole:  # two waves even out the blocks of a row, which seldom divide the SMs
        down = least(ceil_div(2 * resident, across), (steps - 1) // (_FEW_STEPS // 2))
    elif has_totals:  # as few as end equally soon
        down = ceil_div(steps, ceil_div(steps, resident)) if steps > 2 else 1
    elif spec.frozen and steps > _PERSISTENT_STEPS * resident:
        down = least(ceil_div(steps, 2), _MOST_DOWN)
    else:
        down = least(steps, resident)
    return GradientsTiling(lanes, threads, across, greatest(down, 1))


# The `planes` kernel.

# Where a channel is read twice, the chunks of each launch. Writing is quickest in small ones.
_SPLIT_BYTES = {"summarise": 32 * 1024, "write": 16 * 1024}
# Each thread works out its channel's constants and joins its summary, which takes as long as a few
# vectors do. So it gets at least so many bytes, and more where other blocks keep the SM busy.
_BYTES_EACH = 64
_SPLIT_LANES, _HELD_LANES, _LARGE_LANES = 128, 256, 512
# Four blocks with chunks of this size share an SM, so that one's copy overlaps another's writes.
_CLUSTER_CHUNK_BYTES = 52 * 1024
# Where the channels would leave most SMs idle, even chunks this small end sooner than one block.
_SPREAD_CHUNK_BYTES = 8 * 1024


class PlanesTiling(NamedTuple):
    """It fixes the order of a channel's additions."""

    stage: Stage
    chunk: int
    lanes: int


def held_planes_tiling(
    positions: int, staged: int, device: Device, spreads: bool
) -> PlanesTiling | None:
    """For `staged` bytes at each position. None if no block or cluster can hold a channel. It
    `spreads` if every block of a full cluster for each channel would get an SM."""
    nbytes = positions * staged
    stage: Stage = "block"
    if not device.has_clusters:
        room = alone = chunk = _smem_per_block(device, 1)
    else:
        room = MAX_CLUSTER * (_smem_per_block(device, 1) - plane_header_bytes("cluster"))
        alone = 2 * _SPREAD_CHUNK_BYTES if spreads else _smem_per_block(device, 3)
        chunk = _SPREAD_CHUNK_BYTES if spreads else _CLUSTER_CHUNK_BYTES
    if nbytes > room:
        return None
    if nbytes <= alone:
        splits = 1
    else:
        stage, splits = "cluster", least(greatest(ceil_div(nbytes, chunk), 2), MAX_CLUSTER)
    lanes = _LARGE_LANES if nbytes > splits * _smem_per_block(device, 4) else _HELD_LANES
    return _planes_tiling(stage, positions, splits, staged, lanes)


def split_planes_tiling(stage: Stage, positions: int, staged: int) -> PlanesTiling:
    splits = ceil_div(positions * staged, _SPLIT_BYTES[stage])
    return _planes_tiling(stage, positions, splits, staged, _SPLIT_LANES)


def _planes_tiling(
    stage: Stage, positions: int, splits: int, staged: int, most: int
) -> PlanesTiling:
    # Chunks start on whole cache lines, where the planes do.
    chunk = least(round_up(ceil_div(positions, splits), 16), positions)
    lanes = power_above(ceil_div(chunk * staged, _BYTES_EACH))
    return PlanesTiling(stage, chunk, least(greatest(lanes, least(power_above(chunk), 8)), most))


def team_threads(lanes: int) -> int:
    """The threads of a block whose teams have `lanes`."""
    return lanes if lanes > WARP else 128


# The `pixels` kernel.

# What a block takes of each row. Narrow blocks leave fewer partial summaries for each channel.
_ROW_BYTES = {"summarise": 128, "write": 256}
# A row of this many columns leaves few lanes idle, whatever its length.
_LONG_ROW = 1024
# A group norm's sample is shared among at most so many blocks, whatever the GPU and the batch, and
# each takes at least so many tiles.
_BLOCKS_OF_A_SAMPLE, _TILES_OF_A_SAMPLE = 384, 4


class PixelsTiling(NamedTuple):
    lanes: int
    across: int
    down: int
    tiles: int


def reads_planes_as_columns(recipe: BatchRecipe, area: int, samples: int, elements: int) -> bool:
    """Tiny planes waste their sectors, and short unaligned ones are mostly ragged ends. That costs
    more than a second read, if there are enough samples to share each column's summary."""
    nbytes = area * recipe.itemsize
    is_wasteful = nbytes < VECTOR_BYTES or (nbytes < 128 and nbytes % 8 != 0)
    return is_wasteful and samples >= 128 * recipe.inputs and elements >= 1 << 20


def pixels_per_row(recipe: BatchRecipe, channels: int, width: int) -> int:
    """Enough for whole vectors. A short row takes more, to fill the lanes of its blocks."""
    run = _ROW_BYTES["write"] // recipe.itemsize
    filling = least(power_above(channels), run) // gcd(channels, run)
    worthwhile = power_above(ceil_div(_LONG_ROW, channels))
    return greatest(width // gcd(channels, width), least(filling, worthwhile))


def pixels_tiling(
    spec: PixelsSpec, rows: int, columns: int, is_per_sample: bool, device: Device
) -> PixelsTiling:
    """A block has a thread for each of its columns. Few rows make it that wide."""
    usual = _ROW_BYTES[spec.stage] // spec.recipe.itemsize
    filled = PIXEL_THREADS * spec.unroll * spec.width // power_above(rows)
    taken = least(greatest(usual, filled), power_above(columns), PIXEL_THREADS)
    lanes, across = taken // spec.width, ceil_div(columns, taken)
    tiles = ceil_div(rows, PIXEL_THREADS // lanes * spec.unroll)
    if spec.stage == "write":
        return PixelsTiling(lanes, across, tiles, tiles)

    # One wave of blocks, which all take about as many tiles.
    wave = _BLOCKS_OF_A_SAMPLE if is_per_sample else device.sms * spec.resident
    each = ceil_div(tiles, greatest(wave // across, 1))
    down = ceil_div(tiles, greatest(each, _TILES_OF_A_SAMPLE) if is_per_sample else each)
    return PixelsTiling(lanes, across, down, tiles)


def combine_lanes(items: int) -> int:
    """A thread reads up to four partial summaries at once."""
    lanes = greatest(power_above(ceil_div(items, 4)), least(power_above(items), WARP))
    return least(lanes, COMBINE_THREADS)
