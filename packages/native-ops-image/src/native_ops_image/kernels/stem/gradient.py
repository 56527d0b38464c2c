"""A stem's gradient for its filters. A warp adds up 64 channels of 32 taps over a chunk of pixels.

The bias is one more tap, which is 1 at every pixel. `filter_sums` then joins the chunks.
"""

from __future__ import annotations

from cutlass import Float32, Int32, Int64, Uint32, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import pack, put
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import Words, advance, load_input, store_global
from native_cutedsl.ptx import divide, select, smaller
from native_ops_image.kernels.stem.product import (
    OWN,
    Origin,
    StemJob,
    Tile,
    add_products,
    entry_of,
    gather,
    in_pairs,
    in_result,
    offset_of,
    origin_of,
    read_job,
)
from native_ops_image.spec import (
    STEM_CHANNELS,
    STEM_COLUMNS,
    STEM_GRADIENT_BLOCKS,
    STEM_THREADS,
    StemGradientSpec,
)


class StemGradient:
    def __init__(self, spec: StemGradientSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, image: Int64, grad: Int64, parts: Int64, sizes: Int64, stream: CUstream
    ) -> None:
        job = read_job((image, Int64(0), grad), parts, sizes)
        self.correlate(job).launch(
            grid=(job.grid.blocks, 1, 1),
            block=(STEM_THREADS, 1, 1),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            max_number_threads=(STEM_THREADS, 1, 1),
            min_blocks_per_mp=STEM_GRADIENT_BLOCKS,
            stream=stream,
        )

    @cute.kernel
    def correlate(self, job: StemJob) -> None:
        self.add_chunk(job)

    def add_chunk(self, job: StemJob) -> None:
        """Neighbouring warps have other taps of the same pixels, so they share the gradient."""
        grid, lane = job.grid, warp.lane()
        number = block.index() * (STEM_THREADS // warp.SIZE) + block.warp_index()
        number, step = divide(number, grid.steps)
        split, tile = split_by(job.tiles, number)
        channel, first_tap = tile * STEM_CHANNELS + OWN * (lane >> 2), step * STEM_COLUMNS

        # Numbered so that a lane ends with eight neighbouring taps.
        taps = [first_tap + OWN * (lane >> 3) + (lane >> 2 & 1) + 2 * k for k in range(4)]
        entries, one = [entry_of(job, tap) for tap in taps], pack([Float32(1)], self.spec.dtype)[0]
        fills = [select(tap == grid.taps, one, Uint32(0)) for tap in taps]

        def add_pixels(firsts: list[Int32], sums: Tile) -> Tile:
            """Each lane finds one pixel's origin, and then gives the terms of eight."""
            origin, first = origin_of(job, firsts[0] + lane), OWN * (lane & 3)
            grads = self.load_grads(job, firsts[0] + first, channel)
            origins = [Origin(*(warp.broadcast(n, first + k) for n in origin)) for k in range(OWN)]
            loads = [
                [gather(at, entry, fill=fill)[0] for at in origins]
                for entry, fill in zip(entries, fills, strict=True)
            ]
            for half in slice(0, 2), slice(2, 4):
                columns = [in_pairs(words)[half] for words in loads]
                sums = add_products(sums, [row[half] for row in grads], columns, self.spec.dtype)
            return sums

        start = smaller(split, grid.splits) * grid.chunk
        walk = Walk(start, smaller(start + grid.chunk, grid.pixels), Int32(warp.SIZE))
        sums = sweep(walk, add_pixels, [[Float32(0)] * OWN for _ in range(OWN)])
        self.store_parts(job, sums, split, channel, first_tap + OWN * (lane & 3))

    def load_grads(self, job: StemJob, pixel: Int32, channel: Int32) -> list[Words]:
        """Eight pixels of each of eight channels, or zeros."""
        places = [
            (pixel + k, channel) if self.spec.is_last else (pixel, channel + k) for k in range(OWN)
        ]
        vectors = [
            load_input(
                in_result(job, *at), 16, (at[0] < job.grid.pixels) & (at[1] < job.grid.channels)
            )
            for at in places
        ]
        if not self.spec.is_last:
            return vectors
        return [in_pairs([words[k // 2] for words in vectors], k % 2) for k in range(OWN)]

    def store_parts(
        self, job: StemJob, sums: Tile, split: Int32, channel: Int32, tap: Int32
    ) -> None:
        """A channel's sums lie in the order of the result's memory, and then comes its bias's."""
        grid = job.grid
        first = (split * grid.channels + channel) * (grid.taps + 1)
        for k, values in enumerate(zip(*sums, strict=True)):
            place = offset_of(job, tap + k, job.weights.strides) >> 1
            place, exists = select(tap + k < grid.taps, place, grid.taps), tap + k <= grid.taps
            for row, value in enumerate(values):
                address = advance(job.scratch, first + row * (grid.taps + 1) + place, Int32(4))
                where = exists & (split < grid.splits) & (channel + row < grid.channels)
                put(store_global, address, [value], "float32", where)
