"""Short rows: a thread has one element, and its rank is how many of the row's come before it."""

from __future__ import annotations

from functools import reduce

from cutlass import Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.keys import Key, key_type, keys_in, last_key, words_of
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import load_shared, store_shared
from native_cutedsl.ptx import count_if
from native_cutedsl.sorting.coding import Outputs, coded, plain_code, write_result
from native_cutedsl.sorting.spec import CountedSpec, SortOptions, TeamGrid
from native_cutedsl.sorting.teams import (
    Member,
    copying_member,
    launch_teams,
    load_element,
    read_team_grid,
)


class Counted:
    """A team's shared memory holds its keys, padded to fours, and then its sorted elements."""

    def __init__(self, spec: CountedSpec) -> None:
        self.dtype, self.key_bytes = spec.dtype, key_type(spec.dtype).width // 8

    @cute.jit
    def __call__(
        self, source: Int64, values: Int64, indices: Int64, table: Int64, stream: CUstream
    ) -> None:
        grid, options = read_team_grid(table, SortOptions)
        outputs = Outputs(values, indices, grid.rows.out_stride, options)
        launch_teams(self.counted(source, grid, outputs), grid, stream)

    @cute.kernel
    def counted(self, source: Int64, grid: TeamGrid, outputs: Outputs) -> None:
        self.sort(copying_member(source, grid), grid.rows.length, outputs)

    def sort(self, member: Member, n: Int32, outputs: Outputs) -> None:
        dtype, index, padded = self.dtype, member.lane, n + 3 & -4
        exists = index < member.row.length
        element = load_element(member.row, dtype, index, exists)
        key = coded(element, dtype, plain_code(dtype, outputs.options))
        store_shared(member.smem + index * self.key_bytes, words_of(key))
        for position in n, n + 1, n + 2:
            padding = (index == 0) & (position < padded)
            store_shared(
                member.smem + position * self.key_bytes, words_of(last_key(dtype)), padding
            )
        block.sync()

        size, results = 2 * self.key_bytes, member.smem + padded * self.key_bytes
        rank = self.rank(member, key, padded)
        store_shared(results + rank * size, [*element, *[index] * len(element)])
        block.sync()
        words = load_shared(results + index * size, size)
        element, kept = words[: -(-ITEMSIZE[dtype] // 4)], exists & (index < outputs.options.keep)
        write_result(outputs, member.row, dtype, index, element, Int32(words[-1]), kept)

    def rank(self, member: Member, key: Key, padded: Int32) -> Int32:
        def compare_four(at: list[Int32], before: Int32) -> Int32:
            first = member.smem + at[0] * self.key_bytes
            loads = [load_shared(first + k, 16) for k in range(0, 4 * self.key_bytes, 16)]
            others = [other for words in loads for other in keys_in(words, self.dtype)]
            earlier = member.lane - at[0]
            ahead = [
                (other < key) | ((other == key) & (k < earlier)) for k, other in enumerate(others)
            ]
            return reduce(count_if, ahead, before)

        return sweep(Walk(Int32(0), padded, Int32(4)), compare_four, Int32(0))
