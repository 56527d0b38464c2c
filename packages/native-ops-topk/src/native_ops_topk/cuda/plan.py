"""Choose the NVIDIA kernel and its configuration for a problem. Pure, and free of the DSL."""

from __future__ import annotations

from typing import NamedTuple

from native_core.plugin import Decline
from native_cutedsl.device import Device
from native_ops_topk.cuda import specs, tiling
from native_ops_topk.cuda.specs import Partition, Spec
from native_ops_topk.problem import Axis, Problem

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
    if max(problem.n, problem.rows) > tiling.LIMIT:
        return Decline("a row or the batch is too long for 32-bit indices")
    if not force and _aten_sorts_faster(problem):
        return Decline("aten is faster at sorting most of a very long row")
    if choice := tiling.register(problem, device):
        return _assemble(problem, device, *choice)
    packs = _is_worth_packing(problem)
    problem = _packed(problem) if packs else problem
    choice = tiling.grouped(problem, device) or tiling.radix(problem, device)
    wasteful = problem.rows > 1 and problem.stride != 1 and tiling.sectors(problem) >= 0.5
    if wasteful and isinstance(choice[0], specs.Radix) and not force:
        return Decline("aten is as fast for so large a k along so strided a dim")
    return _assemble(problem, device, *choice)._replace(packs=packs)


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


def _assemble(problem: Problem, device: Device, spec: Spec, sizes: Partition) -> Plan:
    size = problem.itemsize
    # Neighbouring rows should be neighbours in memory too.
    axes = sorted(problem.batch, key=lambda axis: axis.stride)
    axes += [Axis(1, 0, 0)] * (specs.BATCH_AXES - len(axes))
    scalars = (
        *(problem.rows, problem.n, problem.k, problem.stride * size, problem.out_stride),
        *(axis.size for axis in axes[:-1]),
        *(axis.stride * size for axis in axes),
        *(axis.out_stride for axis in axes),
        *sizes,
    )
    return Plan(spec.family, spec, device.arch, scalars, problem.rows * sizes.pitch)
