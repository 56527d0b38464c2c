"""A stem's result. A warp makes 64 channels of 32 pixels, 16 taps at a time.

A lane ends with eight neighbouring pixels of eight neighbouring channels, so it can store whole
vectors in either layout. A pixel's sum has one order, whatever the batch.
"""

from __future__ import annotations

from functools import partial

from cutlass import Float32, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    Words,
    advance,
    load_global,
    load_shared,
    shared_base,
    store_global,
    store_shared,
)
from native_ops_image.kernels.stem.filters import entries_at, weights_at
from native_ops_image.kernels.stem.product import (
    OWN,
    Entry,
    Origin,
    StemJob,
    Tile,
    add_products,
    gather,
    in_pairs,
    in_result,
    origin_of,
    read_job,
)
from native_ops_image.spec import (
    ALONG_CHANNELS,
    ALONG_PLANES,
    BY_ELEMENTS,
    STEM_CHANNELS,
    STEM_COLUMNS,
    STEM_THREADS,
    STEP_BYTES,
    TAP_BYTES,
    StemSpec,
)

_TILE_BYTES = 2 * STEM_CHANNELS * STEM_COLUMNS


class Stem:
    def __init__(self, spec: StemSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, image: Int64, result: Int64, scratch: Int64, sizes: Int64, stream: CUstream
    ) -> None:
        job = read_job((image, Int64(0), result), scratch, sizes)
        self.convolve(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(STEM_THREADS, 1, 1),
            smem=Int32(job.grid.access == BY_ELEMENTS) * (STEM_THREADS // warp.SIZE * _TILE_BYTES),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            max_number_threads=(STEM_THREADS, 1, 1),
            # Patches have many steps, and gain more from the registers to load several at once.
            min_blocks_per_mp=4 if self.spec.width == 1 else 3,
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def convolve(self, job: StemJob) -> None:
        self.make_tile(job)

    def make_tile(self, job: StemJob) -> None:
        lane, (group, tile) = warp.lane(), split_by(job.tiles, block.index())
        first = group * STEM_THREADS + block.warp_index() * STEM_COLUMNS
        given = first + OWN * (lane >> 3) + (lane >> 2 & 1)
        origins = [origin_of(job, given + 2 * k) for k in range(4)]
        weights = weights_at(job, tile, lane)
        block.follow_previous_launch(self.spec.overlap)

        def add_step(steps: list[Int32], sums: Tile) -> Tile:
            taps = self.load_taps(job, origins, steps[0])
            start = advance(weights, steps[0], Int32(STEP_BYTES))
            vectors = [load_global(start + at, 16) for at in range(0, STEP_BYTES, 16 * warp.SIZE)]
            rows = [words[k::2] for words in vectors for k in range(2)]
            columns = [in_pairs(words) if self.spec.width == 1 else words for words in taps]
            return add_products(sums, rows, columns, self.spec.dtype)

        zeros = [[Float32(0)] * OWN for _ in range(OWN)]
        sums = sweep(Walk(Int32(0), job.grid.steps, Int32(1)), add_step, zeros)
        for access, store in (
            (ALONG_PLANES, self.store_along_planes),
            (ALONG_CHANNELS, self.store_along_channels),
            (BY_ELEMENTS, self.store_by_elements),
        ):
            when(
                job.grid.access == access,
                partial(store, job, sums, first, tile * STEM_CHANNELS),
                (),
            )

    def load_taps(self, job: StemJob, origins: list[Origin], step: Int32) -> list[Words]:
        """This lane's four, of each of its pixels."""
        width = self.spec.width
        start, nbytes = entries_at(job, step, warp.lane(), width), TAP_BYTES * 4 // width
        loads = (load_global(start + at, min(nbytes, 16)) for at in range(0, nbytes, 16))
        numbers = [Int32(word) for words in loads for word in words]
        entries = list(map(Entry, numbers[::2], numbers[1::2]))
        return [[word for entry in entries for word in gather(at, entry, width)] for at in origins]

    def store_along_planes(
        self, job: StemJob, sums: Tile, pixel: Int32, channel: Int32, nothing: tuple[()]
    ) -> tuple[()]:
        pixel, channel = pixel + OWN * (warp.lane() & 3), channel + OWN * (warp.lane() >> 2)
        for k, values in enumerate(sums):
            exists = (pixel < job.grid.pixels) & (channel + k < job.grid.channels)
            put(store_global, in_result(job, pixel, channel + k), values, self.spec.dtype, exists)
        return nothing

    def store_along_channels(
        self, job: StemJob, sums: Tile, pixel: Int32, channel: Int32, nothing: tuple[()]
    ) -> tuple[()]:
        pixel, channel = pixel + OWN * (warp.lane() & 3), channel + OWN * (warp.lane() >> 2)
        for k, values in enumerate(zip(*sums, strict=True)):
            exists = (pixel + k < job.grid.pixels) & (channel < job.grid.channels)
            put(store_global, in_result(job, pixel + k, channel), values, self.spec.dtype, exists)
        return nothing

    def store_by_elements(
        self, job: StemJob, sums: Tile, pixel: Int32, channel: Int32, nothing: tuple[()]
    ) -> tuple[()]:
        """Through shared memory, after which each lane has one pixel."""
        lane, tile = warp.lane(), shared_base() + block.warp_index() * _TILE_BYTES
        for k, values in enumerate(sums):
            put(store_shared, tile + 16 * (k * warp.SIZE + lane), values, self.spec.dtype)
        warp.sync()
        start = in_result(job, pixel + lane, channel)
        channels = Int32(pixel + lane < job.grid.pixels) * (job.grid.channels - channel)
        for k in range(STEM_CHANNELS):
            row = k % OWN * OWN + k // OWN
            words = load_shared(tile + 2 * (row * STEM_COLUMNS + lane), 2)
            address = advance(start, Int32(k), job.result.strides.channel)
            store_global(address, words, k < channels, 2)
        return nothing
