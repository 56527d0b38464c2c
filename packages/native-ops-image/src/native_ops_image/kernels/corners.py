"""The gradient of `grid_sample` for its input: each pixel adds up the points of its four cells.

The sorted list fixes the order. So that a crowded cell, such as a corner under border padding, does
not hold up its pixels, an earlier launch sums every `CHUNK` of the list that lies in one cell, for
all four corners. A pixel then takes those sums, and only the points at either end one by one.

Where most cells are crowded, that launch sums each cell's part of every chunk. A point's gradient
is then read once, and not for each of its corners. Along the list, the chunk or the cell grows from
one such part to the next, so their sum numbers the parts.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import advance, load_global, store_global
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_image.kernels.points import CORNERS, Channels, PointJob, read_job
from native_ops_image.kernels.tables import only_if
from native_ops_image.spec import CHUNK, RECORD_BYTES, THREADS, CornersSpec

_UNROLL = 4

Sums = list[list[Float32]]
"""For each of some corners, those of a piece's channels."""


class SortedPoints(NamedTuple):
    keys: Any
    records: Any
    starts: Any
    sums: Any
    """Float32, by chunk or part, then piece, then corner."""
    cells: Any
    is_crowded: Any
    """1 if every point is in some sum, and otherwise 0."""


class LoadedPoint(NamedTuple):
    x: Float32
    """This and `y` are its place in its cell."""
    y: Float32
    grad: list[Float32]


