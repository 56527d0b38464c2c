"""A thread makes a few pieces of one pixel's channels, from taps that it loads itself.

Channels-last tensors move as vectors. In other layouts a piece is one element, and neighbouring
threads have neighbouring pixels. A sum has the same bits as in the planes kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.loops import State, split_by, sweep
from native_cutedsl.primitives.memory import store_global
from native_cutedsl.ptx import select, smaller
from native_ops_image.kernels.tables import (
    Row,
    Summation,
    Tensor,
    Tile,
    WindowJob,
    X,
    divided,
    for_each,
    load_pieces,
    moved,
    read_job,
    read_tap,
    write_tables,
    zeros,
)
from native_ops_image.spec import ADAPTIVE, KINDS, STRIDED, THREADS, PixelsSpec


class Item(NamedTuple):
    sample: Int32
    positions: list[Int32]
    rows: list[Row]
    """From the first dim to the last."""
    pieces: list[Int32]
    """One that does not exist repeats the last, so that no load needs a condition."""
    exist: list[Boolean]

    def starts(self, tensor: Tensor) -> list[Int64]:
        return tensor.pieces(tensor.pixel(self.sample), self.pieces)


class Pixels:
    def __init__(self, spec: PixelsSpec) -> None:
        self.spec, self.count = spec, spec.pieces * spec.width

    @cute.jit
    def __call__(
        self,
        source: Int64,
        target: Int64,
        indices: Int64,
        x_scale: Float32,
        y_scale: Float32,
        z_scale: Float32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        scales = x_scale, y_scale, z_scale
        job = read_job(self.spec.rank, (source, target, indices), scales, sizes)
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
        return (6 if self.spec.width == 1 else 5) - self.spec.rank

    @cute.kernel
    def resample(self, job: WindowJob) -> None:
        self.make_tile(job)

    def make_tile(self, job: WindowJob) -> None:
        tile, combine = Tile.of_block(job), self.spec.combine
        if combine == "sum":
            write_tables(job, tile, KINDS)
        else:
            write_tables(job, tile, (STRIDED, ADAPTIVE), [combine == "chosen"])
        make = {"sum": self.add, "largest": self.find_largest, "chosen": self.add_chosen}[combine]
        unit_items = job.rows.size * job.columns.size * job.lanes.size
        count = (tile.stop_unit - tile.first_unit) * unit_items
        for_each(count, lambda number: make(job, self.locate(job, tile, number)))

    def locate(self, job: WindowJob, tile: Tile, number: Int32) -> Item:
        rest, lane = split_by(job.lanes, number)
        rest, column = split_by(job.columns, rest)
        unit, row = split_by(job.rows, rest)
        sample, group = split_by(job.groups, tile.first_unit + unit)
        count, last = self.spec.pieces, job.batch.pieces - 1
        pieces = [(group * count + k) * job.lanes.size + lane for k in range(count)]
        offsets = (column, row, Int32(0))[: self.spec.rank]
        return Item(
            sample,
            tile.positions(offsets[:2]),
            [Row.read(job, dim, offset) for dim, offset in enumerate(offsets)][::-1],
            [smaller(piece, last) for piece in pieces],
            [piece <= last for piece in pieces],
        )

    def load(self, addresses: Sequence[Int64], dtype: str = "") -> list[Any]:
        return load_pieces(addresses, dtype or self.spec.dtype, self.spec.width)

    def store(self, tensor: Tensor, item: Item, values: list[Any], dtype: str = "") -> None:
        addresses = tensor.pieces(tensor.pixel(item.sample, item.positions), item.pieces)
        for k, (address, exists) in enumerate(zip(addresses, item.exist, strict=True)):
            own = values[k * self.spec.width : (k + 1) * self.spec.width]
            put(store_global, address, own, dtype or self.spec.dtype, exists)

    def add(self, job: WindowJob, item: Item) -> None:
        move, start = partial(moved, job.source), zeros(job, self.count)
        *others, along_x = item.rows
        totals = Summation(move, self.load, start, self.spec.unroll).over(
            [along_x, *others], item.starts(job.source)
        )
        divisor = prod(row.divisor for row in others) * along_x.divisor
        self.store(job.target, item, divided(job, totals, divisor, self.spec.dtype))

    def find_largest(self, job: WindowJob, item: Item) -> None:
        """As in aten: the first of equal values wins, but the last of several NaNs."""

        def move(place: Any, dim: int, position: Int32) -> Any:
            addresses, index = place
            return moved(job.source, addresses, dim, position), _flat(job, index, dim, position)

        def compare(places: list[Any], state: Any) -> Any:
            best, where = state
            for values, index in [(self.load(addresses), index) for addresses, index in places]:
                wins = [(new > old) | (new != new) for new, old in zip(values, best, strict=True)]
                best = list(map(select, wins, values, best))
                where = list(map(select, wins, [index] * self.count, where))
            return best, where

        first = Int32(0)
        for row in item.rows:
            first = _flat(job, first, row.dim, read_tap(row.entries.start)[0])
        state = [Float32(float("-inf"))] * self.count, [first] * self.count
        place = item.starts(job.source), Int32(0)
        best, where = self.fold(item.rows, place, move, compare, state)
        self.store(job.target, item, best)
        self.store(job.indices, item, where, "int64")

    def add_chosen(self, job: WindowJob, item: Item) -> None:
        """In the order of aten's sum, and so with its bits."""
        tensors, own = (job.source, job.indices), Int32(0)
        for row in item.rows:
            own = _flat(job, own, row.dim, item.positions[row.dim])

        def move(place: Any, dim: int, position: Int32) -> Any:
            return [moved(*pair, dim, position) for pair in zip(tensors, place, strict=True)]

        def add(places: list[Any], totals: list[Float32]) -> list[Float32]:
            ((values, indices),) = places
            terms = zip(totals, self.load(values), self.load(indices, "int64"), strict=True)
            return [select(at == Int64(own), total + value, total) for total, value, at in terms]

        place, start = list(map(item.starts, tensors)), [Float32(0)] * self.count
        self.store(job.target, item, self.fold(item.rows, place, move, add, start))

    def fold(
        self,
        rows: Sequence[Row],
        place: Any,
        move: Callable[[Any, int, Int32], Any],
        visit: Callable[[list[Any], State], State],
        state: State,
    ) -> State:
        """Visit the place of every tap of the window, in the order of the dims."""
        row, *inner = rows

        def step(entries: list[Int32], state: State) -> State:
            places = [move(place, row.dim, read_tap(entry)[0]) for entry in entries]
            if row.dim == X:
                return visit(places, state)
            return self.fold(inner, places[0], move, visit, state)

        return sweep(row.entries._replace(unroll=1 if inner else self.spec.unroll), step, state)


def _flat(job: WindowJob, outer: Int32, dim: int, position: Int32) -> Int32:
    """One step towards a pixel's index in its plane of the input."""
    return outer * job.dims[dim].window.inputs + position
