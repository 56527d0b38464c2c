"""Pooling over large windows. A team of threads shares each output, and needs no tables.

A team's threads lie along the window's rows, and then across them. Channels-last, the teams of
neighbouring channels are interleaved, so that they read their sectors together.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields, Joiner, Slots, adding
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import advance, load_input, shared_base, store_global
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import divide, select, smaller
from native_ops_image.kernels.tables import Tensor, X
from native_ops_image.kernels.windows import DESCRIPTIONS, TabledDim, Taps
from native_ops_image.spec import MAX_COUNT, THREADS, WIDE, Strides, TeamGrid, TeamsSpec, Window


class TeamJob(NamedTuple):
    source: Tensor
    target: Tensor
    indices: Tensor
    grid: TeamGrid
    windows: tuple[Window, ...]
    levels: tuple[Level, ...]
    """They divide an output's number: by the interleaved channels, x, y, z, and other channels."""


class Teams:
    def __init__(self, spec: TeamsSpec) -> None:
        self.spec = spec
        if spec.combine == "sum":
            self.joiner = adding(Float32)
        else:
            self.joiner = Joiner([Float32, Int32], lambda: (-inf, MAX_COUNT), _larger)

    @cute.jit
    def __call__(
        self, source: Int64, target: Int64, indices: Int64, sizes: Int64, stream: CUstream
    ) -> None:
        job = _read_job((source, target, indices), sizes)
        self.pool(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(THREADS, 1, 1),
            smem=THREADS * self.joiner.nbytes,
            stream=stream,
        )

    @cute.kernel
    def pool(self, job: TeamJob) -> None:
        self.make_output(job)

    def make_output(self, job: TeamJob) -> None:
        """A team past the last output repeats it, and writes nothing."""
        grid, thread = job.grid, block.thread()
        apart, span = Int32(1) << grid.channel_bits, Int32(1) << grid.channel_bits + grid.team_bits
        member = (thread & span - 1) >> grid.channel_bits
        number = block.index() * (Int32(THREADS) >> grid.team_bits)
        number += ((thread & -span) >> grid.team_bits) + (thread & apart - 1)
        sample, counters = smaller(number, grid.outputs - 1), []
        for level in job.levels:
            sample, counter = split_by(level, sample)
            counters.append(counter)
        channel, positions = counters[0] + counters[-1], counters[1:-1]

        describe = DESCRIPTIONS[self.spec.kind][False]
        taps = [
            describe(TabledDim(w, None, None), at)
            for w, at in zip(job.windows, positions, strict=True)
        ]
        (plane,) = job.source.pieces(job.source.pixel(sample), [channel])
        own = self.fold_window(job, taps, plane, member)
        ((value, *index),) = self.joiner.in_order([own], apart, span, Slots(shared_base(), THREADS))
        if self.spec.combine == "sum":
            value /= prod(Float32(along.divisor) for along in taps)
        outputs = (job.target, value, self.spec.dtype), *((job.indices, i, "int64") for i in index)
        for tensor, result, dtype in outputs:
            (address,) = tensor.pieces(tensor.pixel(sample, positions), [channel])
            put(store_global, address, [result], dtype, (member == 0) & (number < grid.outputs))

    def fold_window(self, job: TeamJob, taps: list[Taps], plane: Int64, member: Int32) -> Fields:
        grid, source, dtype, (along_x, along_y, along_z) = (
            job.grid,
            job.source,
            self.spec.dtype,
            taps,
        )
        across = Int32(1) << grid.column_bits

        def add_columns(
            row: Int64, first_index: Int32, numbers: list[Int32], own: Fields
        ) -> Fields:
            columns = [along_x.tap(number)[0] for number in numbers]
            loads = [load_input(advance(row, x, source.step(X)), ITEMSIZE[dtype]) for x in columns]
            for x, words in zip(columns, loads, strict=True):
                own = self.joiner.add(own, (*unpack(words, dtype, 1), first_index + x)[: len(own)])
            return own

        def add_row(numbers: list[Int32], own: Fields) -> Fields:
            deep, down = divide(numbers[0], along_y.number)
            y, z = along_y.tap(down)[0], along_z.tap(deep)[0]
            row = advance(advance(plane, y, source.strides.y), z, source.strides.z)
            first_index = (z * job.windows[1].inputs + y) * job.windows[X].inputs
            columns = Walk(member & across - 1, along_x.number, across, 4)
            return sweep(columns, partial(add_columns, row, first_index), own)

        step = Int32(1) << grid.team_bits - grid.column_bits
        rows = Walk(member >> grid.column_bits, along_y.number * along_z.number, step)
        return sweep(rows, add_row, self.joiner.empty())


def _read_job(starts: Sequence[Int64], sizes: Int64) -> TeamJob:
    grid, *records = read_records(
        sizes, [TeamGrid, *[Strides] * 3, *[Window] * 3, *[Level] * 5], WIDE
    )
    source, target, indices = map(Tensor, starts, records)
    return TeamJob(source, target, indices, grid, tuple(records[3:6]), tuple(records[6:]))


def _larger(a: Any, b: Any) -> Fields:
    """Of two values with their indices. As in aten, the first of equals wins, but the last NaN."""
    (old, old_index), (new, new_index) = a, b
    is_later = new_index > old_index
    beats_number = (new > old) | ((new == old) & ~is_later)
    wins = select(new != new, (old == old) | is_later, beats_number)
    return select(wins, new, old), select(wins, new_index, old_index)
