"""One row of a call: where it lies, and how its winners are written."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives.memory import store_global
from native_cutedsl.primitives.order import Order
from native_cutedsl.primitives.ranks import RankedRow
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_ops_topk.cuda.kernels.base import Call


@cute.jit
def _offsets(call: Call, number: Int32) -> tuple[Int64, Int64]:
    source = Int64(number) * call.strides[0]
    target = Int64(number) * call.out_strides[0]
    if call.sizes[0] != call.rows:  # most batches have one axis, and skip the divisions
        rest, first = ptx.divide(number, call.sizes[0])
        third, second = ptx.divide(rest, call.sizes[1])
        source = _dot([first, second, third], call.strides)
        target = _dot([first, second, third], call.out_strides)
    return source, target


def _dot(coordinates: list[Int32], strides: tuple[Int64, ...]) -> Int64:
    return sum(Int64(c) * stride for c, stride in zip(coordinates, strides, strict=True))


@dataclass(frozen=True)
class CallRow(RankedRow):
    call: Call
    out_offset: Int64

    @staticmethod
    def numbered(call: Call, number: Int32, order: Order, strided: bool) -> "CallRow":
        source, target = _offsets(call, number)
        row = RowWalk.at(call.x + source, call.n, order.dtype, call.stride if strided else None)
        # The last group may end beyond the row, and its last index needs room in a key too.
        ranked = RankedRow.of(row, order.largest, VECTOR_BYTES << call.group_log)
        return CallRow(**vars(ranked), call=call, out_offset=target)

    def groups(self) -> Int32:
        return (self.vectors + (1 << self.call.group_log) - 1) >> self.call.group_log

    def write_ranked(self, rank: Int32, rank_key: Uint64, where: Boolean) -> None:
        self.write(rank, *self.key_and_index(rank_key), where)

    def write(self, rank: Int32, key: Uint32, index: Int32, where: Boolean) -> None:
        """Store an output pair."""
        call, bits = self.call, self.bits(key, index, where)
        offset = self.out_offset + Int64(rank) * call.out_stride
        store_global(call.values + offset * self.itemsize, [bits], where, self.itemsize)
        store_global(call.indices + offset * 8, [index, 0], where)