class Corners:
    def __init__(self, spec: CornersSpec) -> None:
        self.spec, self.channels = spec, Channels(spec.dtype, spec.width)

    @cute.jit
    def __call__(
        self,
        image_gradient: Int64,
        grad: Int64,
        keys: Int64,
        records: Int64,
        starts: Int64,
        sums: Int64,
        cells: Int32,
        is_crowded: Int32,
        threads: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        job = read_job((image_gradient, grad, grad), sizes)
        points = SortedPoints(keys, records, starts, sums, cells, is_crowded)
        self.add(job, points, threads).launch(
            grid=(cute.ceil_div(threads, THREADS), 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def add(self, job: PointJob, points: SortedPoints, threads: Int32) -> None:
        self.add_own(job, points, threads)

    def add_own(self, job: PointJob, points: SortedPoints, threads: Int32) -> None:
        number = block.index() * THREADS + block.thread()
        add = self.add_chunk if self.spec.of_chunks else self.add_pixel
        only_if(number < threads, partial(add, job, points, number))

    def add_chunk(self, job: PointJob, points: SortedPoints, number: Int32) -> None:
        chunk, piece = divide(number, job.sizes.pieces)
        start, nothing = chunk * CHUNK, [[Float32(0)] * self.spec.width] * len(CORNERS)
        stop = smaller(start + CHUNK, _word(points.starts, points.cells))  # the rest have no cell
        first, last = (_word(points.keys, place) for place in (start, larger(stop - 1, start)))

        def store(cell: Int32, sums: Sums) -> Sums:
            for corner, own in enumerate(sums):
                part = chunk + cell * points.is_crowded
                address = self.sum_address(job, points, part, piece, Int32(corner))
                put(store_global, address, own, "float32")
            return nothing

        def add_run(places: list[Int32], state: tuple[Int32, Sums]) -> tuple[Int32, Sums]:
            (cell, sums), keys = state, [_word(points.keys, place) for place in places]
            samples = [split_by(job.cells, key)[0] for key in keys]
            loaded = self.load_points(job, points, samples, piece, places)
            for key, point in zip(keys, loaded, strict=True):
                sums = when(key != cell, partial(store, cell), sums)
                cell, sums = key, _added(sums, point, CORNERS)
            return cell, sums

        def add() -> None:
            store(*sweep(Walk(start, stop, Int32(1), _UNROLL), add_run, (first, nothing)))

        only_if((start < stop) & ((first == last) | (points.is_crowded != 0)), add)

    def add_pixel(self, job: PointJob, points: SortedPoints, number: Int32) -> None:
        team = Int32(1) << job.sizes.team_bits
        rest, pixel = split_by(job.pixels, number >> job.sizes.team_bits)
        (sample, group), (y, x) = split_by(job.groups, rest), split_by(job.image_columns, pixel)
        piece = group * team + (number & (team - 1))

        def add() -> None:
            corners = select(job.sizes.is_nearest != 0, Int32(1), len(CORNERS))
            step = partial(self.add_cell, job, points, sample, piece, x, y)
            totals = sweep(Walk(Int32(0), corners, Int32(1)), step, [Float32(0)] * self.spec.width)
            for channel, total in enumerate(totals):
                start = job.image.pixel(sample, [x, y])
                address = self.channels.address(job.image, start, piece, channel)
                put(store_global, address, [total], self.spec.dtype)

        only_if(piece < job.sizes.pieces, add)

    def add_cell(
        self,
        job: PointJob,
        points: SortedPoints,
        sample: Int32,
        piece: Int32,
        x: Int32,
        y: Int32,
        corners: list[Int32],
        totals: list[Float32],
    ) -> list[Float32]:
        """The one of which the pixel is that corner."""
        (corner,), width = corners, self.spec.width
        step_x, step_y = corner & 1, corner >> 1
        cell = sample * job.cells.size + (y + 1 - step_y) * (job.sizes.width + 1) + x + 1 - step_x
        start, stop = _word(points.starts, cell), _word(points.starts, cell + 1)
        first_chunk = (start + CHUNK - 1) // CHUNK
        stop_chunk = larger(stop // CHUNK, first_chunk)
        head_stop, skipped = smaller(first_chunk * CHUNK, stop), (stop_chunk - first_chunk) * CHUNK
        has_parts = (points.is_crowded != 0) & (start < stop)
        skipped = select(has_parts, stop - start, skipped)
        first_chunk = select(has_parts, cell + start // CHUNK, first_chunk)
        stop_chunk = select(has_parts, cell + (stop + CHUNK - 1) // CHUNK, stop_chunk)

        def add_ends(places: list[Int32], sums: Sums) -> Sums:
            places = [select(place < head_stop, place, place + skipped) for place in places]
            for point in self.load_points(job, points, [sample] * len(places), piece, places):
                sums = _added(sums, point, [(step_x, step_y)])
            return sums

        def add_chunks(chunks: list[Int32], totals: list[Float32]) -> list[Float32]:
            addresses = (self.sum_address(job, points, chunk, piece, corner) for chunk in chunks)
            for words in [load_global(address, 4 * width) for address in addresses]:
                totals = [
                    a + b for a, b in zip(totals, unpack(words, "float32", width), strict=True)
                ]
            return totals

        (totals,) = sweep(Walk(start, stop - skipped, Int32(1), _UNROLL), add_ends, [totals])
        return sweep(Walk(first_chunk, stop_chunk, Int32(1), _UNROLL), add_chunks, totals)

    def load_points(
        self,
        job: PointJob,
        points: SortedPoints,
        samples: list[Int32],
        piece: Int32,
        places: list[Int32],
    ) -> list[LoadedPoint]:
        """Those at these places of the sorted list."""
        addresses = (advance(points.records, place, Int32(RECORD_BYTES)) for place in places)
        records = [load_global(address, RECORD_BYTES) for address in addresses]
        pairs = zip(samples, records, strict=True)
        starts = (job.values.pixel(sample, [Int32(record[0])]) for sample, record in pairs)
        grads = [self.channels.load(job.values, start, piece) for start in starts]
        fractions = (unpack(record[1:], "float32", 2) for record in records)
        return [LoadedPoint(x, y, grad) for (x, y), grad in zip(fractions, grads, strict=True)]

    def sum_address(
        self, job: PointJob, points: SortedPoints, chunk: Int32, piece: Int32, corner: Int32
    ) -> Int64:
        nbytes = 4 * self.spec.width
        start = advance(points.sums, chunk * job.sizes.pieces + piece, Int32(len(CORNERS) * nbytes))
        return advance(start, corner, Int32(nbytes))


def _added(sums: Sums, point: LoadedPoint, corners: Any) -> Sums:
    x, y, grad = point
    weights = [select(i != 0, x, 1.0 - x) * select(j != 0, y, 1.0 - y) for i, j in corners]
    return [
        list(map(partial(cute.math.fma, weight), grad, own))
        for weight, own in zip(weights, sums, strict=True)
    ]


def _word(start: Int64, place: Int32) -> Int32:
    return get(load_global, advance(start, place, Int32(4)), Int32)
