"""How the `rows` kernel's work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.integers import (
    ceil_div,
    gcd,
    greatest,
    least,
    power_above,
    power_below,
    round_up,
)
from native_core.kit.plan import Launch, Reference, View
from native_core.kit.steps import Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import (
    LEVELS,
    MOST_CLUSTER,
    VECTOR_BYTES,
    Level,
    levels_of,
    table,
)
from native_ops_norm.geometry import SUMMARY_BYTES, ChannelGrid, RowGrid
from native_ops_norm.plans.layout import Layout, lay_out
from native_ops_norm.plans.operands import Norm
from native_ops_norm.spec import Finish, Recipe, RowsSpec

WARP = 32

_RESERVED_BYTES = 2 * 1024 + 256  # for each block: the driver's, our header, and padding
# A piece of this size keeps memory busy. Larger ones only make a small batch wait longer.
_PIECE_BYTES = 32 * 1024
# Pieces start on whole cache lines.
_PIECE_STEP = 64
# A smaller team would move a fraction of a sector at a time, so its whole warp moves its row.
_SMALLEST_CREW = 8


class Tiling(NamedTuple):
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


def choose_tiling(
    recipe: Recipe, width: int, length: int, device: Device, channel: int | None = None
) -> Tiling:
    """`channel` is the size of a group norm's."""
    nbytes = length * recipe.inputs * recipe.itemsize
    blocks, finish = _cut(nbytes, device)
    streams = False
    if finish == "split" and can_stream(recipe, width):  # a cluster may hold the gradient alone
        if (half := _cut(nbytes // 2, device))[1] == "cluster":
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
    most = 512 if held > _share(device, 4) else 256
    return Tiling(width, least(lanes, most), piece, finish, streams)


def _elements_each(recipe: Recipe, length: int) -> int:
    """The most single elements that a thread takes. More save joins, but lengthen a small call,
    which must keep up with the whole warp that aten's softmax gives a short row."""
    if recipe.parameters or length > 256:
        return 32
    return 16 if recipe.itemsize == 2 else 14  # float32's exact exponential takes longer


def can_stream(recipe: Recipe, width: int) -> bool:
    return recipe.kind == "log_softmax" and recipe.backward and recipe.loads_vectors(width)


def _share(device: Device, blocks: int) -> int:
    """The bytes of rows that each of so many blocks of one SM can hold."""
    return device.smem // blocks - _RESERVED_BYTES


def _cut(nbytes: int, device: Device) -> tuple[int, Finish]:
    """The blocks that share a row of `nbytes`.

    Blocks that share an SM overlap one's copy with another's arithmetic. Even one that fills an SM
    is quicker than reading the row twice.
    """
    if nbytes <= _share(device, 4 if device.has_clusters else 2):
        return 1, "block"
    pieces = ceil_div(nbytes, _PIECE_BYTES)
    if device.has_clusters and nbytes <= MOST_CLUSTER * _share(device, 1):
        return least(greatest(pieces, 2), MOST_CLUSTER), "cluster"
    return pieces, "split"


class Channels(NamedTuple):
    """A group norm's."""

    grid: ChannelGrid = ChannelGrid()
    size: int = 1
    partials: Reference | None = None


def add_rows(
    steps: Steps,
    recipe: Recipe,
    layout: Layout,
    tiling: Tiling,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
    channels: Channels = Channels(),  # noqa: B008
) -> None:
    grid = _grid(recipe, layout, tiling)
    split = tiling.finish == "split"
    summaries = steps.scratch([grid.blocks * SUMMARY_BYTES], "uint8") if split else None
    levels = levels_of(layout.axes, recipe.itemsize, recipe.itemsize)
    sizes = table(grid, channels.grid, Level.of(channels.size), Level.of(tiling.piece), *levels)
    inputs = [layout.sources[0].reference, layout.sources[-1].reference]
    tensors = [*inputs, *norm.parameters, norm.mean, norm.rstd, result, channels.partials]
    overlap = is_followed(recipe, tiling.finish) and steps.device.can_overlap
    spec = RowsSpec(recipe, tiling.width, tiling.finish, overlap, tiling.streams)
    steps.launches.append(Launch(spec, [*tensors, summaries, norm.eps, sizes]))
    steps.names.append("rows" + ("" if tiling.finish == "block" else f"+{tiling.finish}"))


def add_rows_of(
    steps: Steps,
    recipe: Recipe,
    views: Sequence[View],
    dim: int,
    width: int,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
) -> None:
    """For rows of the dims from `dim` on. What the kernel cannot walk is copied first."""
    tiling = choose_tiling(recipe, width, prod(views[0].shape[dim:]), steps.device)
    levels = 1 if tiling.needs_its_warp(recipe) else LEVELS
    layout = lay_out(steps, views, dim, levels, [1, width if tiling.streams else 1])
    add_rows(steps, recipe, layout, tiling, result, norm)


def is_followed(recipe: Recipe, finish: Finish) -> bool:
    """By another launch of the same call."""
    return finish == "split" or (recipe.kind == "group" and recipe.backward)


def _grid(recipe: Recipe, layout: Layout, tiling: Tiling) -> RowGrid:
    width, lanes, piece, finish, _ = tiling
    rows, length, inputs = layout.rows, layout.length, range(recipe.inputs)
    threads = lanes if lanes > WARP or finish != "block" else 128
    pieces = ceil_div(length, piece)
    blocks = rows * pieces if finish == "split" else ceil_div(rows, threads // lanes)

    crew, gathered = lanes, [not layout.suits(k, width, recipe.itemsize) for k in inputs]
    if recipe.loads_vectors(width):
        # An odd number of the team's loads keeps the teams of a warp on different banks.
        stride = least(lanes, 8) * VECTOR_BYTES
        room = (ceil_div(piece * recipe.itemsize, stride) | 1) * stride
    else:
        has_gaps = [any(axis.strides[k] != length for axis in layout.axes) for k in inputs]
        if lanes < WARP and len(layout.axes) <= 1:
            if tiling.needs_its_warp(recipe) or not any(has_gaps):
                crew, gathered = WARP, [gathered[k] or has_gaps[k] for k in inputs]
        # One vector more for a run's alignment, and for the word that is read past it.
        room = round_up(crew // lanes * piece * recipe.itemsize, VECTOR_BYTES) + 2 * VECTOR_BYTES
    bits = lanes.bit_length() - 1, crew.bit_length() - 1
    mask = sum(1 << k for k in inputs if gathered[k])
    first, second = (
        (length + sum((axis.size - 1) * axis.strides[k] for axis in layout.axes)) * recipe.itemsize
        for k in (0, -1)
    )
    return RowGrid(rows, length, blocks, threads, *bits, pieces, piece, room, mask, first, second)


def channel_grid(groups: int, per_group: int, size: int, tiling: Tiling) -> ChannelGrid:
    """For channels of `size` elements."""
    lanes, piece = tiling.lanes, tiling.piece
    places = ceil_div(least(size, piece), tiling.width)
    sharing = least(power_below(lanes // ceil_div(piece, size)), power_above(places))
    together = least(greatest(sharing, least(power_below(places // 4), lanes)), WARP)
    ways = greatest(sharing // together, 1)
    spans = least(ceil_div(size, piece) + 1, ceil_div(per_group * size, piece))
    return ChannelGrid(groups, per_group, together.bit_length() - 1, ways.bit_length() - 1, spans)
