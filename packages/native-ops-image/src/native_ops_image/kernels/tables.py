"""What the two kernels for windows share: a block's tile, its tables of taps, and sums over them.

A block first writes the taps of its tile into shared memory, and then uses them for many planes. So
the loops know nothing of the op, and a window's arithmetic is done once for each row and column.
Entry `k` of every row of a table lies together, so that neighbouring threads use different banks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import (
    advance,
    load_input,
    load_shared,
    shared_base,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import reinterpret, select, smaller
from native_ops_image.kernels.windows import DESCRIPTIONS, Describe, TabledDim
from native_ops_image.spec import ENTRY_BYTES, THREADS, WIDE, Batch, Lines, Strides, Table, Window

X, Y, Z = range(3)


class Tensor(NamedTuple):
    start: Any
    strides: Strides

    def step(self, dim: int) -> Int32:
        return (self.strides.x, self.strides.y, self.strides.z)[dim]

    def pixel(self, sample: Int32, positions: Sequence[Int32] = ()) -> Int64:
        address = self.start + wide(sample) * self.strides.sample
        for dim, position in enumerate(positions):
            address = advance(address, position, self.step(dim))
        return address

    def pieces(self, pixel: Int64, numbers: Sequence[Int32]) -> list[Int64]:
        return [advance(pixel, number, self.strides.channel) for number in numbers]


class WindowJob(NamedTuple):
    source: Tensor
    target: Tensor
    indices: Tensor
    batch: Batch
    dims: tuple[TabledDim, ...]
    tiles: tuple[Level, ...]
    table_rows: Level
    """Of all dims together."""
    groups: Level
    lanes: Level
    columns: Level
    rows: Level
    lines: Lines


def read_job(
    rank: int, starts: Sequence[Int64], scales: Sequence[Float32], sizes: Int64
) -> WindowJob:
    kinds = [Batch, *[Strides] * 3, *[Window] * 3, *[Table] * 3, *[Level] * 8, Lines]
    batch, *records = read_records(sizes, kinds, WIDE)
    strides, windows, tables, tiles = (records[k : k + 3] for k in range(0, 12, 3))
    dims = tuple(map(TabledDim, windows, tables, scales))[:rank]
    source, target, indices = map(Tensor, starts, strides)
    return WindowJob(source, target, indices, batch, dims, tuple(tiles[:rank]), *records[12:])


class Tile(NamedTuple):
    starts: list[Int32]
    first_unit: Int32
    stop_unit: Int32

    @staticmethod
    def of_block(job: WindowJob) -> Tile:
        """Blocks that run together have neighbouring tiles, and share their edges through L2."""
        rest, starts = block.index(), []
        for dim, tiles in zip(job.dims, job.tiles, strict=True):
            rest, tile = split_by(tiles, rest)
            starts.append(smaller(tile * dim.table.rows, dim.table.last_start))
        first = rest * job.batch.block_units
        return Tile(starts, first, smaller(first + job.batch.block_units, job.batch.units))

    def positions(self, offsets: Sequence[Int32]) -> list[Int32]:
        """A tile is one position deep."""
        pairs = zip(self.starts, offsets, strict=False)
        return [*(start + offset for start, offset in pairs), *self.starts[len(offsets) :]]


def for_each(count: Int32, visit: Callable[[Int32], None]) -> None:
    """The block's threads share out the numbers below `count`."""

    def step(numbers: list[Int32], nothing: Fields) -> Fields:
        visit(numbers[0])
        return nothing

    sweep(Walk(block.thread(), count, Int32(THREADS)), step, ())


def only_if(condition: Boolean, action: Callable[[], None]) -> None:
    def act(nothing: Fields) -> Fields:
        action()
        return nothing

    when(condition, act, ())


# Writing the tables


