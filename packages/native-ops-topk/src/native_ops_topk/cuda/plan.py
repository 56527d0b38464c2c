"""Choose the NVIDIA kernel and its configuration for a problem. Pure, and free of the DSL."""

from __future__ import annotations

from native_core.kit.plan import (
    Allocate,
    Context,
    Copy,
    Decline,
    Launch,
    Output,
    Plan,
    Scratch,
    View,
    contiguous_strides,
)
from native_ops_topk.cuda import specs, tiling
from native_ops_topk.cuda.specs import Partition
from native_ops_topk.problem import NO_AXIS, Problem, describe_problem

# Picoseconds on an H100. By item size: what we gain on an element of the input, and what aten's
# sort takes for one of the output. Then the same for our first sort, and for each merge pass.
_ATEN_PICOSECONDS = {1: (3, 50), 2: (8, 60), 4: (15, 80)}
_SORT_PS, _MERGE_PS = 25, 7

# Short rows of a small input stay in the caches, where strided sweeps cost less than packing them.
_SHORT_ROW, _SMALL_BYTES = 1024, 2 << 20


def topk(
    at: Context, x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Plan | Decline:
    problem = describe_problem(x, k, dim, largest, sorted)
    if isinstance(problem, Decline):
        return problem
    if len(problem.batch) > specs.BATCH_AXES:
        return Decline(f"the rows lie along more than {specs.BATCH_AXES} separate axes")
    if problem.n > tiling.LIMIT or problem.rows > tiling.LIMIT:
        return Decline("a row or the batch is too long for 32-bit indices")
    if not at.force and _aten_sorts_faster(problem):
        return Decline("aten is faster at sorting most of a very long row")

    source: View | Scratch = x
    scratch, launches = list[Allocate](), list[Launch | Copy]()
    choice = tiling.register(problem, at.device)
    if choice is None and _is_worth_packing(problem):
        packed = View(x.shape, _rows_contiguous(x.shape, dim), x.dtype)
        problem = describe_problem(packed, k, dim, largest, sorted)
        assert isinstance(problem, Problem)
        source = Scratch(0)
        scratch.append(Allocate(packed.shape, packed.dtype, packed.strides))
        launches.append(Copy(source, x))
    choice = choice or tiling.grouped(problem, at.device) or tiling.radix(problem, at.device)
    spec, partition = choice
    if isinstance(spec, specs.Radix) and not at.force and _wastes_sectors(problem):
        return Decline("aten is as fast for so large a k along so strided a dim")

    workspace = Scratch(len(scratch)) if partition.pitch else None
    if workspace:
        scratch.append(Allocate([problem.rows * partition.pitch], "uint8"))
    addresses = source, Output(0), Output(1), workspace
    launches.append(Launch(spec, [*addresses, *_scalars(problem, partition)]))
    return Plan(spec.family, problem.outputs, launches, scratch)


def _aten_sorts_faster(problem: Problem) -> bool:
    """We select faster, but our merge passes grow with k, and aten's radix sort's do not."""
    passes = ((problem.k - 1) // specs.RUN_KEYS).bit_length()
    gain, aten_sort = _ATEN_PICOSECONDS[problem.itemsize]
    return (
        problem.sorted
        and (_SORT_PS + _MERGE_PS * passes - aten_sort) * problem.k > gain * problem.n
    )


def _wastes_sectors(problem: Problem) -> bool:
    return problem.stride != 1 and problem.rows > 1 and tiling.sectors(problem) >= 0.5


def _is_worth_packing(problem: Problem) -> bool:
    """A large k sweeps a row several times, and a strided sweep wastes most of each sector.

    The copy is then at most four times the size of the outputs.
    """
    row_bytes = problem.n * problem.itemsize
    return (
        problem.stride != 1
        and row_bytes <= 4 * problem.k * (problem.itemsize + 8)
        and (problem.n > _SHORT_ROW or problem.rows * row_bytes > _SMALL_BYTES)
    )


def _rows_contiguous(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    """The strides of a dense tensor in which `dim` is innermost."""
    dim %= len(shape)
    *outer, inner = contiguous_strides([*shape[:dim], *shape[dim + 1 :], shape[dim]])
    return (*outer[:dim], inner, *outer[dim:])


def _scalars(problem: Problem, partition: Partition) -> tuple[int, ...]:
    """The kernel's arguments after the four addresses."""
    size = problem.itemsize
    # Neighbouring rows should be neighbours in memory too.
    axes = sorted(problem.batch, key=lambda axis: axis.stride)
    axes += [NO_AXIS] * (specs.BATCH_AXES - len(axes))
    return (
        *(problem.rows, problem.n, problem.k, problem.stride * size, problem.out_stride),
        *(axis.size for axis in axes[:-1]),
        *(axis.stride * size for axis in axes),
        *(axis.out_stride for axis in axes),
        *partition,
    )
