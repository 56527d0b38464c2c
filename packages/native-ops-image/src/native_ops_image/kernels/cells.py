"""The two steps around the sort that groups a grid's points by cell, once for all channels.

Before it, each point gets its cell's number as a key. After it, each point of the sorted list gets
a record of its number and its place in the cell, and each cell the start of its points in the list.
A sample has a row and a column more of cells than of pixels, for the points just outside.
"""

from __future__ import annotations

from functools import partial

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, pack
from native_cutedsl.primitives.memory import advance, load_global, store_global
from native_cutedsl.ptx import larger, select
from native_ops_image.kernels.points import PointJob, is_within, locate, read_job
from native_ops_image.kernels.tables import only_if
from native_ops_image.kernels.windows import first_failures
from native_ops_image.spec import RECORD_BYTES, THREADS, CellsSpec


class Cells:
    def __init__(self, spec: CellsSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        grid: Int64,
        keys: Int64,
        order: Int64,
        records: Int64,
        starts: Int64,
        cells: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        """`cells` counts those of all samples, and is the key of a point that has none."""
        job = read_job((grid, grid, grid), sizes)
        threads = self.threads(job, cells)
        self.group(job, keys, order, records, starts, cells).launch(
            grid=(cute.ceil_div(threads, THREADS), 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    def threads(self, job: PointJob, cells: Int32) -> Int32:
        return larger(job.sizes.points, cells + 1) if self.spec.is_sorted else job.sizes.points

    @cute.kernel
    def group(
        self, job: PointJob, keys: Int64, order: Int64, records: Int64, starts: Int64, cells: Int32
    ) -> None:
        self.write(job, keys, order, records, starts, cells)

    def write(
        self, job: PointJob, keys: Int64, order: Int64, records: Int64, starts: Int64, cells: Int32
    ) -> None:
        number = block.index() * THREADS + block.thread()
        is_point = number < job.sizes.points
        if self.spec.is_sorted:
            only_if(is_point, partial(self.write_record, job, order, records, number))
            only_if(number <= cells, partial(_write_start, job, keys, starts, number))
        else:
            only_if(is_point, partial(self.write_key, job, keys, cells, number))

    def write_key(self, job: PointJob, keys: Int64, cells: Int32, number: Int32) -> None:
        point, across = locate(job, number, self.spec.dtype, True), job.sizes.width + 1
        x, y = point.x.low + 1, point.y.low + 1
        has_cell = is_within(x, across) & is_within(y, job.sizes.height + 1)
        key = select(has_cell, point.sample * job.cells.size + y * across + x, cells)
        store_global(advance(keys, number, Int32(4)), [key])

    def write_record(self, job: PointJob, order: Int64, records: Int64, place: Int32) -> None:
        number = get(load_global, advance(order, place, Int32(8)), Int32)  # the low word
        point = locate(job, number, self.spec.dtype, True)
        fractions = pack([point.x.weights[1], point.y.weights[1]], "float32")
        store_global(advance(records, place, Int32(RECORD_BYTES)), [point.number, *fractions, 0])


def _write_start(job: PointJob, keys: Int64, starts: Int64, cell: Int32) -> None:
    def is_earlier(place: Int32) -> bool:
        address = advance(keys, place, Int32(4))
        return get(load_global, address, Int32, place < job.sizes.points) < cell

    store_global(
        advance(starts, cell, Int32(4)), first_failures(Int32(0), job.sizes.points, is_earlier)
    )
