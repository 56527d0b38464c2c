"""A group norm's weight and bias gradients: each channel's partial sums, from a staged chunk.

A channel has a partial sum for each chunk that it can lie in, and for each subgroup of threads that
shares it. All of them are written, with zeros if the channel ends a chunk sooner, and `totals` adds
them.
"""

from __future__ import annotations

from functools import partial

from cutlass import Boolean, Float32, Int32

from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.loops import Walk, sweep, when
from native_cutedsl.primitives.memory import store_global, wide
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_norm.kernels.chunk import Chunk
from native_ops_norm.kernels.fold import SUM
from native_ops_norm.kernels.formulas import LayerBackward


def sum_channels(chunk: Chunk, formula: LayerBackward) -> None:
    grid = chunk.job.channels
    first = chunk.channel_of(chunk.start)
    tasks = chunk.channel_of(chunk.start + chunk.count - 1) - first + 1 << grid.subgroup_bits
    # Every thread takes every step, since they join their sums.
    walk = Walk(Int32(0), tasks, chunk.lanes >> grid.lane_bits, 1)
    step = partial(_sum_tasks, chunk, formula, first, tasks)
    when(chunk.job.tensors.partials != 0, partial(sweep, walk, step), ())


def _sum_tasks(
    chunk: Chunk, formula: LayerBackward, first: Int32, tasks: Int32, at: list[Int32], _: Fields
) -> Fields:
    grid, size = chunk.job.channels, chunk.job.channel.size
    lanes, task = Int32(1) << grid.lane_bits, at[0] + (chunk.lane >> grid.lane_bits)
    lane, subgroup = chunk.lane & lanes - 1, task & (1 << grid.subgroup_bits) - 1
    channel = first + (smaller(task, tasks - 1) >> grid.subgroup_bits)
    start, end = channel * size - chunk.start, (channel + 1) * size - chunk.start
    stop = select(task < tasks, chunk.positions(smaller(end, chunk.count)), 0)
    walk = Walk(
        chunk.positions(larger(start, 0)) + subgroup * lanes + lane,
        stop,
        lanes << grid.subgroup_bits,
        1,
    )

    joiner = SUM.joiner(2)

    def accumulate(positions: list[Int32], so_far: Fields) -> Fields:
        terms = list(map(formula.for_parameters, chunk.read(2, positions[0])))
        return joiner.add(so_far, tree(joiner.add, terms))

    sums = joiner.over_lanes([sweep(walk, accumulate, joiner.empty())], lanes)[0]

    span = chunk.number - divide(channel * size, chunk.job.grid.chunk)[0]
    is_leader = chunk.active & (task < tasks) & (lane == 0)
    _write(chunk, channel, span, subgroup, sums, is_leader)
    ends_early = (end <= chunk.count) & (span + 1 < grid.spans)
    _write(chunk, channel, span + 1, subgroup, (Float32(0),) * 2, is_leader & ends_early)
    return ()


def _write(
    chunk: Chunk, channel: Int32, span: Int32, subgroup: Int32, sums: Fields, where: Boolean
) -> None:
    grid = chunk.job.channels
    part = (chunk.sample * grid.spans + span << grid.subgroup_bits) + subgroup
    for plane, total in enumerate(sums):
        index = (wide(part) * 2 + plane) * wide(grid.groups * grid.per_group)
        index += wide(chunk.first_channel + channel)
        put(store_global, chunk.job.tensors.partials + 4 * index, [total], "float32", where)
