"""Collectives over a one-dimensional block. All of its threads must make each call together.

`scratch` is shared memory, `SCRATCH_BYTES` for each value. A barrier must pass before its reuse.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Boolean, Int32, cute

from native_cutedsl.primitives import warp
from native_cutedsl.primitives.elements import Number
from native_cutedsl.primitives.memory import load_shared, store_shared
from native_cutedsl.ptx import emit, select

SCRATCH_BYTES = 4 * warp.SIZE


def thread() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def index() -> Int32:
    """This block's position in a one-dimensional grid."""
    return Int32(cute.arch.block_idx()[0])


def warp_index() -> Int32:
    return thread() >> 5


def sync() -> None:
    emit("bar.sync 0;", [])


def sync_team(number: Int32, threads: Int32) -> None:
    """A barrier for one of up to 15 teams of whole warps, which does not hold up the others."""
    emit("bar.sync $0, $1;", [], number + 1, threads)


def sync_any(predicate: Boolean) -> Boolean:
    """A barrier that also tells whether any thread's `predicate` holds."""
    return emit("bar.red.or.pred $0, 0, $1;", [Boolean], Boolean(predicate))[0]


def scan(count: Int32, threads: int, scratch: Int32) -> tuple[Int32, Int32]:
    """The sum of `count` over the earlier threads, and over all. Contains one barrier."""
    before, total = warp.scan(count)
    if threads == warp.SIZE:
        sync()
        return before, total
    lane = warp.lane()
    store_shared(scratch + 4 * warp_index(), [total], lane == 0)
    sync()
    total = Int32(load_shared(scratch + 4 * lane, 4, lane < threads // warp.SIZE)[0])
    earlier = warp.reduce("add", select(lane < warp_index(), total, 0))
    return earlier + before, warp.reduce("add", total)


def reduce(
    operations: Sequence[str], values: Sequence[Number], threads: int, scratch: Int32
) -> list[Number]:
    """The `add`, `min` or `max` of each 32-bit integer over the block. Contains one barrier."""
    partials = [warp.reduce(op, value) for op, value in zip(operations, values, strict=True)]
    if threads == warp.SIZE:
        sync()
        return partials
    lane, warps = warp.lane(), threads // warp.SIZE
    for i, partial in enumerate(partials):
        store_shared(scratch + i * SCRATCH_BYTES + 4 * warp_index(), [partial], lane == 0)
    sync()
    results = []
    for i, (op, partial) in enumerate(zip(operations, partials, strict=True)):
        neutral = 0 if op == "add" else partial
        (word,) = load_shared(scratch + i * SCRATCH_BYTES + 4 * lane, 4, lane < warps, neutral)
        results.append(warp.reduce(op, type(partial)(word)))
    return results


def follow_previous_launch(overlap: bool, is_followed: Boolean | bool = False) -> None:
    """Wait for the previous kernel's writes. Each block does before it touches scratch or outputs.

    From sm_90, a kernel launched with `use_pdl=overlap` may start while its predecessor still runs,
    which hides the gap between them. `is_followed` lets the next kernel start now, before this one
    has written anything. Give it only if that kernel is the same call's, and so is known to wait.
    """
    if overlap:
        emit("griddepcontrol.wait;", [])
        if is_followed is not False:
            emit("@$0 griddepcontrol.launch_dependents;", [], Boolean(is_followed))
