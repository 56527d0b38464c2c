"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.plan import Decline
from native_ops_topk.cuda.tiling import sectors
from native_ops_topk.plan import Problem


def no_gain_on_int64(problem: Problem) -> Decline | None:
    """aten is slow on short rows, and at sorting its results."""
    # We compare all the pairs of a row this short. Once the GPU is full, that costs more than aten.
    if 80 < problem.n <= 128 and problem.rows >= 4096:
        gains = problem.sorted and 2 * problem.k >= problem.n
    elif problem.sorted:
        gains = problem.n <= 4096 or 2 * problem.k >= problem.n
    else:
        gains = problem.n <= 128 or (problem.n <= 4096 and problem.rows >= 1024)
    return None if gains else Decline("aten selects so few int64s faster than we sort them all")


def no_gain_on_radix(problem: Problem) -> Decline | None:
    """The radix kernel reads one row at a time, so a strided row wastes most of each sector."""
    if problem.stride != 1 and problem.rows > 1 and sectors(problem) >= 0.5:
        return Decline("aten is as fast for so large a k along so strided a dim")
    return None
