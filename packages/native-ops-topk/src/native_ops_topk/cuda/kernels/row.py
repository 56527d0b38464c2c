"""One row of a call: where it lies, and how its winners are written."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives.memory import store_global, wide
from native_cutedsl.primitives.order import Order
from native_cutedsl.primitives.ranks import RankedRow
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_ops_topk.cuda.kernels.base import Job


@cute.jit
def _offsets(job: Job, number: Int32) -> tuple[Int64, Int64]:
    source = Int64(number) * job.strides[0]
    target = Int64(number) * job.out_strides[0]
    if job.sizes[0] != job.rows:  # most batches have one axis, and skip the divisions
        rest, first = ptx.divide(number, job.sizes[0])
        third, second = ptx.divide(rest, job.sizes[1])
        source = _dot([first, second, third], job.strides)
        target = _dot([first, second, third], job.out_strides)
    return source, target


def _dot(coordinates: list[Int32], strides: tuple[Int64, ...]) -> Int64:
    return sum(Int64(c) * stride for c, stride in zip(coordinates, strides, strict=True))


@dataclass(frozen=True)
class JobRow(RankedRow):
    job: Job
    out_offset: Int64

    @staticmethod
    def numbered(job: Job, number: Int32, order: Order, strided: bool) -> "JobRow":
        source, target = _offsets(job, number)
        row = RowWalk.at(job.x + source, job.n, order.dtype, job.stride if strided else None)
        # Groups come in fours. They may end beyond the row, and their indices need room in a key.
        ranked = RankedRow.of(row, order.largest, 4 * VECTOR_BYTES << job.group_bits)
        return JobRow(**vars(ranked), job=job, out_offset=target)

    def groups(self) -> Int32:
        return (self.vectors + (1 << self.job.group_bits) - 1) >> self.job.group_bits

    def write_ranked(self, rank: Int32, rank_key: Uint64, where: Boolean) -> None:
        self.write(rank, *self.key_and_index(rank_key), where)

    def write(self, rank: Int32, key: Uint32, index: Int32, where: Boolean) -> None:
        """Store an output pair."""
        job, bits = self.job, self.bits(key, index, where)
        for base, words, size in (job.values, [bits], self.itemsize), (job.indices, [index, 0], 8):
            first, stride = base + self.out_offset * size, job.out_stride * size
            store_global(first + wide(rank) * stride, words, where, size)
