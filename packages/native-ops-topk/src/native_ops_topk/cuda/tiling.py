"""Each kernel family's configuration for a problem, or None where it is not the one to use."""

from __future__ import annotations

from native_core.kit.dtypes import FLOATS
from native_core.kit.integers import ceil_div, greatest, isqrt, least, power_above, round_up
from native_cutedsl.device import Device
from native_cutedsl.primitives.sizes import KEY_BYTES, RUN_KEYS, histogram_end, vector_width
from native_cutedsl.sorting.plan import MAX_SORT_LENGTH
from native_ops_topk.cuda.spec import (
    MAXIMA_THREADS,
    MAXIMA_UNROLL,
    RADIX_COUNTS_BYTES,
    RADIX_GROUP_BITS,
    RADIX_HISTOGRAMS_BYTES,
    RADIX_THREADS,
    Grid,
    GroupsSpec,
    RadixSpec,
    RegisterSpec,
    TopKSpec,
)
from native_ops_topk.cuda.variants import INTEGER_TEAMS, block_sizes, can_split
from native_ops_topk.plan import Problem

Choice = tuple[TopKSpec, Grid]

# Indices, row numbers and block numbers are 32-bit, with room for a tile that overshoots the end.
MAX_LENGTH = 2**31 - 2**24

_REGISTER_ITEMS = 32  # elements a lane: more would cost occupancy
_REGISTER_MAX_K = 64
_RESIDENT_THREADS = 1024  # on an SM, at the 64 registers that the kernels may use
_MAX_GROUPS = 32768  # their keys take 128 KB of shared memory

# Measured on an H100, in bytes and microseconds. Only their ratios matter.
_SM_SHARE = 23e3  # an SM's share of the memory bandwidth
_SM_ALONE = 65e3  # what an SM can read when the others leave it room
_SPLIT_US = 1.2  # a second launch, and handing the maxima over
_SELECT_US = 3.0  # a selection that no read hides
_VECTOR_US = 0.6e-3  # a block's time for each vector that it reads again, and for each group
_STRIDED_VECTOR_US = 2.5e-3  # the same when each of its elements is a sector
_SECTOR_US = 15e-6  # the radix pass, for each element that is a sector
_RADIX_US = 20.0  # the fixed cost of all the radix launches


