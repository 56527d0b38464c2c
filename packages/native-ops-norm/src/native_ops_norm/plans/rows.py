"""How the `rows` kernel's work is dealt to threads and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, is_run, loops, merged
from native_core.kit.integers import ceil_div, greatest, least, power_above, power_below, round_up
from native_core.kit.plan import Context, Launch, Reference, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import LEVELS, VECTOR_BYTES, Level, levels_of, table
from native_ops_norm.geometry import MOST_CLUSTER, SUMMARY_BYTES, ChannelGrid, RowGrid
from native_ops_norm.plans.operands import Norm, are_multiples, starts_on
from native_ops_norm.spec import Finish, Recipe, RowsSpec

WARP = 32

# A block holds at most half of an SM's shared memory, so that one's copy overlaps another's
# arithmetic. A cluster's blocks wait for one another, so there four share an SM if they can.
_RESERVED_BYTES = 2 * 1024 + 256  # for each block: the driver's, our header, and padding
# Pieces that are read twice have nothing to gain from being larger.
_SPLIT_BYTES = 32 * 1024
# A smaller piece is not worth a cluster's barrier.
_LEAST_BYTES = 8 * 1024
# Pieces start on whole cache lines.
_PIECE_STEP = 64


class Layout(NamedTuple):
    sources: Sequence[Source]
    length: int
    axes: tuple[Axis, ...]
    """The loops over the rows."""

    @property
    def rows(self) -> int:
        return prod(axis.size for axis in self.axes)

    def width(self, recipe: Recipe, align: int = VECTOR_BYTES, channel: int = 0) -> int:
        """The most elements on a multiple of which every row starts, and every channel."""
        strides = [stride for axis in self.axes for stride in axis.strides]
        aligns = [align, *(source.align for source in self.sources)]
        sizes = [self.length, channel, *strides]
        return next(w for w in recipe.widths if are_multiples(w, recipe.itemsize, aligns, sizes))


def lay_out(
    steps: Steps, views: Sequence[View], dim: int, width: int, levels: int = LEVELS
) -> Layout:
    """Tensors of one shape, as rows of the dims from `dim` on, which start on a whole `width`."""
    shape = views[0].shape

    def can_walk(view: View) -> bool:
        if not is_run(shape[dim:], view.strides[dim:]):
            return False
        axes = loops(shape[:dim], view.strides)
        return len(axes) <= levels and starts_on(width, view, axes)

    fits = list(map(can_walk, views))
    if len(views) > 1 and all(fits):
        fits = [len(loops(shape[:dim], *(view.strides for view in views))) <= levels] * len(views)
    sources = [steps.source(view, fit) for view, fit in zip(views, fits, strict=True)]
    return Layout(sources, prod(shape[dim:]), loops(shape[:dim], *(s.strides for s in sources)))


def packed(sources: Sequence[Source], rows: int, length: int) -> Layout:
    """Of rows that lie back to back."""
    return Layout(sources, length, merged([Axis(rows, (length,) * len(sources))]))


class Tiling(NamedTuple):
    """With the width, it fixes the order of a row's additions."""

    lanes: int
    piece: int
    finish: Finish = "block"
    streams: bool = False
    """See `RowsSpec`."""


