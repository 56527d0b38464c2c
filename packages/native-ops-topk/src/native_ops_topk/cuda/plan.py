"""Choose the NVIDIA kernel and its configuration for a problem. Pure, and free of the DSL."""

from __future__ import annotations

from native_core.kit.axes import rows_innermost
from native_core.kit.integers import ceil_div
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
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import RUN_KEYS, levels_of, table
from native_cutedsl.sorting.plan import MAX_SORT_LENGTH, Results, add_sort, sorts_in_buckets
from native_ops_topk.cuda import tiling
from native_ops_topk.cuda.spec import (
    BATCH_AXES,
    Grid,
    GroupsSpec,
    Heats,
    RadixSpec,
    TopKSpec,
    TournamentSpec,
    TournamentStep,
)
from native_ops_topk.cuda.worth import no_gain_on_int64, no_gain_on_radix, no_gain_on_unsorted_bytes
from native_ops_topk.plan import NO_AXIS, Problem, describe_problem

# Picoseconds per element on an H100. _RADIX_PS is what a radix sort costs beyond our selection, per
# input element and by item size. The other two are per output element: our first sort, and each
# merge pass.
_RADIX_PS = {1: 5, 2: 10, 4: 22}
_SORT_PS, _MERGE_PS = 25, 7

# Short rows of a small input stay in the caches, where strided sweeps cost less than packing them.
_SHORT_ROW, _SMALL_BYTES = 1024, 2 << 20


