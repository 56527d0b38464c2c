"""Which of several equal elements a stable sort puts at a rank: the nth, in order of index."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from cutlass import Boolean, Int32, cute

from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import load_shared, shared_base, store_shared
from native_cutedsl.ptx import count_if, divide, popcount, select, smaller

Matches = Callable[[Int32, Boolean], Boolean]
"""`matches(index, exists)`"""

_WALKED = 8 * warp.SIZE


@cute.jit
def find_nth(
    matches: Matches, start: Int32, length: Int32, end: Int32, nth: Int32, warps: Int32, own: Int32
) -> Int32:
    """The index of the `nth` match, for the first warp of a team of `warps`. It lies below `end`.

    The warps narrow the range down by each counting a part of it, and then the first warp walks
    what is left. All the block's teams make this call together, with the same `length`.
    """
    while (length > _WALKED) & (warps > 1):
        length = divide(length - 1, warps * warp.SIZE)[0] * warp.SIZE + warp.SIZE
        mine = start + own * length
        chosen, nth = _choose(_count(matches, mine, smaller(mine + length, end)), nth, warps, own)
        start += chosen * length

    index, stop = Int32(0), select(own == 0, end, 0)
    while start < stop:
        here = start + warp.lane()
        found = matches(here, here < end)
        lanes = warp.ballot(found)
        if nth < popcount(lanes):
            is_nth = found & (popcount(lanes & warp.lanes_below()) == nth)
            index, stop = warp.reduce("max", select(is_nth, here, 0)), Int32(0)
        start, nth = start + warp.SIZE, nth - popcount(lanes)
    return index


def _count(matches: Matches, start: Int32, stop: Int32) -> Int32:
    def add(first: list[Int32], count: Int32) -> Int32:
        indices = [first[0] + k * warp.SIZE for k in range(16)]
        return reduce(count_if, [matches(index, index < stop) for index in indices], count)

    walk = Walk(start + warp.lane(), stop, Int32(16 * warp.SIZE))
    return warp.reduce("add", sweep(walk, add, Int32(0)))


def _choose(count: Int32, nth: Int32, warps: Int32, own: Int32) -> tuple[Int32, Int32]:
    """The warp whose part has the nth match, and which of its matches that is."""
    lane = warp.lane()
    block.sync()  # the slots may still be being read
    store_shared(shared_base() + 4 * block.warp_index(), [count], lane == 0)
    block.sync()
    slot = shared_base() + 4 * (block.warp_index() - own + lane)
    count = Int32(load_shared(slot, 4, lane < warps)[0])
    before = warp.scan(count)[0]
    chosen = smaller(popcount(warp.ballot(before + count <= nth)), warps - 1)
    return chosen, nth - warp.broadcast(before, chosen)