def choose_tiling(
    recipe: Recipe, width: int, length: int, device: Device, rows: int | None = None
) -> Tiling:
    """Few `rows` are spread over more threads. Without `rows`, it is the same for any batch."""
    nbytes = length * recipe.inputs * recipe.itemsize
    blocks, finish = _cut(nbytes, device, rows)
    streams = False
    if finish == "split" and can_stream(recipe, width):  # a cluster may hold the gradient alone
        if (half := _cut(nbytes // 2, device, rows))[1] == "cluster":
            (blocks, finish), streams = half, True
    piece = length if finish == "block" else round_up(ceil_div(length, blocks), _PIECE_STEP)

    # A thread has enough elements to pay for its joins, and a team reads whole sectors.
    places = ceil_div(piece, width)
    lanes = power_above(ceil_div(places, 32 if width == 1 else 4))
    if width > 1:
        lanes = greatest(lanes, least(power_above(places), 4))
    elif recipe.result != recipe.source:  # whose results are stored one by one
        lanes = greatest(lanes, least(power_above(places), WARP))
    if rows is not None:  # on an idle GPU, fewer elements a thread end sooner
        idle = power_below(device.sms * 512 // (rows * blocks))
        lanes = greatest(lanes, least(idle, power_above(ceil_div(places, 4 if width == 1 else 2))))
    most = 512 if finish == "block" and nbytes > device.smem // 4 else 256
    return Tiling(least(lanes, most), piece, finish, streams)


def can_stream(recipe: Recipe, width: int) -> bool:
    is_aligned = width * recipe.itemsize == VECTOR_BYTES
    return recipe.kind == "log_softmax" and recipe.backward and is_aligned


def tiling_for(at: Context, recipe: Recipe, layout: Layout, width: int) -> Tiling:
    rows = None if at.invariant else layout.rows
    return choose_tiling(recipe, width, layout.length, at.device, rows)


def _cut(nbytes: int, device: Device, rows: int | None) -> tuple[int, Finish]:
    """The blocks that share a row of `nbytes`."""
    most = largest_cluster(device)
    half, third, quarter = (device.smem // share - _RESERVED_BYTES for share in (2, 3, 4))
    idle = 1 if rows is None else least(device.sms // rows, nbytes // _LEAST_BYTES)
    if nbytes > greatest(half, most * third) or idle > 2 * greatest(most, 4):
        return greatest(ceil_div(nbytes, _SPLIT_BYTES), idle), "split"
    needed = 1 if nbytes <= half else ceil_div(nbytes, quarter)
    if rows is not None and rows * nbytes <= 2 * device.sms * device.smem:
        needed = power_above(needed)  # with a wave or two, what counts is how well clusters pack
    blocks = least(greatest(needed, idle), most)
    return blocks, "cluster" if blocks > 1 else "block"


def largest_cluster(device: Device) -> int:
    """Eight blocks are portable. A whole Hopper or Blackwell data-centre chip takes 16."""
    if device.capability < 90:
        return 1
    return MOST_CLUSTER if device.capability in (90, 100) and device.sms >= 128 else 8


class Channels(NamedTuple):
    """A group norm's."""

    grid: ChannelGrid = ChannelGrid()
    size: int = 1
    partials: Reference | None = None


def add_rows(
    steps: Steps,
    recipe: Recipe,
    layout: Layout,
    width: int,
    tiling: Tiling,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
    channels: Channels = Channels(),  # noqa: B008
) -> None:
    grid = _grid(recipe, layout, width, tiling)
    split = tiling.finish == "split"
    summaries = steps.scratch([grid.blocks * SUMMARY_BYTES], "uint8") if split else None
    levels = levels_of(layout.axes, recipe.itemsize, recipe.itemsize)
    sizes = table(grid, channels.grid, Level.of(channels.size), *levels)
    inputs = [layout.sources[0].reference, layout.sources[-1].reference]
    tensors = [*inputs, *norm.parameters, norm.mean, norm.rstd, result, channels.partials]
    overlap = is_followed(recipe, tiling.finish) and steps.device.can_overlap
    spec = RowsSpec(recipe, width, tiling.finish, overlap, tiling.streams)
    steps.launches.append(Launch(spec, [*tensors, summaries, norm.eps, sizes]))
    steps.names.append("rows" + ("" if tiling.finish == "block" else f"+{tiling.finish}"))


def add_tiled_rows(
    at: Context,
    steps: Steps,
    recipe: Recipe,
    layout: Layout,
    result: Reference | None,
    norm: Norm = Norm(),  # noqa: B008
) -> None:
    """With the width and the tiling that suit the layout."""
    width = layout.width(recipe, norm.align)
    add_rows(steps, recipe, layout, width, tiling_for(at, recipe, layout, width), result, norm)


def is_followed(recipe: Recipe, finish: Finish) -> bool:
    """By another launch of the same call."""
    return finish == "split" or (recipe.kind == "group" and recipe.backward)


def _grid(recipe: Recipe, layout: Layout, width: int, tiling: Tiling) -> RowGrid:
    lanes, piece, finish, _ = tiling
    rows, length = layout.rows, layout.length
    threads = lanes if lanes > WARP or finish != "block" else 128
    pieces = ceil_div(length, piece)
    blocks = rows * pieces if finish == "split" else ceil_div(rows, threads // lanes)

    crew = lanes
    if width * recipe.itemsize == VECTOR_BYTES:
        # An odd number of the team's loads keeps the teams of a warp on different banks.
        stride = least(lanes, 8) * VECTOR_BYTES
        room = (ceil_div(piece * recipe.itemsize, stride) | 1) * stride
    else:
        if len(layout.axes) == 1 and all(stride == length for stride in layout.axes[0].strides):
            crew = greatest(lanes, WARP)
        # One vector more for a run's alignment, and for the word that is read past it.
        room = round_up(crew // lanes * piece * recipe.itemsize, VECTOR_BYTES) + 2 * VECTOR_BYTES
    bits = lanes.bit_length() - 1, crew.bit_length() - 1
    first, second = (
        (length + sum((axis.size - 1) * axis.strides[k] for axis in layout.axes)) * recipe.itemsize
        for k in (0, -1)
    )
    return RowGrid(rows, length, blocks, threads, *bits, pieces, piece, room, first, second)


def channel_grid(groups: int, per_group: int, size: int, width: int, tiling: Tiling) -> ChannelGrid:
    """For channels of `size` elements."""
    lanes, piece = tiling.lanes, tiling.piece
    places = ceil_div(least(size, piece), width)
    sharing = least(power_below(lanes // ceil_div(piece, size)), power_above(places))
    together = least(greatest(sharing, least(power_below(places // 4), lanes)), WARP)
    ways = greatest(sharing // together, 1)
    spans = least(ceil_div(size, piece) + 1, ceil_div(per_group * size, piece))
    return ChannelGrid(groups, per_group, together.bit_length() - 1, ways.bit_length() - 1, spans)
