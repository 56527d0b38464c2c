"""Which kernel takes a top-k on an AMD GPU, and how. Pure, and free of the DSL."""

from __future__ import annotations

from native_core.kit.axes import Axis
from native_core.kit.plan import Context, Decline, Launch, Output, Plan, View
from native_flydsl.device import Device, fits_int32_buffer_span
from native_ops_topk.plan import NO_AXIS, Problem, describe_problem
from native_ops_topk.rocm.spec import RadixSpec, RegisterSpec
from native_ops_topk.rocm.tiling import radix_tiling, suits_registers
from native_ops_topk.rocm.worth import no_gain

ARCHES = ("gfx950", "gfx942")
DTYPES = ("float32", "float16", "bfloat16", "int32")


MAX_K = 1024  # the radix kernel sorts one key per thread
MAX_N = 2**18  # a key has 18 bits of index
_GRID_AXES = 3


def topk(
    at: Context, x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Plan | Decline:
    sorted |= at.invariant  # any other order depends on the kernel, which the batch chooses
    problem = describe_problem(x, k, dim, largest, sorted)
    if isinstance(problem, Decline):
        return problem
    if limit := _unsupported(problem, at.device):
        return Decline(limit)
    if not at.force and (reason := no_gain(problem, at.device)):
        return reason

    grid = _grid(problem)
    spec: RegisterSpec | RadixSpec
    if suits_registers(problem):
        spec, group_bits = RegisterSpec(problem.dtype, largest, problem.n, k), 0
    else:
        threads, group_bits = radix_tiling(problem)
        if grid[0].size * threads >= 2**32:
            return Decline("more rows than HIP launches at once")
        spec = RadixSpec(problem.dtype, largest, threads)
    scalars = (
        *(problem.n, k, group_bits),
        *(axis.size for axis in grid),
        *(axis.stride for axis in grid),
        *(axis.out_stride for axis in grid),
    )
    return Plan(spec.family, problem.outputs, [Launch(spec, [x, Output(0), Output(1), *scalars])])


def _grid(problem: Problem) -> list[Axis]:
    """The leading dims that the grid's x, y and z walk."""
    # HIP allows only 65535 blocks along y and z, which the second largest of these cannot exceed.
    axes = sorted(problem.batch, key=lambda axis: -axis.size)
    return axes + [NO_AXIS] * (_GRID_AXES - len(axes))


def _unsupported(problem: Problem, device: Device) -> str | None:
    """Why the kernels cannot do this."""
    if device.arch not in ARCHES:
        return f"no kernels for {device.arch}"
    if problem.dtype not in DTYPES:
        return f"no AMD kernel for {problem.dtype}"
    if problem.stride != 1 or problem.out_stride != 1:
        return "the dim is not a contiguous last dim"
    if len(problem.batch) > _GRID_AXES:
        return f"the leading dims need more than {_GRID_AXES} strides"
    if not 1 <= problem.k <= min(problem.n, MAX_K) or problem.n > MAX_N:
        return f"k is not in 1..{MAX_K}, or n is above {MAX_N}"
    if not fits_int32_buffer_span(problem.rows, problem.n, problem.itemsize):
        return "the input is empty, or 4 GiB or more"
    if not fits_int32_buffer_span(problem.rows, problem.k, 8):
        return "the indices are 4 GiB or more"
    return None
