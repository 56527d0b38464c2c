"""Batch norm of a tensor whose channels are *planes*: a run of memory in each sample.

A team copies a chunk of one channel to shared memory, in aligned slots of 8 or 16 bytes. If a block
or a cluster holds the whole channel, it is read once. Otherwise one launch summarises the chunks
from last to first, and another writes them from first to last, so each starts on what L2 holds.

A plane that is not aligned is read from shared memory at its own offset. So the order of additions
depends on the sizes alone, and an instance norm's bits do not depend on the sample's place.
"""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, cluster, warp
from native_cutedsl.primitives.elements import pack, unpack
from native_cutedsl.primitives.joins import Fields, Slots
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    await_copies,
    load_shared,
    shared_base,
    start_cached_copy,
    start_copy,
    store_global,
    wide,
)
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_norm.kernels.batch.formulas import Term, formula_for
from native_ops_norm.kernels.batch.job import BatchJob, BatchKernel, join_team
from native_ops_norm.kernels.copies import load_unaligned, start_cut_copy, store_between
from native_ops_norm.spec import (
    MAX_BLOCK_THREADS,
    PLANE_JOIN_SLOTS,
    PlaneGrid,
    PlanesSpec,
    plane_header_bytes,
)


def _buffer_bytes(spec: PlanesSpec, grid: PlaneGrid) -> Int32:
    """For one input of one team. An unaligned chunk reaches into the slots on either side."""
    return spec.slot_bytes * (grid.chunk + (0 if spec.aligned else 2))