def write_tables(
    job: WindowJob,
    tile: Tile,
    kinds: Iterable[int],
    directions: Iterable[bool] = (False, True),
    place_column: Callable[[Int32], Int32] = lambda position: position,
) -> None:
    """Code is made only for these `kinds`, forward or transposed. The table along x holds what
    `place_column` makes of each position. Ends with a barrier."""

    def write(number: Int32) -> None:
        share, row = split_by(job.table_rows, number)
        is_column = row < job.dims[X].table.rows
        dim, start = job.dims[X], tile.starts[X]
        for later in zip(job.dims[1:], tile.starts[1:], strict=True):
            is_later = row >= dim.table.rows
            row = select(is_later, row - dim.table.rows, row)
            dim, start = _choose(is_later, later, (dim, start))

        def write_row(describe: Describe) -> None:
            taps, (header, pitch) = describe(dim, start + row), _header(dim.table, row)

            def write_tap(numbers: list[Int32], nothing: Fields) -> Fields:
                position, weight = taps.tap(numbers[0])
                entry = select(is_column, place_column(position), position), _word(weight)
                store_shared(header + (numbers[0] + 1) * pitch, entry)
                return nothing

            stop = header + (taps.number + 1) * pitch
            store_shared(header, [stop, _word(taps.divisor)], share == 0)
            sweep(Walk(share, Int32(taps.number), job.batch.table_shares), write_tap, ())

        def write_direction(is_transposed: bool) -> None:
            for kind in kinds:
                describe = DESCRIPTIONS[kind][is_transposed]
                only_if(dim.window.kind == kind, partial(write_row, describe))

        for each in directions:
            only_if(job.batch.is_transposed == int(each), partial(write_direction, each))

    for_each(job.table_rows.size * job.batch.table_shares, write)
    block.sync()


def _choose(condition: Boolean, first: Any, second: Any) -> Any:
    """`select`, for nested tuples."""
    if not isinstance(first, tuple):
        return select(condition, first, second)
    chosen = map(partial(_choose, condition), first, second)
    return type(first)(*chosen) if hasattr(first, "_fields") else tuple(chosen)


def _word(number: Any) -> Uint32:
    return reinterpret(Float32(number), Uint32)


def _header(table: Table, row: Int32) -> tuple[Int32, Int32]:
    """The address of a row's header, and the bytes from each of its entries to the next."""
    return shared_base() + table.offset + row * ENTRY_BYTES, table.rows * ENTRY_BYTES


# Reading them


class Row(NamedTuple):
    dim: int
    entries: Walk
    divisor: Float32

    @staticmethod
    def read(job: WindowJob, dim: int, row: Int32) -> Row:
        header, pitch = _header(job.dims[dim].table, row)
        stop, divisor = load_shared(header, ENTRY_BYTES)
        return Row(dim, Walk(header + pitch, Int32(stop), pitch), reinterpret(divisor, Float32))


def read_tap(entry: Int32) -> tuple[Int32, Float32]:
    position, weight = load_shared(entry, ENTRY_BYTES)
    return Int32(position), reinterpret(weight, Float32)


class Summation(NamedTuple):
    """A *place* is whatever `load` needs to find its values, and `move` takes one along a dim."""

    move: Callable[[Any, int, Int32], Any]
    load: Callable[[Any], list[Float32]]
    zeros: list[Float32]
    unroll: int

    def over(self, rows: Sequence[Row], place: Any) -> list[Float32]:
        """Each dim has a sum of its own, as in aten. Weights that add up to 1 then never take a
        value out of [0, 1], which the products of two dims' weights could."""
        row, *inner = rows

        def add(entries: list[Int32], totals: list[Float32]) -> list[Float32]:
            taps = list(map(read_tap, entries))
            places = [self.move(place, row.dim, position) for position, _ in taps]
            terms = [self.over(inner, at) if inner else self.load(at) for at in places]
            for (_, weight), values in zip(taps, terms, strict=True):
                totals = list(map(partial(cute.math.fma, weight), values, totals))
            return totals

        return sweep(row.entries._replace(unroll=1 if inner else self.unroll), add, self.zeros)


def load_pieces(addresses: Sequence[Int64], dtype: str, width: int) -> list[Any]:
    pieces = [load_input(address, width * ITEMSIZE[dtype]) for address in addresses]
    return [value for piece in pieces for value in unpack(piece, dtype, width)]


def zeros(job: WindowJob, count: int) -> list[Float32]:
    """What a sum starts from. Only -0 lets a copy keep the sign of a zero."""
    return [reinterpret(job.batch.is_copy << 31, Float32)] * count


def moved(tensor: Tensor, addresses: list[Int64], dim: int, position: Int32) -> list[Int64]:
    return [advance(address, position, tensor.step(dim)) for address in addresses]


def divided(job: WindowJob, totals: list[Float32], divisor: Float32, dtype: str) -> list[Float32]:
    """The mean of equal values is that value. In a half type, the rounding sees to that."""

    def divide(totals: list[Float32]) -> list[Float32]:
        if dtype == "float32":
            return [total / divisor for total in totals]
        reciprocal = 1.0 / divisor
        return [total * reciprocal for total in totals]

    return when(job.batch.divides != 0, divide, totals)