def register(problem: Problem, device: Device) -> Choice | None:
    n, k = problem.n, problem.k
    if n > 32 * _REGISTER_ITEMS or k > _REGISTER_MAX_K:
        return None
    lanes = greatest(4, ceil_div(n, _REGISTER_ITEMS), ceil_div(k, 2))
    waves = problem.rows * 32 / (device.sms * _RESIDENT_THREADS)
    if waves <= 0.5:  # with lanes to spare, a whole warp is quickest on all but tiny rows
        lanes = 4 if n <= 32 and k <= 4 else 32
    elif waves <= 8 and problem.stride == 1:  # latency still counts: sort one candidate a lane
        lanes = greatest(lanes, k, least(k + k // 2 + 1, n // 8))
    lanes = least(power_above(lanes), 32)
    if problem.dtype not in FLOATS:  # a larger team, with two groups for each of the k, also serves
        team = next(t for t in INTEGER_TEAMS if t[0] >= lanes and t[0] * t[2] >= 2 * k)
        return RegisterSpec(problem.dtype, problem.largest, *team), Grid()
    quads = 2 if n <= 8 * lanes else _REGISTER_ITEMS // 4  # two sizes, to compile less
    maxima = 2 if k <= lanes else 4
    candidates = power_above(ceil_div(k + k // 2 + 1, lanes))
    return RegisterSpec(problem.dtype, problem.largest, lanes, quads, maxima, candidates), Grid()


def grouped(problem: Problem, device: Device) -> Choice | None:
    k, rows, vectors = problem.k, problem.rows, _vectors(problem)
    group_bits = _group_bits(problem, device)
    groups = vectors >> group_bits

    # Without groups to help, a block sweeps the whole row two or three times.
    again = k << group_bits if groups > 2 * k else 5 * vectors // 2
    vector_us = _VECTOR_US * _width(problem) / 4 if problem.stride == 1 else _STRIDED_VECTOR_US
    select_us = groups * _VECTOR_US + again * vector_us
    radix_us = _RADIX_US + rows * least(8 * k, vectors) * _width(problem) * _VECTOR_US / device.sms
    if problem.stride != 1 and rows > 1:  # it walks each row alone, and not side by side
        radix_us += rows * problem.n * sectors(problem) * _SECTOR_US
    if rows < device.sms and select_us > radix_us:
        return None

    threads = _threads(problem, device, groups)
    if threads not in block_sizes(problem.dtype):
        threads = 1024 if vectors >= 4096 or k >= 512 else 128
    # Strided rows are best read side by side, which only the separate launch does.
    split = group_bits > 0 and (problem.stride != 1 or _split_is_faster(problem, device, threads))
    split = split and can_split(threads, problem.stride != 1)
    return _lay_out_groups(problem, device, threads, group_bits, split)


def _group_bits(problem: Problem, device: Device) -> int:
    k, rows, vectors = problem.k, problem.rows, _vectors(problem)
    # Ranking G groups costs about as much as reading k * vectors / G vectors again.
    wanted = greatest(isqrt(k * vectors) * 5 // 4, 3 * k)
    group_bits = greatest((vectors // wanted).bit_length() - 1, 0)
    if problem.stride != 1 and vectors > 4 * k + 4:
        group_bits = greatest(group_bits, 1)  # which the separate maxima launch needs
    # Past a certain size, a larger group only means a longer walk for fewer threads.
    parallel_bits, enough = (5, 64 * device.sms) if problem.stride == 1 else (2, 256 * device.sms)
    while group_bits > parallel_bits and vectors >> group_bits < least(enough // rows, 8192):
        group_bits -= 1
    # The maxima must fit in shared memory, and in a quarter of the input unless k is large.
    scratch = greatest(problem.n * problem.itemsize // 4 - 16, 4 * k * (problem.itemsize + 8))
    while vectors >> group_bits > least(_MAX_GROUPS, device.smem // 6, scratch // 4):
        group_bits += 1
    return group_bits


def _threads(problem: Problem, device: Device, groups: int) -> int:
    vectors, k = _vectors(problem), problem.k
    if problem.rows <= device.sms:  # a block has an SM to itself
        return 1024 if groups > 2048 or k >= 512 or vectors * problem.rows > 2**19 else 512
    few_waves = 2 * device.sms < problem.rows < 16 * device.sms  # the last may be nearly empty
    if k > 2000 or (vectors >= 4096 and (k > 128 or not few_waves)):
        return 512
    # Small blocks have cheaper barriers, and more of their rows overlap.
    return 128 if vectors > 1024 or k > 350 or problem.rows < 8 * device.sms else 32


def _split_is_faster(problem: Problem, device: Device, threads: int) -> bool:
    """With one block per row, the last wave may have too few blocks to keep memory busy."""
    row_bytes, bandwidth = problem.n * problem.itemsize, device.sms * _SM_SHARE
    resident = device.sms * (_RESIDENT_THREADS // threads)
    earlier_waves, last = divmod(problem.rows - 1, resident)
    alone = row_bytes / (_SM_ALONE * min(threads / 512, 1))
    return alone - (last + 1) * row_bytes / bandwidth > _SPLIT_US + earlier_waves * _SELECT_US


def _lay_out_groups(
    problem: Problem, device: Device, threads: int, group_bits: int, split: bool
) -> Choice | None:
    k, strided = problem.k, problem.stride != 1
    vectors = _vectors(problem)
    groups = round_up(ceil_div(vectors, 1 << group_bits), 4)
    if (vectors - 1) >> group_bits < 2 * k:  # a misaligned row has one vector fewer
        group_bits, groups, split = 0, 0, False
    free = device.smem - histogram_end(threads)
    capacity = k + k // 2 + 64
    if groups and problem.rows <= device.sms:
        # With one block per SM, shared memory is free, and a larger buffer saves a search on hard
        # data.
        capacity = greatest(capacity, least(3 * k, (free - 4 * groups) // (2 * KEY_BYTES)))
    capacity = round_up(least(capacity, problem.n), 2)
    keys = KEY_BYTES * capacity
    smem = histogram_end(threads) + keys + greatest(keys, 4 * groups)
    if smem > device.smem:
        return None
    if strided:
        split = split and problem.rows * groups <= MAX_LENGTH  # that launch has a thread for each
        blocks = ceil_div(problem.rows * groups, MAXIMA_THREADS)
    else:
        warps = MAXIMA_THREADS // 32
        blocks = ceil_div(vectors, warps * MAXIMA_UNROLL * greatest(1 << group_bits, 32))
    overlap = split and device.can_overlap
    sorts = problem.sorted or groups > 0 or 4 * k < problem.n or k < 256
    spec = GroupsSpec(problem.dtype, problem.largest, strided, threads, split, overlap, sorts)
    return spec, Grid(group_bits, groups, capacity, blocks * split, smem, 4 * groups * split)


def radix(problem: Problem, device: Device) -> Choice:
    k, warps = problem.k, RADIX_THREADS // 32
    vectors = _vectors(problem)
    groups = round_up(ceil_div(vectors, 1 << RADIX_GROUP_BITS), 4)
    chunk = _chunk(problem, device, groups)
    blocks = greatest(ceil_div(groups, chunk * warps), 1)
    copies = problem.sorted * (1 if k <= RUN_KEYS else 2)
    pitch = RADIX_HISTOGRAMS_BYTES + 4 * groups + blocks * RADIX_COUNTS_BYTES
    pitch = round_up(pitch + copies * k * KEY_BYTES, 16)
    strided, overlap = problem.stride != 1, device.can_overlap
    spec = RadixSpec(problem.dtype, problem.largest, strided, problem.sorted, overlap)
    return spec, Grid(RADIX_GROUP_BITS, groups, chunk, blocks, 0, pitch)


def _chunk(problem: Problem, device: Device, groups: int) -> int:
    """The groups that one warp of the radix kernels walks."""

    def filling(blocks_an_sm: int) -> int:
        blocks = greatest(blocks_an_sm * device.sms // problem.rows, 1)
        return ceil_div(groups, blocks * RADIX_THREADS // 32)

    # A minimum chunk keeps a block's counts small beside the input that it reads.
    if problem.stride != 1:
        shortest = 256 // problem.itemsize
    elif 32 * problem.k >= problem.n:
        shortest = 32
    else:  # with little to read again, blocks that share an SM mostly repeat their histogram work
        shortest = greatest(filling(1), 64) if filling(1) <= 128 else 64
    return round_up(greatest(filling(_RESIDENT_THREADS // RADIX_THREADS), shortest), 16)


def sectors(problem: Problem) -> float:
    """The 32-byte sectors that a walk along one row fetches for each element: 1 at worst."""
    return least(problem.stride * problem.itemsize, 32) / 32


def _vectors(problem: Problem) -> int:
    return problem.n // _width(problem)


def _width(problem: Problem) -> int:
    return vector_width(problem.itemsize, problem.stride != 1)


def heat_size(problem: Problem) -> int | None:
    """The elements in a group of a tournament, or None if its three sorts would not repay it.

    With the square root of n / k, the maxima are as many as the winners' elements. One thread walks
    a group, so that stays short.
    """
    n, k = problem.n, problem.k
    if n < 8192 or 100 * k > n or problem.rows * n > MAX_SORT_LENGTH:
        return None
    return least(round_up(isqrt(n // k), 8), 256)