class Planes(BatchKernel):
    """`BatchJob.inner` is the slots in a plane."""

    grid_type = PlaneGrid

    def __init__(self, spec: PlanesSpec) -> None:
        self.spec, self.formula = spec, formula_for(spec.recipe)

    def launch(self, job: BatchJob, stream: CUstream) -> None:
        spec, grid, clustered = self.spec, job.grid, self.spec.stage == "cluster"
        buffers = (grid.threads >> grid.lane_bits) * spec.recipe.inputs
        self.start(
            self.planes(job),
            [grid.across, grid.splits] if clustered else [grid.across * grid.splits],
            grid.threads,
            stream,
            cluster=(1, grid.splits, 1) if clustered else None,
            smem=plane_header_bytes(spec.stage) + buffers * _buffer_bytes(spec, grid),
            max_number_threads=(MAX_BLOCK_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
        )

    @cute.kernel
    def planes(self, job: BatchJob) -> None:
        getattr(self, f"in_{self.spec.stage}")(job)

    def in_block(self, job: BatchJob) -> None:
        block.follow_previous_launch(self.spec.overlap)
        chunk = PlaneChunk(self.spec, job, Int32(0), block.index())
        given = chunk.fetch().given()
        chunk.arrive()
        chunk.write(given, join_team(self.formula.joiner, chunk.summarise(given[0]), chunk.lanes))

    def in_cluster(self, job: BatchJob) -> None:
        cluster.announce()
        block.follow_previous_launch(self.spec.overlap)
        chunk = PlaneChunk(self.spec, job, cluster.rank(), block.index())
        given = chunk.fetch().given()
        chunk.arrive()
        joiner, slots = self.formula.joiner, Slots(shared_base(), PLANE_JOIN_SLOTS)
        summary = joiner.over_lanes([chunk.summarise(given[0])], Int32(warp.SIZE))[0]
        chunk.write(
            given, joiner.over_cluster(summary, chunk.lanes >> 5, job.grid.splits, slots, True)
        )

    def in_summarise(self, job: BatchJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        grid = job.grid
        backwards = grid.across * grid.splits - 1 - block.index()
        chunk = PlaneChunk(self.spec, job, *divide(backwards, grid.across))
        channel = chunk.fetch()
        centre = channel.centre()
        chunk.arrive()
        summary = join_team(channel.joiner, chunk.summarise(centre), chunk.lanes)
        channel.store_summary(channel.part_at(chunk.split), summary, chunk.is_first_lane)

    def in_write(self, job: BatchJob) -> None:
        self.wait_unless_summarised(job)
        chunk = PlaneChunk(self.spec, job, *divide(block.index(), job.grid.across))
        channel = chunk.fetch()
        given = channel.given()
        block.follow_previous_launch(self.spec.overlap)
        summary = channel.load_summary(channel.summary_at(), job.settings.summarises != 0)
        chunk.arrive()
        chunk.write(given, summary)


class PlaneChunk:
    """This thread's team's positions of one channel. Tensor -1 is the result."""

    def __init__(self, spec: PlanesSpec, job: BatchJob, split: Int32, column: Int32) -> None:
        self.spec, self.recipe, self.job, self.split = spec, spec.recipe, job, split
        self.width = spec.slot_bytes // spec.recipe.itemsize
        grid, channels = job.grid, job.settings.channels
        self.lanes, team = Int32(1) << grid.lane_bits, block.thread() >> grid.lane_bits
        self.lane = block.thread() & self.lanes - 1
        channel = column * (grid.threads >> grid.lane_bits) + team
        self.is_first_lane = (channel < channels) & (self.lane == 0)
        self.start = split * grid.chunk
        self.limit = select(channel < channels, grid.positions, 0)
        self.stop = smaller(self.start + grid.chunk, self.limit)

        channel = smaller(channel, channels - 1)
        self.formula: Any = formula_for(spec.recipe)(spec.recipe, job, Int32(0), channel)
        tensors = zip((*job.inputs, job.result), job.strides, strict=True)
        self.bases = [base + wide(channel) * strides.channel_bytes for base, strides in tensors]
        self.room = _buffer_bytes(spec, grid)
        self.buffer = shared_base() + plane_header_bytes(spec.stage)
        self.buffer += team * spec.recipe.inputs * self.room + (0 if spec.aligned else 16)

    def plane(self, k: int, sample: Int32) -> Int64:
        return self.bases[k] + wide(sample) * self.job.strides[k].sample_bytes

    def end(self, k: int) -> Int64:
        """The address after an input's last element."""
        job, strides = self.job, self.job.strides[k]
        last_sample, _ = split_by(job.inner, job.grid.positions - 1)
        last = wide(last_sample) * strides.sample_bytes
        last += wide(job.settings.channels - 1) * strides.channel_bytes
        return job.inputs[k] + last + wide(job.grid.plane_bytes)

    def on_chip(self, k: int, position: Int32) -> Int32:
        return self.buffer + k * self.room + self.spec.slot_bytes * (position - self.start)

    def fetch(self) -> Any:
        """Start the copies, and give the channel's formula."""
        job, start, stop, nbytes = self.job, self.start, self.stop, self.spec.slot_bytes
        if not self.spec.aligned:
            start, stop = larger(start - 1, 0), smaller(stop + 1, self.limit)
            ends = [self.end(k) for k in range(self.recipe.inputs)]

        def copy(positions: list[Int32], nothing: Fields) -> Fields:
            sample, slot = split_by(job.inner, positions[0])
            for k in range(self.recipe.inputs):
                plane, target = self.plane(k, sample), self.on_chip(k, positions[0])
                is_read = job.inputs[k] != 0
                if self.spec.aligned and nbytes == 16:
                    start_copy(target, plane + wide(nbytes * slot), where=is_read)
                elif self.spec.aligned:
                    start_cached_copy(target, plane + wide(nbytes * slot), is_read, nbytes)
                else:  # the first slot starts in the same allocation, and the last is cut short
                    left = _skew(plane) + job.grid.plane_bytes - 16 * slot
                    source = (plane & -16) + wide(16 * slot)
                    nbytes_read = select(is_read, smaller(left, 16), 0)
                    start_cut_copy(target, source, nbytes_read, ends[k], self.recipe.itemsize)
            return nothing

        sweep(Walk(start + self.lane, stop, self.lanes), copy, ())
        return self.formula

    def arrive(self) -> None:
        """The branch keeps the compiler from putting earlier loads off until after the wait."""

        def wait(nothing: Fields) -> Fields:
            await_copies()
            return nothing

        when(self.limit > 0, wait, ())
        if not self.spec.aligned:  # otherwise a thread reads only the slots that it has copied
            block.sync()

    def read(self, position: Int32, sample: Int32, back: Int32 | int = 0) -> list[Fields]:
        """The inputs' elements, a slot of each, from `back` bytes before this position's."""
        vectors = []
        for k in range(self.recipe.inputs):
            at = self.on_chip(k, position)
            if self.spec.aligned:
                words = load_shared(at, self.spec.slot_bytes)
            else:
                words = load_unaligned(at + _skew(self.plane(k, sample)) - back)
            vectors.append(unpack(words, self.recipe.dtype, self.width))
        return list(zip(*vectors, strict=True))

    def walk(self) -> Walk:
        return Walk(
            self.start + self.lane,
            self.stop,
            self.lanes,
            32 // self.spec.slot_bytes if self.spec.aligned else 1,
        )

    def summarise(self, centre: Float32) -> Fields:
        """Of this thread's elements."""
        width, formula = self.width, self.formula

        def accumulate(positions: list[Int32], state: Fields) -> Fields:
            sums, before = state
            terms, count = list[Term](), Int32(0)
            for position in positions:
                sample, slot = split_by(self.job.inner, position)
                elements = self.read(position, sample)
                if self.spec.aligned:
                    terms, count = [*terms, *map(Term, elements)], count + width
                else:
                    left = self.job.grid.plane_bytes // self.recipe.itemsize - width * slot
                    terms += [Term(values, k < left) for k, values in enumerate(elements)]
                    count += smaller(larger(left, 0), width)
            return formula.add(sums, centre, terms, before, Float32(count)), before + Float32(count)

        zero = Float32(0)
        summary: Fields = formula.summary(*sweep(self.walk(), accumulate, ((zero, zero), zero)))
        return summary

    def write(self, given: Fields, summary: Fields) -> None:
        job, formula = self.job, self.formula
        constants = formula.constants(given, summary, self.is_first_lane & (self.split == 0))

        def store(positions: list[Int32], nothing: Fields) -> Fields:
            for position in positions:
                sample, slot = split_by(job.inner, position)
                plane = self.plane(-1, sample)
                skew = 0 if self.spec.aligned else _skew(plane)
                elements = self.read(position, sample, skew)
                results = [formula.result(job, values, constants) for values in elements]
                words = pack(results, self.recipe.dtype)
                if self.spec.aligned:
                    store_global(plane + wide(self.spec.slot_bytes * slot), words)
                else:
                    low, target = skew - 16 * slot, (plane & -16) + wide(16 * slot)
                    high = low + job.grid.plane_bytes
                    store_between(target, words, low, high, self.recipe.itemsize)
            return nothing

        when(job.result != 0, lambda nothing: sweep(self.walk(), store, nothing), ())


def _skew(address: Int64) -> Int32:
    return Int32(address) & 15
