"""A group norm's weight and bias gradients: each channel's partial sums, from a piece on chip.

A channel has a part for each piece that it can lie in, and for each way that threads share it.
Every part is written, with zeros if the channel ends a piece sooner, and `totals` adds them.
"""

from __future__ import annotations

from functools import partial

from cutlass import Boolean, Float32, Int32

from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import store_global, wide
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_norm.kernels.chunk import Piece
from native_ops_norm.kernels.fold import SUM
from native_ops_norm.kernels.formulas import LayerBackward


def sum_channels(piece: Piece, formula: LayerBackward) -> None:
    grid = piece.job.channels
    first = piece.channel_of(piece.start)
    tasks = piece.channel_of(piece.start + piece.count - 1) - first + 1 << grid.way_bits
    # Every thread takes every turn, since they join their sums.
    turns = Walk(Int32(0), tasks, piece.lanes >> grid.lane_bits, 1)
    turn = partial(_turn, piece, formula, first, tasks)
    when(piece.job.tensors.partials != 0, partial(sweep, turns, turn), ())


def _turn(
    piece: Piece, formula: LayerBackward, first: Int32, tasks: Int32, at: list[Int32], _: Fields
) -> Fields:
    grid, size = piece.job.channels, piece.job.channel.size
    lanes, task = Int32(1) << grid.lane_bits, at[0] + (piece.lane >> grid.lane_bits)
    lane, way = piece.lane & lanes - 1, task & (1 << grid.way_bits) - 1
    channel = first + (smaller(task, tasks - 1) >> grid.way_bits)
    start, end = channel * size - piece.start, (channel + 1) * size - piece.start
    stop = select(task < tasks, piece.places(smaller(end, piece.count)), 0)
    walk = Walk(
        piece.places(larger(start, 0)) + way * lanes + lane, stop, lanes << grid.way_bits, 1
    )

    joiner = SUM.joiner(2)

    def absorb(places: list[Int32], so_far: Fields) -> Fields:
        terms = list(map(formula.for_parameters, piece.read(2, places[0])))
        return joiner.add(so_far, tree(joiner.add, terms))

    sums = joiner.over_lanes([sweep(walk, absorb, joiner.empty())], lanes)[0]

    span = piece.number - divide(channel * size, piece.job.grid.piece)[0]
    leads = piece.live & (task < tasks) & (lane == 0)
    _write(piece, channel, span, way, sums, leads)
    ends_early = (end <= piece.count) & (span + 1 < grid.spans)
    _write(piece, channel, span + 1, way, (Float32(0),) * 2, leads & ends_early)
    return ()


def _write(
    piece: Piece, channel: Int32, span: Int32, way: Int32, sums: Fields, where: Boolean
) -> None:
    grid = piece.job.channels
    part = (piece.sample * grid.spans + span << grid.way_bits) + way
    for plane, total in enumerate(sums):
        index = (wide(part) * 2 + plane) * wide(grid.groups * grid.per_group)
        index += wide(piece.first_channel + channel)
        put(store_global, piece.job.tensors.partials + 4 * index, [total], "float32", where)
