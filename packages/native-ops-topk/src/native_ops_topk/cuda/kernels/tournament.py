"""Long rows of int64, whose keys no other kernel holds: the small steps between three sorts.

The k best groups of a row hold its k best elements. So only the groups' maxima are sorted, and then
the elements of the k winners. The winners are first put back in the order of the row, so that a
stable sort of their elements breaks ties as one of the whole row would.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, locate, sweep, when
from native_cutedsl.primitives.memory import load_global, load_input, store_global, wide
from native_cutedsl.primitives.sizes import LEVELS, WIDE, Level
from native_cutedsl.ptx import divide, larger, select, smaller
from native_ops_topk.cuda.spec import Heats, TournamentSpec

_THREADS, _UNROLL = 128, 8
_LOWEST = -(2**63)


class Round(NamedTuple):
    source: Any
    winners: Any
    """For each row, the numbers of its k best groups, in rising order."""
    target: Any
    heats: Heats
    levels: tuple[Level, ...]


class Tournament:
    def __init__(self, spec: TournamentSpec) -> None:
        self.step = getattr(self, spec.step)

    @cute.jit
    def __call__(
        self,
        source: Int64,
        winners: Int64,
        target: Int64,
        count: Int32,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        """A thread makes each of the `count` results that a row has in this step."""
        heats, *levels = read_records(sizes, [Heats, *[Level] * LEVELS], (*WIDE, "flip"))
        self.play(Round(source, winners, target, heats, tuple(levels)), count).launch(
            grid=(cute.ceil_div(heats.rows * count, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def play(self, job: Round, count: Int32) -> None:
        number = block.index() * _THREADS + block.thread()
        when(number < job.heats.rows * count, partial(self.take_step, job, count, number), ())

    def take_step(self, job: Round, count: Int32, number: Int32, nothing: Fields) -> Fields:
        by_rows = job.heats.is_interleaved != 0  # neighbouring threads read neighbouring memory
        outer, inner = divide(number, select(by_rows, job.heats.rows, count))
        row, position = select(by_rows, inner, outer), select(by_rows, outer, inner)
        self.step(job, row, position, job.target + 8 * wide(row * count + position))
        return nothing

    def find_maxima(self, job: Round, row: Int32, group: Int32, target: Int64) -> None:
        heats, start = job.heats, job.source + locate(job.levels, row)[0]
        stop = smaller((group + 1) * heats.size, heats.length)

        def visit(firsts: list[Int32], best: Int64) -> Int64:
            indices = [firsts[0] + k for k in range(_UNROLL)]
            return reduce(larger, [self.key(job, start, i, i < stop) for i in indices], best)

        best = sweep(Walk(group * heats.size, stop, Int32(_UNROLL)), visit, Int64(_LOWEST))
        put(store_global, target, [best ^ heats.flip], "int64")

    def collect(self, job: Round, row: Int32, position: Int32, target: Int64) -> None:
        """What the last group lacks is the worst value, and comes after every true element."""
        index, start = self.index_of(job, row, position), job.source + locate(job.levels, row)[0]
        key = self.key(job, start, index, index < job.heats.length)
        put(store_global, target, [key ^ job.heats.flip], "int64")

    def renumber(self, job: Round, row: Int32, rank: Int32, _: Int64) -> None:
        """The last sort has given positions among the winners' elements."""
        address = job.target + 8 * (locate(job.levels, row)[1] + wide(rank) * job.heats.out_stride)
        index = self.index_of(job, row, get(load_global, address, Int32))
        put(store_global, address, [index], "int64")

    def index_of(self, job: Round, row: Int32, position: Int32) -> Int32:
        winner, offset = divide(position, job.heats.size)
        group = get(load_global, job.winners + 8 * wide(row * job.heats.k + winner), Int32)
        return group * job.heats.size + offset

    def key(self, job: Round, start: Int64, index: Int32, exists: Boolean) -> Int64:
        """The larger key is the better element."""
        element = get(load_input, start + wide(index) * job.heats.stride, Int64, exists)
        return select(exists, element ^ job.heats.flip, _LOWEST)
