"""A team of warps finds each element's position in a stable order by one digit.

Each warp has a range of the elements, and takes 32 at a time, in order. It counts its digits, the
team scans the counts, and each warp then places its elements. The counters lie as [digit][warp], so
the scan is one over consecutive words. The number of warps is odd, which spreads each warp's
counters over all the banks.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from cutlass import Int32, Uint32, cute

from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.memory import (
    Where,
    increment_shared,
    load_shared,
    shared_base,
    store_shared,
)
from native_cutedsl.ptx import emit, popcount
from native_cutedsl.sorting.spec import BINS

_EACH = BINS // warp.SIZE  # counters for each thread


class Counters(NamedTuple):
    start: Int32
    warps: Int32
    own: Int32
    """This thread's warp, counted within its team."""


def counter(counters: Counters, digit: Int32, of_warp: Int32) -> Int32:
    return counters.start + 4 * of_warp + digit * (4 * counters.warps)


def clear(counters: Counters) -> None:
    """Zero this warp's counters."""
    for k in range(_EACH):
        store_shared(counter(counters, warp.lane() + k * warp.SIZE, counters.own), [0])
    warp.sync()


def count(counters: Counters, digit: Int32, where: Where = None) -> None:
    increment_shared(counter(counters, digit, counters.own), where)


def before_in_team(total: Int32, warps: Int32, own: Int32) -> Int32:
    """The sum of `total` over the team's earlier warps. Unless it has one, contains a barrier."""

    def exchange(_: Int32) -> Int32:
        store_shared(shared_base() + 4 * block.warp_index(), [total], warp.lane() == 0)
        block.sync()
        theirs = shared_base() + 4 * (block.warp_index() - own + warp.lane())
        return warp.reduce("add", Int32(load_shared(theirs, 4, warp.lane() < own)[0]))

    return when(warps > 1, exchange, Int32(0))


def scan(counters: Counters) -> None:
    """Between two barriers, turn each count into the first position of those elements."""
    mine = counters.start + 4 * _EACH * (counters.own * warp.SIZE + warp.lane())
    counts = [Int32(word) for at in range(0, 4 * _EACH, 16) for word in load_shared(mine + at, 16)]
    before, total = warp.scan(sum(counts))
    before += before_in_team(total, counters.warps, counters.own)
    starts = list(accumulate(counts[:-1], initial=before))
    for at in range(0, _EACH, 4):
        store_shared(mine + 4 * at, starts[at : at + 4])


def rank(counters: Counters, digit: Int32) -> Int32:
    """The sorted position of each of the warp's next 32 elements, one in each lane."""
    peers, address = _peers(digit), counter(counters, digit, counters.own)
    so_far = (Uint32(2) << Uint32(block.thread() & warp.SIZE - 1)) - 1  # the lanes up to this one
    end = Int32(load_shared(address, 4)[0]) + popcount(peers & so_far)
    warp.sync()
    store_shared(address, [end], peers <= so_far)  # by the last of them
    warp.sync()
    return end - 1


def _peers(digit: Int32) -> Uint32:
    """The lanes with the same digit. The `match` instruction is slower where digits differ.

    This is most of a pass, and it is bound by the logic unit. So the votes are inverted with a
    multiply-add.
    """
    votes = "".join(
        f"and.b32 v{bit}, $1, {1 << bit}; setp.ne.u32 p, v{bit}, 0; "
        f"vote.sync.ballot.b32 v{bit}, p, -1; @!p mad.lo.s32 v{bit}, v{bit}, $2, $2; "
        for bit in range(8)
    )
    together = "".join(f"lop3.b32 v0, v0, v{bit}, v{bit + 1}, 0x80; " for bit in (1, 3, 5))
    text = f"{{ .reg .pred p; .reg .b32 v<8>; {votes} {together} and.b32 $0, v0, v7; }}"
    minus_one = -Int32(cute.arch.grid_dim()[2])  # a constant would be made logic again
    return emit(text, [Uint32], digit, minus_one)[0]
