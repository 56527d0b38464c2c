"""Which kernel takes a top-k on an AMD GPU, and how. Pure, and free of the DSL."""

from __future__ import annotations

from native_core.kit.axes import Axis
from native_core.kit.integers import ceil_div, greatest, isqrt, least, power_above
from native_core.kit.plan import Context, Decline, Launch, Output, Plan, View
from native_flydsl.device import Device, fits_int32_buffer_span
from native_ops_topk.problem import NO_AXIS, Problem, describe_problem
from native_ops_topk.rocm.specs import GROUPS_PER_THREAD, Radix, Register

ARCHES = ("gfx950", "gfx942")
DTYPES = ("float32", "float16", "bfloat16", "int32")

# Where kernels of these kinds are reported to beat aten on an MI355, in float32.
REGISTER_K = (2, 4, 8, 16)
REGISTER_N = (1024, 2048, 4096, 8192)
RADIX_RANGES = (  # k from, k to, n from, n to
    (64, 256, 8192, 32768),
    (257, 383, 16384, 32768),
    (384, 831, 32768, 131072),
    (832, 1024, 32768, 262144),
)

MAX_K = 1024  # the radix kernel sorts one key per thread
MAX_N = 2**18  # a key has 18 bits of index
_MAX_LANES = 16  # a group's best value is found within one DPP row
_MIN_THREADS = 256  # a wave for each SIMD of a compute unit
_GRID_AXES = 3


def topk(
    at: Context, x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Plan | Decline:
    sorted |= at.invariant  # any other order depends on the kernel, which the batch chooses
    problem = describe_problem(x, k, dim, largest, sorted)
    if isinstance(problem, Decline):
        return problem
    reason = _unsupported(problem, at.device)
    if reason := reason or (None if at.force else _unproven(problem, at.device)):
        return Decline(reason)

    grid = _grid(problem)
    spec: Register | Radix
    if _suits_registers(problem):
        spec, log_lanes = Register(problem.dtype, largest, problem.n, k), 0
    else:
        threads, log_lanes = _radix_shape(problem)
        if grid[0].size * threads >= 2**32:
            return Decline("more rows than HIP launches at once")
        spec = Radix(problem.dtype, largest, threads)
    scalars = (
        *(problem.n, k, log_lanes),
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


def _unproven(problem: Problem, device: Device) -> str | None:
    """Why the kernels are not known to beat aten here. NATIVE_OPS_FORCE=1 overrides this."""
    in_range = _suits_registers(problem) or any(
        k_from <= problem.k <= k_to and n_from <= problem.n <= n_to
        for k_from, k_to, n_from, n_to in RADIX_RANGES
    )
    conditions = (
        (device.arch == "gfx950", f"on {device.arch}"),
        (problem.dtype == "float32", f"for {problem.dtype}"),
        (problem.largest, "for largest=False"),
        (problem.sorted, "for sorted=False"),
        (in_range, "for this k and n"),
        (problem.rows >= device.compute_units, "with fewer rows than compute units"),
    )
    return next((f"not known to beat aten {case}" for holds, case in conditions if not holds), None)


def _suits_registers(problem: Problem) -> bool:
    return problem.k in REGISTER_K and problem.n in REGISTER_N


def _radix_shape(problem: Problem) -> tuple[int, int]:
    """The block size, and the logarithm of the vectors in a group."""
    width = 16 // problem.itemsize
    vectors = problem.n // width
    needed = greatest(_MIN_THREADS, problem.k, ceil_div(vectors // _MAX_LANES, GROUPS_PER_THREAD))
    threads = power_above(needed)
    # Selection visits n / size groups and then k * size elements, which balance at sqrt(n / k).
    lanes = least(greatest(isqrt(problem.n // problem.k) // width, 1), _MAX_LANES)
    log_lanes = lanes.bit_length() - 1
    while vectors >> log_lanes > GROUPS_PER_THREAD * threads:
        log_lanes += 1
    return threads, log_lanes