def topk(
    at: Context, x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Plan | Decline:
    sorted |= at.invariant  # any other order depends on the kernel, which the batch chooses
    problem = describe_problem(x, k, dim, largest, sorted)
    if isinstance(problem, Decline):
        return problem
    if len(problem.batch) > BATCH_AXES:
        return Decline(f"the rows lie along more than {BATCH_AXES} separate axes")
    if problem.n > tiling.MAX_LENGTH or problem.rows > tiling.MAX_LENGTH:
        return Decline("a row or the batch is too long for 32-bit indices")
    if x.dtype == "int64" and (size := tiling.heat_size(problem)):
        return _by_tournament(at, x, dim % len(x.shape), problem, size)
    if x.dtype == "int64" or _sorting_is_faster(problem):
        return _by_sorting(at, x, dim % len(x.shape), problem)

    source: View | Scratch = x
    scratch, launches = list[Allocate](), list[Launch | Copy]()
    choice = tiling.register(problem, at.device)
    if choice is None and _is_worth_packing(problem):
        packed = View(x.shape, rows_innermost(x.shape, dim), x.dtype)
        problem = describe_problem(packed, k, dim, largest, sorted)
        assert isinstance(problem, Problem)
        source = Scratch(0)
        scratch.append(Allocate(packed.shape, packed.dtype, packed.strides))
        launches.append(Copy(source, x))
    choice = choice or tiling.grouped(problem, at.device) or tiling.radix(problem, at.device)
    spec, grid = choice
    if problem.stride == 1 and source is x and _buckets_are_faster(problem, spec):
        if sorts_in_buckets(x, dim % len(x.shape), at.device):
            return _by_sorting(at, x, dim % len(x.shape), problem)
    if isinstance(spec, RadixSpec) and not at.force and (reason := no_gain_on_radix(problem)):
        return reason
    is_unsorted = isinstance(spec, GroupsSpec) and not spec.sorts
    if is_unsorted and not at.force and (reason := no_gain_on_unsorted_bytes(problem)):
        return reason

    workspace = Scratch(len(scratch)) if grid.pitch else None
    if workspace:
        scratch.append(Allocate([problem.rows * grid.pitch], "uint8"))
    addresses = source, Output(0), Output(1), workspace
    launches.append(Launch(spec, [*addresses, *_scalars(problem, grid)]))
    return Plan(spec.family, problem.outputs, launches, scratch)


def _sorting_is_faster(problem: Problem) -> bool:
    """We select faster, but our merge passes grow with k, and a radix sort's do not."""
    passes = ((problem.k - 1) // RUN_KEYS).bit_length()
    merging = (_SORT_PS + _MERGE_PS * passes) * problem.k
    return problem.sorted and passes > 1 and merging > _RADIX_PS[problem.itemsize] * problem.n


def _buckets_are_faster(problem: Problem, spec: TopKSpec) -> bool:
    """On a small input, the sample sort's three launches cost less than the radix kernel's, or than
    one block's sort of thousands of winners."""
    size = problem.rows * problem.n
    return size <= 1 << 21 if isinstance(spec, RadixSpec) else size <= 1 << 19 and problem.k >= 3000


def _by_sorting(at: Context, x: View, dim: int, problem: Problem) -> Plan | Decline:
    """Sort whole rows, and write the first k of each."""
    if problem.n > MAX_SORT_LENGTH or problem.rows > MAX_SORT_LENGTH:
        return Decline("a row or the batch is too long to sort")
    if not at.force and x.dtype == "int64" and (reason := no_gain_on_int64(problem)):
        return reason
    steps = Steps(at.device)
    values, indices = (steps.output(new.shape, new.dtype, align=1) for new in problem.outputs)
    results = Results(values, indices, contiguous_strides(problem.out_shape))
    add_sort(steps, x, dim, problem.largest, problem.k, results)
    return steps.plan()


def _by_tournament(at: Context, x: View, dim: int, problem: Problem, size: int) -> Plan:
    """Sort the maxima of groups of this `size`, and then the elements of the k best groups."""
    steps, k, groups = Steps(at.device), problem.k, ceil_div(problem.n, size)
    values, indices = (steps.output(new.shape, new.dtype, align=1) for new in problem.outputs)
    is_interleaved = bool(problem.batch) and problem.batch[0].stride < problem.stride
    strides, flip = (8 * problem.stride, problem.out_stride), 0 if problem.largest else -1
    heats = Heats(problem.rows, problem.n, k, size, *strides, flip, int(is_interleaved))
    sizes = table(heats, *levels_of(problem.batch, 8, 1))

    def rows_of(length: int) -> tuple[Scratch, View]:
        shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
        rows = View(shape, rows_innermost(shape, dim), "int64")
        return steps.scratch([problem.rows * length], "int64"), rows

    (maxima, as_maxima), (candidates, as_candidates) = rows_of(groups), rows_of(k * size)
    (ranked, as_winners), (winners, _), (unused, _) = rows_of(k), rows_of(k), rows_of(k)

    def launch(step: TournamentStep, target: Output | Scratch, count: int) -> None:
        steps.launches.append(Launch(TournamentSpec(step), [x, winners, target, count, sizes]))

    launch("find_maxima", maxima, groups)
    best_groups = Results(unused, ranked, as_winners.strides)
    add_sort(steps, as_maxima, dim, problem.largest, k, best_groups, maxima)
    add_sort(steps, as_winners, dim, False, k, Results(winners, unused, as_winners.strides), ranked)
    launch("collect", candidates, k * size)
    results = Results(values, indices, contiguous_strides(problem.out_shape))
    add_sort(steps, as_candidates, dim, problem.largest, k, results, candidates)
    launch("renumber", indices, k)
    return steps.plan()._replace(kernel=TournamentSpec.family)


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


def _scalars(problem: Problem, grid: Grid) -> tuple[int, ...]:
    """The kernel's arguments after the four addresses."""
    size = problem.itemsize
    # Neighbouring rows should be neighbours in memory too.
    axes = sorted(problem.batch, key=lambda axis: axis.stride)
    axes += [NO_AXIS] * (BATCH_AXES - len(axes))
    return (
        *(problem.rows, problem.n, problem.k, problem.stride * size, problem.out_stride),
        *(axis.size for axis in axes[:-1]),
        *(axis.stride * size for axis in axes),
        *(axis.out_stride for axis in axes),
        *grid,
    )
