"""Which kernel takes a call, and how its work is divided among threads."""

from __future__ import annotations

from native_core.kit.integers import ceil_div, greatest, isqrt, least, power_above
from native_ops_topk.plan import Problem
from native_ops_topk.rocm.spec import GROUPS_PER_THREAD

# Where a register kernel is reported to beat aten on an MI355, in float32.
REGISTER_K = (2, 4, 8, 16)
REGISTER_N = (1024, 2048, 4096, 8192)

_MAX_LANES = 16  # a group's best value is found within one DPP row
_MIN_THREADS = 256  # a wave for each SIMD of a compute unit


def suits_registers(problem: Problem) -> bool:
    return problem.k in REGISTER_K and problem.n in REGISTER_N


def radix_tiling(problem: Problem) -> tuple[int, int]:
    """The block size, and the logarithm of the vectors in a group."""
    width = 16 // problem.itemsize
    vectors = problem.n // width
    needed = greatest(_MIN_THREADS, problem.k, ceil_div(vectors // _MAX_LANES, GROUPS_PER_THREAD))
    threads = power_above(needed)
    # Selection visits n / size groups and then k * size elements, which balance at sqrt(n / k).
    lanes = least(greatest(isqrt(problem.n // problem.k) // width, 1), _MAX_LANES)
    group_bits = lanes.bit_length() - 1
    while vectors >> group_bits > GROUPS_PER_THREAD * threads:
        group_bits += 1
    return threads, group_bits
