"""The one pass over a long row: the best key of each group of contiguous vectors."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.memory import store_global
from native_cutedsl.primitives.order import Order
from native_ops_topk.cuda.kernels.base import Job
from native_ops_topk.cuda.kernels.row import JobRow
from native_ops_topk.cuda.spec import MAXIMA_THREADS, MAXIMA_UNROLL


def tile_vectors(job: Job) -> Int32:
    return MAXIMA_UNROLL * ptx.larger(1 << job.group_bits, warp.SIZE)


@cute.jit
def store_tile_maxima(row: JobRow, first: Int32, store: Callable[..., None], address: Any) -> None:
    """A warp reduces the `tile_vectors` from `first`, and stores group g's key at `address + 4 g`.

    Each of its loads covers several small groups, or walks along a large one.
    """
    order, group_bits = row.order, row.job.group_bits
    size = 1 << group_bits
    step = ptx.larger(size, warp.SIZE)
    vectors = [first + load * step + warp.lane() for load in range(MAXIMA_UNROLL)]
    best = _best_of_each(row, vectors)
    for offset in range(warp.SIZE, size, warp.SIZE):
        more = _best_of_each(row, [vector + offset for vector in vectors])
        best = [order.better(best[i], more[i]) for i in range(MAXIMA_UNROLL)]
    distance = ptx.smaller(size, warp.SIZE) >> 1
    while distance > 0:
        best = [order.better(value, warp.exchange(value, distance)) for value in best]
        distance >>= 1
    is_leader = (warp.lane() & (size - 1)) == 0
    _store_each(row, vectors, best, is_leader, store, address)


def _best_of_each(row: JobRow, vectors: list[Int32]) -> list[Any]:
    loaded = [row.load_vector(vector) for vector in vectors]
    return [row.best(words) for words in loaded]


def _best_of_pair(row: JobRow, vector: Int32) -> Any:
    return row.best(row.load_vector(vector) + row.load_vector(vector + 1))


def _store_each(
    row: JobRow, vectors: list[Int32], best: list[Any], is_leader: Any, store: Any, address: Any
) -> None:
    for vector, value in zip(vectors, best, strict=True):
        at = address + 4 * (vector >> row.job.group_bits)
        store(at, [row.order.key(value)], is_leader & (vector < row.vectors))


class GridMaxima:
    """The pass as a launch of its own, which leaves each row's maxima in its scratch."""

    def __init__(self, order: Order, strided: bool, overlap: bool) -> None:
        self.order, self.strided, self.overlap = order, strided, overlap

    def launch(self, job: Job, stream: CUstream) -> None:
        kernel = self.across_rows if self.strided else self.along_rows
        blocks = job.blocks if self.strided else job.rows * job.blocks
        kernel(job).launch(
            grid=[blocks, 1, 1],
            block=[MAXIMA_THREADS, 1, 1],
            min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
            stream=stream,
        )

    @cute.kernel
    def along_rows(self, job: Job) -> None:
        block.follow_previous_launch(self.overlap, is_followed=True)
        number, split = ptx.divide(block.index(), job.blocks)
        row = JobRow.numbered(job, number, self.order, strided=False)
        first = (split * (MAXIMA_THREADS // warp.SIZE) + block.warp_index()) * tile_vectors(job)
        if first < row.vectors:
            store_tile_maxima(row, first, store_global, job.scratch + Int64(number) * job.pitch)

    @cute.kernel
    def across_rows(self, job: Job) -> None:
        """A thread reduces one group, and its neighbours the same group of the next rows."""
        block.follow_previous_launch(self.overlap, is_followed=True)
        group, number = ptx.divide(block.index() * MAXIMA_THREADS + block.thread(), job.rows)
        row = JobRow.numbered(job, number, self.order, strided=True)
        if group < row.groups():
            first = group << job.group_bits
            best = _best_of_pair(row, first)  # these groups are at least two vectors
            for vector in range(first + 2, first + (1 << job.group_bits), 2):
                best = self.order.better(best, _best_of_pair(row, vector))
            address = job.scratch + Int64(number) * job.pitch + 4 * group
            store_global(address, [self.order.key(best)])
