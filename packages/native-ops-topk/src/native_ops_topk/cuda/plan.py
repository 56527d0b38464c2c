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


class Plan(NamedTuple):
    kernel: str
    spec: Spec
    arch: str
    scalars: tuple[int, ...]
    """The kernel's arguments after the four addresses."""
    scratch: int
    """Bytes."""


def plan(problem: Problem, device: Device, force: bool = False) -> Plan | Decline:
    if len(problem.batch) > specs.BATCH_AXES:
        return Decline(f"the rows lie along more than {specs.BATCH_AXES} separate axes")
    if max(problem.n, problem.rows) > LIMIT:
        return Decline("a row or the batch is too long for 32-bit indices")
    choice = _register(problem, device) or _groups(problem, device) or _radix(problem, device)
    return assemble(problem, device, *choice)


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
    lanes = min(_power_of_two(max(2, k, _ceil_div(n, _REGISTER_HELD))), 32)
    return register_with(problem, lanes)


def register_with(problem: Problem, lanes: int, quads: int = 0) -> tuple[Spec, Tiling]:
    k = problem.k
    quads = quads or _power_of_two(_ceil_div(problem.n, 4 * lanes))
    maxima = 2 if k <= lanes else 4
    slots = _power_of_two(_ceil_div(k + k // 2 + 1, lanes))
    return Register(problem.dtype, problem.largest, lanes, quads, maxima, slots), Tiling()


def _groups(problem: Problem, device: Device) -> tuple[Spec, Tiling] | None:
    k, rows = problem.k, problem.rows
    vectors = problem.n * problem.itemsize // specs.VECTOR_BYTES
    wanted = min(max(2 * isqrt(k * vectors), 4 * k), 16384)
    group_log = max((vectors // wanted).bit_length() - 1, 0)
    while vectors >> group_log > 32768:
        group_log += 1
    if k << group_log > 32768 and vectors > 65536 and rows < device.sms:
        return None
    split = group_log > 0 and (problem.stride != 1 or (rows < 4 * device.sms and vectors > 8192))
    if rows <= 2 * device.sms:
        threads = 1024 if k > 512 else 512 if vectors > 1024 or k > 128 else 128
    else:
        threads = (
            512 if k > 512 else 256 if k > 128 or vectors > 4096 else 128 if vectors > 1024 else 32
        )
    return groups_with(problem, device, threads, group_log, split)


def groups_with(
    problem: Problem, device: Device, threads: int, group_log: int, split: bool
) -> tuple[Spec, Tiling] | None:
    k, strided = problem.k, problem.stride != 1
    vectors = problem.n * problem.itemsize // specs.VECTOR_BYTES
    groups = _round_up(_ceil_div(vectors, 1 << group_log), 4)
    if (vectors - 1) >> group_log < 2 * k:  # a misaligned row has one vector fewer
        group_log, groups, split = 0, 0, False
    capacity = _round_up(min(k + k // 2 + 64, problem.n), 2)
    keys = specs.KEY_BYTES * capacity
    smem = specs.histogram_end(threads) + keys + max(keys, 4 * groups)
    if smem > device.smem:
        return None
    if strided:
        blocks = _ceil_div(problem.rows * groups, specs.MAXIMA_THREADS)
    else:
        warps = specs.MAXIMA_THREADS // 32
        blocks = _ceil_div(vectors, warps * specs.MAXIMA_LOADS * max(1 << group_log, 32))
    overlap = split and _can_overlap(device)
    spec = Groups(problem.dtype, problem.largest, strided, threads, split, overlap)
    return spec, Tiling(group_log, groups, capacity, blocks * split, smem, 4 * groups * split)


def _radix(problem: Problem, device: Device, resident: int = 4) -> tuple[Spec, Tiling]:
    k, warps = problem.k, specs.RADIX_THREADS // 32
    vectors = problem.n * problem.itemsize // specs.VECTOR_BYTES
    groups = _round_up(_ceil_div(vectors, 1 << specs.RADIX_GROUP_LOG), 4)
    blocks = max(resident * device.sms // problem.rows, 1)
    stretch = _round_up(max(_ceil_div(groups, blocks * warps), 1), 16)
    blocks = max(_ceil_div(groups, stretch * warps), 1)
    copies = problem.sorted * (1 if k <= specs.RUN_KEYS else 2)
    pitch = specs.RADIX_HISTOGRAMS_BYTES + 4 * groups + blocks * specs.RADIX_TALLY_BYTES
    pitch = _round_up(pitch + copies * k * specs.KEY_BYTES, 16)
    strided, overlap = problem.stride != 1, _can_overlap(device)
    spec = Radix(problem.dtype, problem.largest, strided, problem.sorted, overlap)
    return spec, Tiling(specs.RADIX_GROUP_LOG, groups, stretch, blocks, 0, pitch)


def _can_overlap(device: Device) -> bool:
    """Programmatic dependent launch, which hides the gap between kernels, arrived with Hopper."""
    return device.capability >= 90


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, multiple: int) -> int:
    return _ceil_div(a, multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
