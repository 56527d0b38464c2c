"""Choose the NVIDIA kernel and its configuration for a problem. Pure, and free of the DSL."""

from __future__ import annotations

from math import isqrt
from typing import NamedTuple

from native_core.plugin import Decline
from native_cutedsl.device import Device
from native_ops_topk.cuda import specs
from native_ops_topk.cuda.specs import Groups, Radix, Register, Spec, Tiling
from native_ops_topk.problem import Axis, Problem

# Indices, row numbers and block numbers are 32-bit, with room for a tile that overshoots the end.
LIMIT = 2**31 - 2**24

_REGISTER_HELD = 32  # elements a lane: more would cost occupancy
_REGISTER_MAX_K = 64
_RESIDENT_THREADS = 1024  # on an SM, at the 64 registers that the kernels may use
_MOST_GROUPS = 32768  # their keys take 128 KB of shared memory

# Measured on an H100, in bytes and microseconds. Only their ratios matter.
_SM_SHARE = 23e3  # an SM's share of the memory bandwidth
_SM_ALONE = 65e3  # what an SM can read when the others leave it room
_SPLIT_US = 1.2  # a second launch, and handing the maxima over
_SELECT_US = 3.0  # a selection that no read hides
_VECTOR_US = 0.6e-3  # a block's time for each vector that it reads again, and for each group
_RADIX_US = 20.0  # the fixed cost of all the radix launches

# Picoseconds on an H100. By item size: what we gain on an element of the input, and what aten's
# sort takes for one of the output. Then the same for our first sort, and for each merge pass.
_ATEN_PICOSECONDS = {1: (3, 50), 2: (8, 60), 4: (15, 80)}
_SORT_PS, _MERGE_PS = 25, 7


class Plan(NamedTuple):
    kernel: str
    spec: Spec
    arch: str
    scalars: tuple[int, ...]
    """The kernel's arguments after the four addresses."""
    scratch: int
    """Bytes."""
    packs: bool = False
    """The kernel runs on a contiguous copy of the rows."""


def plan(problem: Problem, device: Device, force: bool = False) -> Plan | Decline:
    if len(problem.batch) > specs.BATCH_AXES:
        return Decline(f"the rows lie along more than {specs.BATCH_AXES} separate axes")
    if max(problem.n, problem.rows) > LIMIT:
        return Decline("a row or the batch is too long for 32-bit indices")
    if not force and _aten_sorts_faster(problem):
        return Decline("aten is faster at sorting most of a very long row")
    if choice := _register(problem, device):
        return assemble(problem, device, *choice)
    packs = _is_worth_packing(problem)
    problem = _packed(problem) if packs else problem
    choice = _groups(problem, device) or _radix(problem, device)
    return assemble(problem, device, *choice)._replace(packs=packs)


