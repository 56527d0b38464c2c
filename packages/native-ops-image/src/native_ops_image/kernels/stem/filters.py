"""A stem's first launch, which lays out the weights and the taps as the second reads them.

The scratch has the entries of every step, and then each tile of channels' weights, step by step.
In a step, a quad shares 16 taps, in pieces that go round its lanes.
"""

from __future__ import annotations

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import advance, load_input, store_global
from native_cutedsl.ptx import divide
from native_ops_image.kernels.stem.product import (
    OWN,
    StemJob,
    entry_of,
    in_pairs,
    offset_of,
    read_job,
)
from native_ops_image.spec import (
    STEM_CHANNELS,
    STEM_TAPS,
    STEM_THREADS,
    STEP_BYTES,
    TAP_BYTES,
    StemFiltersSpec,
)


def entries_at(job: StemJob, step: Int32, lane: Int32, width: int) -> Int64:
    """Those of a lane's pieces."""
    return advance(job.scratch, 4 * step + (lane & 3), Int32(TAP_BYTES * 4 // width))


def weights_at(job: StemJob, tile: Int32, thread: Int32) -> Int64:
    """In the first step. Each warp of this launch writes a vector for each lane of the second."""
    start = advance(job.scratch, job.grid.steps, Int32(STEM_TAPS * TAP_BYTES))
    return advance(start + Int64(16 * thread), tile * job.grid.steps, Int32(STEP_BYTES))


class StemFilters:
    """A block has one step of one tile of channels, and a thread four taps of two channels."""

    def __init__(self, spec: StemFiltersSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, weights: Int64, scratch: Int64, sizes: Int64, stream: CUstream) -> None:
        job = read_job((Int64(0), weights, Int64(0)), scratch, sizes)
        self.lay_out(job).launch(
            grid=(job.tiles.size * job.grid.steps, 1, 1), block=(STEM_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def lay_out(self, job: StemJob) -> None:
        self.write_step(job)

    def write_step(self, job: StemJob) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        thread, width = block.thread(), self.spec.width
        tile, step = divide(block.index(), job.grid.steps)
        first = step * STEM_TAPS + (thread & 3) * width
        taps = [first + k // width * 4 * width + k % width for k in range(4)]

        def load(channel: Int32, tap: Int32) -> Int32:
            offset = offset_of(job, tap, job.weights.strides)
            exists = (channel < job.grid.channels) & (tap < job.grid.taps)
            return load_input(advance(job.weights.pixel(channel), offset, Int32(1)), 2, exists)[0]

        channel = tile * STEM_CHANNELS + OWN * (thread >> 2 & 7) + 2 * (thread >> 5)
        upper, lower = (in_pairs([load(channel + k, tap) for tap in taps]) for k in range(2))
        address = advance(weights_at(job, tile, thread), step, Int32(STEP_BYTES))
        store_global(address, [upper[0], lower[0], upper[1], lower[1]])
        for k, tap in enumerate(taps[::width]):
            address = entries_at(job, step, thread, width) + k * TAP_BYTES
            store_global(address, entry_of(job, tap), (tile == 0) & (thread < 4))
