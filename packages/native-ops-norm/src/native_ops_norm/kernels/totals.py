"""Add the partial sums of a weight's and a bias's gradients, in an order that the sizes fix."""

from __future__ import annotations

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.joins import Fields, Slots, tree
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import load_global, shared_base, store_global, wide
from native_cutedsl.ptx import select
from native_ops_norm.kernels.fold import SUM
from native_ops_norm.spec import TOTAL_THREADS, TotalGrid, TotalsSpec

_UNROLL = 8


class Totals:
    def __init__(self, spec: TotalsSpec) -> None:
        self.spec, self.joiner = spec, SUM.joiner(spec.planes)

    @cute.jit
    def __call__(
        self, partials: Int64, weight: Int64, bias: Int64, table: Int64, stream: CUstream
    ) -> None:
        (grid,) = read_records(table, [TotalGrid])
        self.totals(partials, (weight, bias), grid).launch(
            grid=((grid.columns - 1 >> grid.lane_bits) + 1, 1, 1),
            block=(TOTAL_THREADS, 1, 1),
            min_blocks_per_mp=2,  # or the compiler delays loads, to save registers
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            smem=TOTAL_THREADS * self.joiner.nbytes,
            use_pdl=self.spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def totals(self, partials: Int64, results: tuple[Int64, Int64], grid: TotalGrid) -> None:
        block.follow_previous_launch(self.spec.overlap)
        lanes = Int32(1) << grid.lane_bits
        column = block.index() * lanes + (block.thread() & lanes - 1)
        sums = self.add_own(partials, grid, column)
        slots = Slots(shared_base(), TOTAL_THREADS)
        sums = self.joiner.over_slices([sums], lanes, TOTAL_THREADS, slots)[0]
        self.write(results, column, sums, (block.thread() < lanes) & (column < grid.columns))

    def add_own(self, partials: Int64, grid: TotalGrid, column: Int32) -> Fields:
        planes, slices = self.spec.planes, Int32(TOTAL_THREADS) >> grid.lane_bits

        def read(part: Int32) -> Fields:
            """Gives zeros past the last partial sum, so that all of a step's loads can be issued
            together."""
            starts = [wide(part * planes + plane) * wide(grid.columns) for plane in range(planes)]
            addresses = [partials + 4 * (start + wide(column)) for start in starts]
            return tuple(get(load_global, at, Float32, part < grid.parts) for at in addresses)

        def accumulate(positions: list[Int32], so_far: Fields) -> Fields:
            batch = [read(positions[0] + k * slices) for k in range(_UNROLL)]
            return self.joiner.add(so_far, tree(self.joiner.add, batch))

        stop = select(column < grid.columns, grid.parts, 0)
        walk = Walk(block.thread() >> grid.lane_bits, stop, _UNROLL * slices, 1)
        return sweep(walk, accumulate, self.joiner.empty())

    def write(
        self, results: tuple[Int64, Int64], column: Int32, sums: Fields, is_leader: bool
    ) -> None:
        dtype = self.spec.dtype
        for base, total in zip(results, sums, strict=False):
            where = is_leader & (base != 0)
            put(store_global, base + wide(column) * ITEMSIZE[dtype], [total], dtype, where)
