"""Weighted sums in planes whose rows are contiguous: down the columns, and then along the rows.

In each round, a block sums along every dim but the last, which takes whole pieces of the source's
rows. That leaves *lines* of float32 in shared memory, with one row of the target and the source's
columns. It then sums along those. A thread has four planes throughout, which share its taps, and a
slot of shared memory holds one column of all four.
"""

from __future__ import annotations

from functools import partial
from math import prod

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import pack, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import (
    advance,
    load_shared,
    shared_base,
    store_global,
    store_shared,
    wide,
)
from native_cutedsl.ptx import join, larger, reinterpret, smaller, split
from native_ops_image.kernels.tables import (
    Row,
    Summation,
    Tile,
    WindowJob,
    X,
    Y,
    Z,
    divided,
    for_each,
    load_pieces,
    moved,
    only_if,
    read_job,
    write_tables,
    zeros,
)
from native_ops_image.kernels.windows import estimate
from native_ops_image.spec import KINDS, PLANES, SLOT_BYTES, THREADS, PlanesSpec, slot_of


class Planes:
    def __init__(self, spec: PlanesSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        source: Int64,
        target: Int64,
        unused: Int64,
        x_scale: Float32,
        y_scale: Float32,
        z_scale: Float32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        job = read_job(self.spec.rank, (source, target, unused), (x_scale, y_scale, z_scale), sizes)
        self.resample(job).launch(
            grid=(job.batch.blocks, 1, 1),
            block=(THREADS, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm(),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=job.batch.shared_bytes,
            stream=stream,
        )

    def blocks_per_sm(self) -> int:
        """With more, a thread would have too few registers."""
        words = self.spec.unroll * max(self.spec.width * ITEMSIZE[self.spec.dtype] // 4, 1)
        return (6 if words <= 4 else 5) - self.spec.rank

    @cute.kernel
    def resample(self, job: WindowJob) -> None:
        self.make_tile(job)

    def make_tile(self, job: WindowJob) -> None:
        tile, table = Tile.of_block(job), job.dims[X].table
        earliest = larger(estimate(table, tile.starts[X]) - table.before, Int32(0))
        origin = smaller(earliest & -self.spec.width, job.lines.last_origin)
        write_tables(job, tile, KINDS, place_column=lambda at: slot_of(at - origin) * SLOT_BYTES)

        def make_round(firsts: list[Int32], nothing: Fields) -> Fields:
            lines = smaller(job.lines.round_units, tile.stop_unit - firsts[0]) * job.rows.size
            for_each(lines * job.lanes.size, partial(self.add_down, job, tile, firsts[0], origin))
            block.sync()
            for_each((lines + 1 >> 1) * job.columns.size, partial(self.add_across, job, lines))
            block.sync()
            return nothing

        sweep(Walk(tile.first_unit, tile.stop_unit, job.lines.round_units), make_round, ())

    def add_down(
        self, job: WindowJob, tile: Tile, first_unit: Int32, origin: Int32, number: Int32
    ) -> None:
        """One piece of one line."""
        width, source = self.spec.width, job.source
        line, piece = split_by(job.lanes, number)
        unit, row = split_by(job.rows, line)
        sample, group = split_by(job.groups, first_unit + unit)
        rows = [Row.read(job, Y, row)]
        if self.spec.rank == 3:
            rows.insert(0, Row.read(job, Z, Int32(0)))

        # A plane that does not exist repeats the last, so that no load needs a condition.
        planes = [smaller(group * PLANES + k, job.batch.pieces - 1) for k in range(PLANES)]
        starts = source.pieces(source.pixel(sample, [origin + piece * width]), planes)
        start = zeros(job, PLANES * width)
        load = partial(load_pieces, dtype=self.spec.dtype, width=width)
        totals = Summation(partial(moved, source), load, start, self.spec.unroll)
        values, address = totals.over(rows, starts), _line_address(job, line)
        for k in range(width):
            slot = address + (slot_of(piece * width) + k) * SLOT_BYTES
            put(store_shared, slot, values[k::width], "float32")

        def describe_line() -> None:
            """Where it goes, how many of its planes exist, and its share of the divisor."""
            pixel = job.target.pixel(sample, tile.positions([Int32(0), row]))
            (target,) = job.target.pieces(pixel, planes[:1])
            divisor = pack([prod(each.divisor for each in rows)], "float32")
            store_shared(address, [*split(target), job.batch.pieces - planes[0], *divisor])

        only_if(piece == 0, describe_line)

    def add_across(self, job: WindowJob, lines: Int32, number: Int32) -> None:
        """One column of two lines of the target. An odd line out is paired with itself."""
        pair, column = split_by(job.columns, number)
        row, dtype = Row.read(job, X, column), self.spec.dtype
        starts = [_line_address(job, line) for line in (2 * pair, smaller(2 * pair + 1, lines - 1))]
        descriptions = [load_shared(start, SLOT_BYTES) for start in starts]

        def load(offset: Int32) -> list[Float32]:
            words = [word for start in starts for word in load_shared(start + offset, SLOT_BYTES)]
            return unpack(words, "float32", len(words))

        summation = Summation(lambda _, dim, offset: offset, load, zeros(job, 2 * PLANES), 2)
        sums = summation.over([row], None)
        for k, (low, high, planes, divisor) in enumerate(descriptions):
            own = sums[k * PLANES : (k + 1) * PLANES]
            totals = divided(job, own, reinterpret(divisor, Float32) * row.divisor, dtype)
            target = advance(Int64(join(low, high)), column, job.target.step(X))
            for plane, total in enumerate(totals):
                put(store_global, target, [total], dtype, Int32(planes) > plane if plane else None)
                target += wide(job.target.strides.channel)


def _line_address(job: WindowJob, line: Int32) -> Int32:
    return shared_base() + job.lines.offset + line * job.lines.pitch