def _aten_sorts_faster(problem: Problem) -> bool:
    """We select faster, but our merge passes grow with k, and aten's radix sort's do not."""
    passes = ((problem.k - 1) // specs.RUN_KEYS).bit_length()
    gain, aten_sort = _ATEN_PICOSECONDS[problem.itemsize]
    return (
        problem.sorted
        and (_SORT_PS + _MERGE_PS * passes - aten_sort) * problem.k > gain * problem.n
    )


def _is_worth_packing(problem: Problem) -> bool:
    """A large k sweeps a row several times, and a strided sweep wastes most of each sector.

    The copy is then at most four times the size of the outputs.
    """
    size = problem.itemsize
    return problem.stride != 1 and problem.n * size <= 4 * problem.k * (size + 8)


def _packed(problem: Problem) -> Problem:
    step, batch = problem.n, []
    for axis in reversed(problem.batch):
        batch.append(axis._replace(stride=step))
        step *= axis.size
    return problem._replace(stride=1, batch=tuple(reversed(batch)))


def assemble(problem: Problem, device: Device, spec: Spec, tiling: Tiling) -> Plan:
    size = problem.itemsize
    # Neighbouring rows should be neighbours in memory too.
    axes = sorted(problem.batch, key=lambda axis: axis.stride)
    axes += [Axis(1, 0, 0)] * (specs.BATCH_AXES - len(axes))
    scalars = (
        *(problem.rows, problem.n, problem.k, problem.stride * size, problem.out_stride),
        *(axis.size for axis in axes[:-1]),
        *(axis.stride * size for axis in axes),
        *(axis.out_stride for axis in axes),
        *tiling,
    )
    return Plan(spec.family, spec, device.arch, scalars, problem.rows * tiling.pitch)


def _register(problem: Problem, device: Device) -> tuple[Spec, Tiling] | None:
    n, k = problem.n, problem.k
    if n > 32 * _REGISTER_HELD or k > _REGISTER_MAX_K:
        return None
    lanes = max(4, _ceil_div(n, _REGISTER_HELD), _ceil_div(k, 2))
    waves = problem.rows * 32 / (device.sms * _RESIDENT_THREADS)
    if waves <= 0.5:  # with lanes to spare, a whole warp is quickest on all but tiny rows
        lanes = 4 if n <= 32 and k <= 4 else 32
    elif waves <= 8 and problem.stride == 1:  # latency still counts: sort one candidate a lane
        lanes = max(lanes, k, min(k + k // 2 + 1, n // 8))
    return register_with(problem, min(_power_of_two(lanes), 32))


def register_with(problem: Problem, lanes: int) -> tuple[Spec, Tiling]:
    k = problem.k
    quads = 2 if problem.n <= 8 * lanes else _REGISTER_HELD // 4  # two sizes, to compile less
    maxima = 2 if k <= lanes else 4
    slots = _power_of_two(_ceil_div(k + k // 2 + 1, lanes))
    return Register(problem.dtype, problem.largest, lanes, quads, maxima, slots), Tiling()


def _groups(problem: Problem, device: Device) -> tuple[Spec, Tiling] | None:
    k, rows, vectors = problem.k, problem.rows, _vectors(problem)
    # Ranking G groups costs about as much as reading k * vectors / G vectors again.
    wanted = max(isqrt(k * vectors) * 5 // 4, 3 * k)
    group_log = max((vectors // wanted).bit_length() - 1, 0)
    if problem.stride != 1 and vectors > 4 * k + 4:
        group_log = max(group_log, 1)  # which the separate maxima launch needs
    # Past a certain size, a larger group only means a longer walk for fewer threads.
    parallel_log, enough = (5, 64 * device.sms) if problem.stride == 1 else (2, 256 * device.sms)
    while group_log > parallel_log and vectors >> group_log < min(enough // rows, 8192):
        group_log -= 1
    scratch = max(problem.n * problem.itemsize // 4 - 16, 4 * k * (problem.itemsize + 8))
    while vectors >> group_log > min(_MOST_GROUPS, device.smem // 6, scratch // 4):
        group_log += 1
    groups = vectors >> group_log

    # Without groups to help, a block sweeps the whole row two or three times.
    again = k << group_log if groups > 2 * k else 5 * vectors // 2
    select_us = (groups + again * _width(problem) // 4) * _VECTOR_US
    radix_us = _RADIX_US + rows * min(8 * k, vectors) * _width(problem) * _VECTOR_US / device.sms
    if rows < device.sms and select_us > radix_us:
        return None

    threads = _threads(problem, device, groups)
    # Strided rows are best read side by side, which only the separate launch does.
    split = group_log > 0 and (problem.stride != 1 or _split_is_faster(problem, device, threads))
    return groups_with(problem, device, threads, group_log, split)


def _threads(problem: Problem, device: Device, groups: int) -> int:
    vectors, k = _vectors(problem), problem.k
    if problem.rows <= device.sms:  # a block has an SM to itself
        return 1024 if groups > 2048 or k >= 512 or vectors * problem.rows > 2**19 else 512
    if k > 2000 or (vectors >= 4096 and (k > 128 or problem.rows <= 2 * device.sms)):
        return 512
    # Small blocks have cheaper barriers, and more of their rows overlap.
    return 128 if vectors > 1024 or k > 350 or problem.rows < 8 * device.sms else 32


def _split_is_faster(problem: Problem, device: Device, threads: int) -> bool:
    """Blocks that read their own rows leave the memory idle when the last of them are few."""
    row_bytes, bandwidth = problem.n * problem.itemsize, device.sms * _SM_SHARE
    resident = device.sms * (_RESIDENT_THREADS // threads)
    earlier_waves, last = divmod(problem.rows - 1, resident)
    alone = row_bytes / (_SM_ALONE * min(threads / 512, 1))
    return alone - (last + 1) * row_bytes / bandwidth > _SPLIT_US + earlier_waves * _SELECT_US


def groups_with(
    problem: Problem, device: Device, threads: int, group_log: int, split: bool
) -> tuple[Spec, Tiling] | None:
    k, strided = problem.k, problem.stride != 1
    vectors = _vectors(problem)
    groups = _round_up(_ceil_div(vectors, 1 << group_log), 4)
    if (vectors - 1) >> group_log < 2 * k:  # a misaligned row has one vector fewer
        group_log, groups, split = 0, 0, False
    room = device.smem - specs.histogram_end(threads)
    capacity = k + k // 2 + 64
    if (
        groups and problem.rows <= device.sms
    ):  # shared memory is free, and spares hard data a search
        capacity = max(capacity, min(3 * k, (room - 4 * groups) // (2 * specs.KEY_BYTES)))
    capacity = _round_up(min(capacity, problem.n), 2)
    keys = specs.KEY_BYTES * capacity
    smem = specs.histogram_end(threads) + keys + max(keys, 4 * groups)
    if smem > device.smem:
        return None
    if strided:
        split = split and problem.rows * groups <= LIMIT  # that launch has a thread for each
        blocks = _ceil_div(problem.rows * groups, specs.MAXIMA_THREADS)
    else:
        warps = specs.MAXIMA_THREADS // 32
        blocks = _ceil_div(vectors, warps * specs.MAXIMA_LOADS * max(1 << group_log, 32))
    overlap = split and _can_overlap(device)
    sorts = problem.sorted or groups > 0 or 4 * k < problem.n or k < 256
    spec = Groups(problem.dtype, problem.largest, strided, threads, split, overlap, sorts)
    return spec, Tiling(group_log, groups, capacity, blocks * split, smem, 4 * groups * split)


def _radix(problem: Problem, device: Device, resident: int = 4) -> tuple[Spec, Tiling]:
    k, warps = problem.k, specs.RADIX_THREADS // 32
    vectors = _vectors(problem)
    groups = _round_up(_ceil_div(vectors, 1 << specs.RADIX_GROUP_LOG), 4)
    blocks = max(resident * device.sms // problem.rows, 1)
    # The shortest stretch keeps a block's tally small beside its share of the input.
    shortest = 32 if problem.stride == 1 else 256 // problem.itemsize
    stretch = _round_up(max(_ceil_div(groups, blocks * warps), shortest), 16)
    blocks = max(_ceil_div(groups, stretch * warps), 1)
    copies = problem.sorted * (1 if k <= specs.RUN_KEYS else 2)
    pitch = specs.RADIX_HISTOGRAMS_BYTES + 4 * groups + blocks * specs.RADIX_TALLY_BYTES
    pitch = _round_up(pitch + copies * k * specs.KEY_BYTES, 16)
    strided, overlap = problem.stride != 1, _can_overlap(device)
    spec = Radix(problem.dtype, problem.largest, strided, problem.sorted, overlap)
    return spec, Tiling(specs.RADIX_GROUP_LOG, groups, stretch, blocks, 0, pitch)


def _vectors(problem: Problem) -> int:
    return problem.n // _width(problem)


def _width(problem: Problem) -> int:
    return specs.vector_width(problem.itemsize, problem.stride != 1)


def _can_overlap(device: Device) -> bool:
    """Programmatic dependent launch, which hides the gap between kernels, arrived with Hopper."""
    return device.capability >= 90


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, multiple: int) -> int:
    return _ceil_div(a, multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
