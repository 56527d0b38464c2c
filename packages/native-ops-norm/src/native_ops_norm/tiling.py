"""How the work of each kernel is divided among threads and blocks."""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.integers import ceil_div, gcd, greatest, isqrt, least, power_above, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import MOST_CLUSTER
from native_ops_norm.spec import GRADIENT_THREADS, Finish, Recipe, column_threads

WARP = 32

# The `rows` kernel.

_RESERVED_BYTES = 2 * 1024 + 256  # for each block: the driver's, our header, and padding
# A piece of this size keeps memory busy. Larger ones only make a small batch wait longer.
_PIECE_BYTES = 32 * 1024
# Pieces start on whole cache lines.
_PIECE_STEP = 64
# A smaller team would move a fraction of a sector at a time, so its whole warp moves its row.
_SMALLEST_CREW = 8


class RowsTiling(NamedTuple):
    """It fixes the order of a row's additions."""

    width: int
    lanes: int
    piece: int
    finish: Finish = "block"
    streams: bool = False
    """See `RowsSpec`."""

    def needs_its_warp(self, recipe: Recipe) -> bool:
        """Whether a team is too small to move its row, even one that adjoins no other."""
        return not recipe.loads_vectors(self.width) and self.lanes < _SMALLEST_CREW


def rows_tiling(
    recipe: Recipe, width: int, length: int, device: Device, channel: int | None = None
) -> RowsTiling:
    """`channel` is the size of a group norm's."""
    nbytes = length * recipe.inputs * recipe.itemsize
    blocks, finish = _splits_for(nbytes, device)
    streams = False
    if finish == "split" and can_stream(recipe, width):  # a cluster may hold the gradient alone
        if (half := _splits_for(nbytes // 2, device))[1] == "cluster":
            (blocks, finish), streams = half, True
    piece = length if finish == "block" else round_up(ceil_div(length, blocks), _PIECE_STEP)

    # A thread has enough elements to pay for its joins, and a team reads whole sectors.
    places = ceil_div(piece, width)
    lanes = power_above(ceil_div(places, _elements_each(recipe, length) if width == 1 else 4))
    if width > 1:
        lanes = greatest(lanes, least(power_above(places), 4))
    elif recipe.result != recipe.source:  # whose results are stored one by one
        lanes = greatest(lanes, least(power_above(ceil_div(places, 4)), WARP))
    else:  # the rows of a warp's teams would otherwise start on the same few banks
        lanes = greatest(lanes, gcd(length * recipe.itemsize, 128) // 16)
    if channel is not None and recipe.backward:  # a thread adds up its channels one after another
        lanes = greatest(lanes, power_above(ceil_div(piece, 4 * channel)))
    held = piece * recipe.itemsize * (recipe.inputs - streams)
    most = 512 if held > _smem_per_block(device, 4) else 256
    return RowsTiling(width, least(lanes, most), piece, finish, streams)


def _elements_each(recipe: Recipe, length: int) -> int:
    """The most single elements that a thread takes. More save joins, but lengthen a small call,
    which must keep up with the whole warp that aten's softmax gives a short row."""
    if recipe.parameters or length > 256:
        return 32
    return 16 if recipe.itemsize == 2 else 14  # float32's exact exponential takes longer


def can_stream(recipe: Recipe, width: int) -> bool:
    return recipe.kind == "log_softmax" and recipe.backward and recipe.loads_vectors(width)


def _smem_per_block(device: Device, blocks: int) -> int:
    """The bytes of rows that each of so many blocks of one SM can hold."""
    return device.smem // blocks - _RESERVED_BYTES


def _splits_for(nbytes: int, device: Device) -> tuple[int, Finish]:
    """The blocks that share a row of `nbytes`.

    Blocks that share an SM overlap one's copy with another's arithmetic. Even one that fills an SM
    is quicker than reading the row twice.
    """
    if nbytes <= _smem_per_block(device, 4 if device.has_clusters else 2):
        return 1, "block"
    pieces = ceil_div(nbytes, _PIECE_BYTES)
    if device.has_clusters and nbytes <= MOST_CLUSTER * _smem_per_block(device, 1):
        return least(greatest(pieces, 2), MOST_CLUSTER), "cluster"
    return pieces, "split"


# The `columns` kernel.

# Each column has a summary in registers, and more than four of them crowd out the tile.
COLUMN_WIDTH = 4
COLUMN_UNROLLS = 4, 8
SHORT_COLUMN = 32
"""A dim of up to this length is read once, and its tiling depends on nothing else."""
# With so many slices, a block's lanes still read 64 bytes or more side by side.
_SLICES = 16
# A block walks down so many tiles, or more, before a second launch costs less than the wait.
_UNSPLIT_TILES, _SPLIT_TILES = 8, 4


class ColumnsTiling(NamedTuple):
    """It fixes the order of a column's additions."""

    depth: int
    slices: int
    tiles: int
    """That each block walks down."""
    splits: int


def columns_tiling(length: int, inner: int) -> ColumnsTiling:
    """`inner` is the product of the later dims, and may be the batch. It counts only where it does
    for aten: on a long dim, few columns leave threads over, which then share each column."""
    depth = COLUMN_UNROLLS[0] if length <= COLUMN_UNROLLS[0] else COLUMN_UNROLLS[1]
    steps = ceil_div(length, depth)
    slices = least(power_above(steps), greatest(column_threads(1) // power_above(inner), _SLICES))
    tiles = in_all = ceil_div(steps, slices)
    if in_all > _UNSPLIT_TILES:
        # Every split reads the summaries of all, which stay about an eighth of its own elements.
        tiles = greatest(isqrt(4 * in_all // slices), _SPLIT_TILES)
    return ColumnsTiling(depth, slices, tiles, ceil_div(in_all, tiles))


# The `gradients` kernel.

# A block has at least so many threads, which share the work of adding up its teams' sums.
_LEAST_THREADS = 256
# Where blocks share a row, one takes up to so many rows, in so many turns. It then writes the
# totals of its columns itself, which spares a small call a launch.
_FEW_ROWS, _FEW_TURNS = 1024, 16


class GradientsTiling(NamedTuple):
    lanes: int
    """Threads that share a row. With the width, it fixes the order of that row's additions."""
    threads: int
    across: int
    """Blocks that share a row."""
    down: int
    """Blocks that take the rows in turn."""


def gradients_unroll(width: int) -> int:
    """The most that spill no registers, which would cost a third of the speed."""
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
        narrow = GRADIENT_THREADS * _FEW_TURNS // _FEW_ROWS
        lanes = least(lanes, narrow if rows <= _FEW_ROWS else WARP)
    lanes = round_up(lanes, WARP) if lanes > WARP else power_above(lanes)
    across = ceil_div(length, lanes * each)

    teams = greatest(_LEAST_THREADS // lanes, 1)
    if has_totals:  # every block leaves partial sums, so there are few large ones
        wanted = ceil_div(rows, device.sms) if whole else rows
        teams = least(greatest(teams, wanted), GRADIENT_THREADS // lanes)
    threads = round_up(teams * lanes, WARP)
    turns = ceil_div(rows, threads // lanes)
    resident = device.sms * (GRADIENT_THREADS // threads)  # they take all the registers
    if not whole:  # two waves even out the blocks of a row, which seldom divide the SMs
        down = least(ceil_div(2 * resident, across), (turns - 1) // (_FEW_TURNS // 2))
    elif has_totals:  # as few as end equally soon
        down = ceil_div(turns, ceil_div(turns, resident)) if turns > 2 else 1
    else:
        down = least(turns, resident)
    return GradientsTiling(lanes, threads, across, greatest(down, 1))
