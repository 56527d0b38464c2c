"""A gather, or a plain scatter, along the table's last dim: the row lies in shared memory.

Elements chosen at random cost the L1 cache a cycle each, and a scatter would write part of a sector
for each. Shared memory takes a warp's in a few cycles. Rows that have the same indices, as in
`x[:, i]`, go to one block together, which then loads and checks each index once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import (
    Words,
    advance,
    await_copies,
    load_input,
    load_shared,
    shared_base,
    start_cached_copy,
    start_copy,
    store_global,
    store_shared,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level
from native_cutedsl.ptx import select, smaller
from native_ops_index.kernels.nest import addresses, in_range, load_index, positions
from native_ops_index.spec import (
    STAGED_DEPTH,
    STAGED_UNROLL,
    IndexedDim,
    Loop,
    StagedRows,
    StagedSpec,
)


class StagedJob(NamedTuple):
    source: Any
    target: Any
    """The table before and after a scatter. They have one layout, and may be one tensor."""
    dense: Any
    index: Any
    rows: StagedRows
    dim: IndexedDim
    pieces: Level
    """Of one row."""
    loops: tuple[Loop, ...]


class Group(NamedTuple):
    rows: Int32
    table_offset: Int64
    dense: Int64
    index: Int64


class Staged:
    def __init__(self, spec: StagedSpec) -> None:
        self.spec, self.itemsize, self.piece_bytes = spec, spec.itemsize, spec.piece_bytes

    @cute.jit
    def __call__(
        self,
        source: Int64,
        target: Int64,
        dense: Int64,
        index: Int64,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        records = [StagedRows, IndexedDim, Level, *[Loop] * STAGED_DEPTH]
        rows, dim, pieces, *loops = read_records(sizes, records)
        self.move(StagedJob(source, target, dense, index, rows, dim, pieces, tuple(loops))).launch(
            grid=(rows.blocks, 1, 1),
            block=(rows.threads, 1, 1),
            max_number_threads=(1024, 1, 1),
            smem=rows.group * dim.size * self.itemsize,
            stream=stream,
        )

    @cute.kernel
    def move(self, job: StagedJob) -> None:
        self.move_group(job)

    def move_group(self, job: StagedJob) -> None:
        sizes, first_row = job.rows, positions(job.loops, block.index())[0] * job.rows.group
        starts = addresses(job.loops, block.index(), [Int64(0), job.dense, job.index])
        group = Group(smaller(sizes.rows - first_row, sizes.group), *starts)

        self.each_piece(job, group, lambda shared, offset: self.stage(shared, job.source + offset))
        await_copies()
        block.sync()
        tiles = Walk(block.thread(), sizes.count, STAGED_UNROLL * sizes.threads)
        sweep(tiles, lambda first, _: self.move_tile(job, group, first[0]), ())
        if self.spec.writes_table:
            block.sync()
            self.each_piece(job, group, lambda shared, at: self.flush(shared, job.target + at))

    def each_piece(
        self, job: StagedJob, group: Group, copy: Callable[[Int32, Int64], None]
    ) -> None:
        """Call `copy` with each piece's address in shared memory and its offset in the table."""

        def visit(numbers: list[Int32], nothing: Fields) -> Fields:
            row, piece = split_by(job.pieces, numbers[0])
            offset = advance(group.table_offset, row, job.rows.table_pitch)
            shared = shared_base() + numbers[0] * self.piece_bytes
            copy(shared, advance(offset, piece, Int32(self.piece_bytes)))
            return nothing

        sweep(Walk(block.thread(), group.rows * job.pieces.size, job.rows.threads), visit, ())

    def stage(self, shared: Int32, address: Int64) -> None:
        if self.piece_bytes == VECTOR_BYTES:
            start_copy(shared, address)
        else:
            start_cached_copy(shared, address, size=self.piece_bytes)

    def flush(self, shared: Int32, address: Int64) -> None:
        store_global(address, load_shared(shared, self.piece_bytes))

    def move_tile(self, job: StagedJob, group: Group, first: Int32) -> Fields:
        """Move a few elements of each row."""
        sizes, itemsize = job.rows, self.itemsize
        numbers = [first + k * sizes.threads for k in range(STAGED_UNROLL)]
        exist = [number < sizes.count for number in numbers]
        indices = [
            load_index(advance(group.index, number, sizes.index_step), self.spec.index_dtype, where)
            for number, where in zip(numbers, exist, strict=True)
        ]
        slots = [shared_base() + itemsize * position for position in in_range(indices, job.dim)]
        in_first_row = [advance(group.dense, number, sizes.dense_step) for number in numbers]

        def move_row(rows: list[Int32], nothing: Fields) -> Fields:
            shared = [slot + rows[0] * (job.dim.size * itemsize) for slot in slots]
            dense = [advance(address, rows[0], sizes.dense_pitch) for address in in_first_row]
            if self.spec.writes_table:
                elements = [self.value(job, *pair) for pair in zip(dense, exist, strict=True)]
                store, targets = store_shared, shared
            else:
                elements = [load_shared(address, itemsize) for address in shared]
                store, targets = store_global, dense
            for target, element, where in zip(targets, elements, exist, strict=True):
                store(target, element, where, itemsize)
            return nothing

        return sweep(Walk(Int32(0), group.rows, Int32(1)), move_row, ())

    def value(self, job: StagedJob, address: Int64, exists: Any) -> Words:
        has_dense, fill = job.dense != 0, (job.rows.fill_low, job.rows.fill_high)
        words = load_input(address, self.itemsize, exists & has_dense)
        return [select(has_dense, word, other) for word, other in zip(words, fill, strict=False)]
