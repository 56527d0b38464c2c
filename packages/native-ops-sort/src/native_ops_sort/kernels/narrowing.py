"""Rows that fit shared memory: a team runs a radix select there, a byte at a time.

Each round counts the keys that match the known prefix, by their next byte. It ends when one key is
left, or the bytes run out and those left are ties.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, cute

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.keys import (
    Key,
    is_nan,
    key_of,
    key_type,
    keys_in,
    last_key,
    words_of,
)
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import (
    fetch_add_shared,
    increment_shared,
    load_shared,
    store_shared,
)
from native_cutedsl.ptx import count_if, divide, select
from native_cutedsl.sorting.spec import BINS, TeamGrid
from native_cutedsl.sorting.teams import (
    Member,
    copying_member,
    launch_teams,
    load_element,
    member_of,
    read_team_grid,
    visit_positions,
)
from native_ops_sort.kernels.ranks import Job, target_ranks, write_found
from native_ops_sort.kernels.ties import find_nth
from native_ops_sort.spec import TEAM_BYTES, NarrowingSpec, Request

_FOUND = 4 * BINS
_NANS = _FOUND + 16
_EACH = BINS // warp.SIZE


class KeyPrefix(NamedTuple):
    """The wanted key's bits under `mask`, and its rank among the keys that have them."""

    prefix: Key
    mask: Key
    rank: Int32


def _agrees(key: Key, known: KeyPrefix) -> Boolean:
    return (key ^ known.prefix) & known.mask == 0


class Narrowing:
    def __init__(self, spec: NarrowingSpec) -> None:
        self.spec, self.dtype, self.key = spec, spec.dtype, key_type(spec.dtype)
        self.key_bytes = self.key.width // 8

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        quantiles: Int64,
        q: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        grid, request = read_team_grid(table, Request)
        job = Job(source, values, indices, quantiles, Float32(q), request)
        launch_teams(self.narrowing(job, grid), grid, stream)

    @cute.kernel
    def narrowing(self, job: Job, grid: TeamGrid) -> None:
        lanes, n = grid.teams.lanes, grid.rows.length
        member = member_of(job.source, grid, *divide(block.thread(), lanes))
        if member.lane < warp.SIZE:
            self.clear(member)
            store_shared(member.smem + _NANS, [0], member.lane == 0)
        block.sync()
        self.stage(copying_member(job.source, grid), lanes, n)
        block.sync()
        nans = Int32(load_shared(member.smem + _NANS, 4)[0])
        for query in cutlass.range(job.request.queries, unroll=1):
            self.answer(job, member, lanes, n, nans, query)

    def clear(self, member: Member) -> None:
        for at in range(0, 4 * _EACH, 16):
            store_shared(member.smem + 4 * _EACH * member.lane + at, [0] * 4)

    def stage(self, member: Member, lanes: Int32, n: Int32) -> None:
        """Copy the row's keys to shared memory, padded to whole vectors with the largest key."""
        dtype, row = self.dtype, member.row

        def copy(positions: list[Int32], inside: list[Boolean], nans: Int32) -> Int32:
            loads = [
                load_element(row, dtype, position, position < row.length) for position in positions
            ]
            for position, element, there in zip(positions, loads, inside, strict=True):
                key = key_of(element, dtype)  # of zero, if nothing was loaded
                nans = count_if(nans, is_nan(key, dtype))
                key = select(position < n, key, last_key(dtype))
                store_shared(
                    member.smem + TEAM_BYTES + position * self.key_bytes, words_of(key), there
                )
            return nans

        nans = visit_positions(member, lanes, n + 3 & -4, copy, Int32(0))
        if dtype in FLOATS:
            fetch_add_shared(member.smem + _NANS, nans, nans > 0)

    def answer(
        self, job: Job, member: Member, lanes: Int32, n: Int32, nans: Int32, query: Int32
    ) -> None:
        targets = target_ranks(job, self.spec.mode, n, nans, query)
        is_leader = (member.lane == 0) & (member.row.length > 0)
        indices = [
            self.index_of(member, lanes, n, self.narrow(member, lanes, n, r)) for r in targets.ranks
        ]
        found = [
            (load_element(member.row, self.dtype, index, is_leader), index) for index in indices
        ]
        write_found(job, self.dtype, member.row, query, targets, found, is_leader)

    @cute.jit
    def narrow(self, member: Member, lanes: Int32, n: Int32, rank: Int32) -> KeyPrefix:
        prefix = mask = self.key(0)
        shift = Int32(8 * ITEMSIZE[self.dtype] - 8)
        while shift >= 0:
            self.count(member, lanes, n, KeyPrefix(prefix, mask, rank), shift)
            block.sync()
            crowded = Boolean(False)
            if member.lane < warp.SIZE:
                crowded = self.choose_bin(member, rank) & (member.row.length > 0)
            crowded = block.sync_any(crowded)
            digit, before = load_shared(member.smem + _FOUND, 8)
            prefix |= self.key(digit) << self.key(shift)
            mask |= self.key(BINS - 1) << self.key(shift)
            rank, shift = rank - Int32(before), select(crowded, shift - 8, -1)
        return KeyPrefix(prefix, mask, rank)

    def count(self, member: Member, lanes: Int32, n: Int32, known: KeyPrefix, shift: Int32) -> None:
        def add(offsets: list[Int32], nothing: Fields) -> Fields:
            loads = [load_shared(member.smem + TEAM_BYTES + at, 16) for at in offsets]
            for key in (key for words in loads for key in keys_in(words, self.dtype)):
                digit = Int32(key >> self.key(shift)) & BINS - 1
                increment_shared(member.smem + 4 * digit, _agrees(key, known))
            return nothing

        sweep(Walk(16 * member.lane, n * self.key_bytes, 16 * lanes, 2), add, ())

    def choose_bin(self, member: Member, rank: Int32) -> Boolean:
        """The team's first warp finds the bin of `rank`, and clears the bins. True if that bin has
        several keys."""
        mine = member.smem + 4 * _EACH * member.lane
        counts = [
            Int32(word) for at in range(0, 4 * _EACH, 16) for word in load_shared(mine + at, 16)
        ]
        self.clear(member)
        starts, crowded = accumulate(counts, initial=warp.scan(sum(counts))[0]), Boolean(False)
        for k, (count, start) in enumerate(zip(counts, starts, strict=False)):
            here = Uint32(rank - start) < Uint32(count)
            store_shared(member.smem + _FOUND, [_EACH * member.lane + k, start], here)
            crowded |= here & (count > 1)
        return crowded

    def index_of(self, member: Member, lanes: Int32, n: Int32, known: KeyPrefix) -> Int32:
        def matches(index: Int32, exists: Boolean) -> Boolean:
            words = load_shared(
                member.smem + TEAM_BYTES + index * self.key_bytes, self.key_bytes, exists
            )
            return exists & _agrees(keys_in(words, self.dtype)[0], known)

        return find_nth(matches, Int32(0), n, n, known.rank, lanes >> 5, member.lane >> 5)
