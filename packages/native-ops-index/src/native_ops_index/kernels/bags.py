"""`embedding_bag`: a thread adds up one piece of each of a bag's rows, in the indices' order."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.bounds import checked, fail_if
from native_cutedsl.primitives.elements import put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import Where, advance, load_input, store_global
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import count_if, larger, select
from native_ops_index.kernels.nest import OUT_OF_RANGE, load_index
from native_ops_index.spec import THREADS, BagSizes, BagsSpec

_UNROLL = 8  # a few long bags leave the GPU waiting for each step's loads
_BAD_OFFSETS = "offsets must not decrease, nor pass the end of the indices"


class BagJob(NamedTuple):
    table: Any
    indices: Any
    offsets: Any
    weights: Any
    output: Any
    bag_numbers: Any
    bag_sizes: Any
    """This and `bag_numbers` are the results that the gradient needs."""
    sizes: BagSizes
    pieces: Level


class Bags:
    def __init__(self, spec: BagsSpec) -> None:
        self.dtype, self.index_dtype, self.piece_bytes = (
            spec.dtype,
            spec.index_dtype,
            spec.piece_bytes,
        )
        self.width = spec.piece_bytes // ITEMSIZE[spec.dtype]

    @cute.jit
    def __call__(
        self,
        table: Int64,
        indices: Int64,
        offsets: Int64,
        weights: Int64,
        output: Int64,
        bag_numbers: Int64,
        bag_sizes: Int64,
        records: Int64,
        stream: CUstream,
    ) -> None:
        sizes, pieces = read_records(records, [BagSizes, Level])
        job = BagJob(
            table, indices, offsets, weights, output, bag_numbers, bag_sizes, sizes, pieces
        )
        self.add(job).launch(
            grid=(cute.ceil_div(sizes.bags * pieces.size, THREADS), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def add(self, job: BagJob) -> None:
        number = block.index() * THREADS + block.thread()
        when(number < job.sizes.bags * job.pieces.size, partial(self.add_bag, job, number), ())

    def add_bag(self, job: BagJob, number: Int32, nothing: Fields) -> Fields:
        sizes, (bag, piece) = job.sizes, split_by(job.pieces, number)
        start, stop = self.bounds(job, bag)
        column = advance(job.table, piece, Int32(self.piece_bytes))
        state = [Float32(0)] * self.width, Int32(0)
        step = partial(self.add_rows, job, column, stop)
        totals, count = sweep(Walk(start, stop, Int32(_UNROLL)), step, state)

        def divide(totals: list[Float32]) -> list[Float32]:
            return [total / Float32(larger(count, Int32(1))) for total in totals]

        def name_bag(positions: list[Int32], nothing: Fields) -> Fields:
            self.put_integer(job.bag_numbers, positions[0], bag)
            return nothing

        target = advance(job.output, number, Int32(self.piece_bytes))
        put(store_global, target, when(sizes.is_mean != 0, divide, totals), self.dtype)
        self.put_integer(job.bag_sizes, bag, count, piece == 0)
        self.put_integer(
            job.bag_sizes, sizes.bags, Int32(0), (number == 0) & (sizes.offsets > sizes.bags)
        )
        return sweep(Walk(start + piece, stop, job.pieces.size), name_bag, nothing)

    def bounds(self, job: BagJob, bag: Int32) -> tuple[Int32, Int32]:
        """As in aten, the first bag starts with the indices and the last ends with them."""
        is_inner, count = bag + 1 < job.sizes.bags, Int64(job.sizes.indices)
        start = Int64(self.get_integer(job.offsets, bag, bag > 0))
        stop = select(is_inner, Int64(self.get_integer(job.offsets, bag + 1, is_inner)), count)
        fail_if((start < 0) | (stop < start) | (stop > count), _BAD_OFFSETS)
        return Int32(start), Int32(stop)

    def add_rows(
        self, job: BagJob, column: Int64, stop: Int32, firsts: list[Int32], state: Any
    ) -> Any:
        (totals, count), positions = state, [firsts[0] + k for k in range(_UNROLL)]
        exist = [position < stop for position in positions]
        indices = list(map(partial(self.get_integer, job.indices), positions, exist))
        weights = list(map(partial(self.weight, job), positions, exist))
        rows = checked(indices, job.sizes.rows, OUT_OF_RANGE)
        kept = [
            (row != job.sizes.padding) & exists for row, exists in zip(rows, exist, strict=True)
        ]
        pieces = [
            load_input(advance(column, row, job.sizes.row_stride), self.piece_bytes, is_kept)
            for row, is_kept in zip(rows, kept, strict=True)
        ]
        for piece, weight, is_kept in zip(pieces, weights, kept, strict=True):
            terms = zip(unpack(piece, self.dtype, self.width), totals, strict=True)
            totals = [cute.math.fma(weight, value, total) for value, total in terms]
            count = count_if(count, is_kept)
        return totals, count

    def weight(self, job: BagJob, position: Int32, exists: Boolean) -> Float32:
        address, is_given = (
            advance(job.weights, position, job.sizes.weight_stride),
            job.weights != 0,
        )
        words = load_input(address, ITEMSIZE[self.dtype], exists & is_given)
        return select(is_given, unpack(words, self.dtype, 1)[0], 1.0)

    def get_integer(self, start: Int64, number: Int32, where: Boolean) -> Any:
        address = advance(start, number, Int32(ITEMSIZE[self.index_dtype]))
        return load_index(address, self.index_dtype, where)

    def put_integer(self, start: Int64, number: Int32, value: Int32, where: Where = None) -> None:
        address = advance(start, number, Int32(ITEMSIZE[self.index_dtype]))
        put(store_global, address, [value], self.index_dtype, where)
