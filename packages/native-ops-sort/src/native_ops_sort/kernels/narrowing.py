"""Rows that fit shared memory: a team narrows the wanted key down there, a byte at a time.

Each round counts the keys that agree with what is known, by their next byte. It ends when one key
is left, or the bytes run out and those left are ties.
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
from native_cutedsl.sorting.spec import BINS, Layout
from native_cutedsl.sorting.teams import (
    Seat,
    launch_teams,
    load_element,
    mover,
    read_layout,
    seat_in,
    visit_places,
)
from native_ops_sort.kernels.ranks import Call, aim_at, write_found
from native_ops_sort.kernels.ties import find_nth
from native_ops_sort.spec import TEAM_BYTES, NarrowingSpec, Wanted

_FOUND = 4 * BINS
_NANS = _FOUND + 16
_EACH = BINS // warp.SIZE


class Known(NamedTuple):
    """The wanted key's bits under `mask`, and its rank among the keys that have them."""

    prefix: Key
    mask: Key
    rank: Int32


def _agrees(key: Key, known: Known) -> Boolean:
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
        layout, wanted = read_layout(table, Wanted)
        call = Call(source, values, indices, quantiles, Float32(q), wanted)
        launch_teams(self.narrowing(call, layout), layout, stream)

    @cute.kernel
    def narrowing(self, call: Call, layout: Layout) -> None:
        lanes, n = layout.teams.lanes, layout.rows.length
        seat = seat_in(call.source, layout, *divide(block.thread(), lanes))
        if seat.lane < warp.SIZE:
            self.clear(seat)
            store_shared(seat.room + _NANS, [0], seat.lane == 0)
        block.sync()
        self.stage(mover(call.source, layout), lanes, n)
        block.sync()
        nans = Int32(load_shared(seat.room + _NANS, 4)[0])
        for query in cutlass.range(call.wanted.queries, unroll=1):
            self.answer(call, seat, lanes, n, nans, query)

    def clear(self, seat: Seat) -> None:
        for at in range(0, 4 * _EACH, 16):
            store_shared(seat.room + 4 * _EACH * seat.lane + at, [0] * 4)

    def stage(self, seat: Seat, lanes: Int32, n: Int32) -> None:
        """The keys, padded to whole vectors with the last one."""
        dtype, row = self.dtype, seat.row

        def copy(places: list[Int32], inside: list[Boolean], nans: Int32) -> Int32:
            loads = [load_element(row, dtype, place, place < row.length) for place in places]
            for place, element, there in zip(places, loads, inside, strict=True):
                key = key_of(element, dtype)  # of zero, if nothing was loaded
                nans = count_if(nans, is_nan(key, dtype))
                key = select(place < n, key, last_key(dtype))
                store_shared(seat.room + TEAM_BYTES + place * self.key_bytes, words_of(key), there)
            return nans

        nans = visit_places(seat, lanes, n + 3 & -4, copy, Int32(0))
        if dtype in FLOATS:
            fetch_add_shared(seat.room + _NANS, nans, nans > 0)

    def answer(
        self, call: Call, seat: Seat, lanes: Int32, n: Int32, nans: Int32, query: Int32
    ) -> None:
        aim = aim_at(call, self.spec.goal, n, nans, query)
        leads = (seat.lane == 0) & (seat.row.length > 0)
        indices = [self.index_of(seat, lanes, n, self.narrow(seat, lanes, n, r)) for r in aim.ranks]
        found = [(load_element(seat.row, self.dtype, index, leads), index) for index in indices]
        write_found(call, self.dtype, seat.row, query, aim, found, leads)

    @cute.jit
    def narrow(self, seat: Seat, lanes: Int32, n: Int32, rank: Int32) -> Known:
        prefix = mask = self.key(0)
        shift = Int32(8 * ITEMSIZE[self.dtype] - 8)
        while shift >= 0:
            self.count(seat, lanes, n, Known(prefix, mask, rank), shift)
            block.sync()
            crowded = Boolean(False)
            if seat.lane < warp.SIZE:
                crowded = self.choose_bin(seat, rank) & (seat.row.length > 0)
            crowded = block.sync_any(crowded)
            digit, before = load_shared(seat.room + _FOUND, 8)
            prefix |= self.key(digit) << self.key(shift)
            mask |= self.key(BINS - 1) << self.key(shift)
            rank, shift = rank - Int32(before), select(crowded, shift - 8, -1)
        return Known(prefix, mask, rank)

    def count(self, seat: Seat, lanes: Int32, n: Int32, known: Known, shift: Int32) -> None:
        def add(offsets: list[Int32], nothing: Fields) -> Fields:
            loads = [load_shared(seat.room + TEAM_BYTES + at, 16) for at in offsets]
            for key in (key for words in loads for key in keys_in(words, self.dtype)):
                digit = Int32(key >> self.key(shift)) & BINS - 1
                increment_shared(seat.room + 4 * digit, _agrees(key, known))
            return nothing

        sweep(Walk(16 * seat.lane, n * self.key_bytes, 16 * lanes, 2), add, ())

    def choose_bin(self, seat: Seat, rank: Int32) -> Boolean:
        """By the team's first warp, which also clears the bins. True if it has several keys."""
        mine = seat.room + 4 * _EACH * seat.lane
        counts = [
            Int32(word) for at in range(0, 4 * _EACH, 16) for word in load_shared(mine + at, 16)
        ]
        self.clear(seat)
        starts, crowded = accumulate(counts, initial=warp.scan(sum(counts))[0]), Boolean(False)
        for k, (count, start) in enumerate(zip(counts, starts, strict=False)):
            here = Uint32(rank - start) < Uint32(count)
            store_shared(seat.room + _FOUND, [_EACH * seat.lane + k, start], here)
            crowded |= here & (count > 1)
        return crowded

    def index_of(self, seat: Seat, lanes: Int32, n: Int32, known: Known) -> Int32:
        def matches(index: Int32, exists: Boolean) -> Boolean:
            words = load_shared(
                seat.room + TEAM_BYTES + index * self.key_bytes, self.key_bytes, exists
            )
            return exists & _agrees(keys_in(words, self.dtype)[0], known)

        return find_nth(matches, Int32(0), n, n, known.rank, lanes >> 5, seat.lane >> 5)
