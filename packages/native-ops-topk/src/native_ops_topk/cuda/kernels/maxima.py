"""The one pass over a long row: the best key of each group of contiguous vectors."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.memory import store_global
from native_cutedsl.primitives.order import Order
from native_ops_topk.cuda.kernels.base import Call
from native_ops_topk.cuda.kernels.row import CallRow
from native_ops_topk.cuda.spec import MAXIMA_LOADS, MAXIMA_THREADS


def tile_vectors(call: Call) -> Int32:
    return MAXIMA_LOADS * ptx.larger(1 << call.group_log, warp.SIZE)


@cute.jit
def store_tile_maxima(row: CallRow, first: Int32, store: Callable[..., None], address: Any) -> None:
    """A warp reduces the `tile_vectors` from `first`, and stores group g's key at `address + 4 g`.

    Each of its loads covers several small groups, or walks along a large one.
    """
    order, group_log = row.order, row.call.group_log
    size = 1 << group_log
    step = ptx.larger(size, warp.SIZE)
    vectors = [first + load * step + warp.lane() for load in range(MAXIMA_LOADS)]
    best = _best_of_each(row, vectors)
    for offset in range(warp.SIZE, size, warp.SIZE):
        more = _best_of_each(row, [vector + offset for vector in vectors])
        best = [order.better(best[i], more[i]) for i in range(MAXIMA_LOADS)]
    distance = ptx.smaller(size, warp.SIZE) >> 1
    while distance > 0:
        best = [order.better(value, warp.exchange(value, distance)) for value in best]
        distance >>= 1
    leads = (warp.lane() & (size - 1)) == 0
    _store_each(row, vectors, best, leads, store, address)


def _best_of_each(row: CallRow, vectors: list[Int32]) -> list[Any]:
    loaded = [row.load_vector(vector) for vector in vectors]
    return [row.best(words) for words in loaded]


def _best_of_pair(row: CallRow, vector: Int32) -> Any:
    return row.best(row.load_vector(vector) + row.load_vector(vector + 1))


def _store_each(
    row: CallRow, vectors: list[Int32], best: list[Any], leads: Any, store: Any, address: Any
) -> None:
    for vector, value in zip(vectors, best, strict=True):
        at = address + 4 * (vector >> row.call.group_log)
        store(at, [row.order.key(value)], leads & (vector < row.vectors))


class GridMaxima:
    """The pass as a launch of its own, which leaves each row's maxima in its scratch."""

    def __init__(self, order: Order, strided: bool, overlap: bool) -> None:
        self.order, self.strided, self.overlap = order, strided, overlap

    def launch(self, call: Call, stream: CUstream) -> None:
        kernel = self.across_rows if self.strided else self.along_rows
        blocks = call.blocks if self.strided else call.rows * call.blocks
        kernel(call).launch(
            grid=[blocks, 1, 1],
            block=[MAXIMA_THREADS, 1, 1],
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
            stream=stream,
        )

    @cute.kernel
    def along_rows(self, call: Call) -> None:
        block.follow_previous_launch(self.overlap, is_followed=True)
        number, part = ptx.divide(block.index(), call.blocks)
        row = CallRow.numbered(call, number, self.order, strided=False)
        first = (part * (MAXIMA_THREADS // warp.SIZE) + block.warp_index()) * tile_vectors(call)
        if first < row.vectors:
            store_tile_maxima(row, first, store_global, call.scratch + Int64(number) * call.pitch)

    @cute.kernel
    def across_rows(self, call: Call) -> None:
        """A thread reduces one group, and its neighbours the same group of the next rows."""
        block.follow_previous_launch(self.overlap, is_followed=True)
        group, number = ptx.divide(block.index() * MAXIMA_THREADS + block.thread(), call.rows)
        row = CallRow.numbered(call, number, self.order, strided=True)
        if group < row.groups():
            first = group << call.group_log
            best = _best_of_pair(row, first)  # these groups are at least two vectors
            for vector in range(first + 2, first + (1 << call.group_log), 2):
                best = self.order.better(best, _best_of_pair(row, vector))
            address = call.scratch + Int64(number) * call.pitch + 4 * group
            store_global(address, [self.order.key(best)])
