"""Which kernel takes a top-k on an AMD GPU, and how. Pure, and free of the DSL."""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple

from native_core.kit.integers import ceil_div, power_above
from native_core.plugin import Decline
from native_flydsl.device import Device, fits_int32_buffer_span
from native_ops_topk.problem import Axis, Problem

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
GROUPS_PER_THREAD = 8  # keeps a full block's LDS under the 64 KB of gfx942
_MAX_LANES = 16  # a group's best value is found within one DPP row
_MIN_THREADS = 256  # a wave for each SIMD of a compute unit
_GRID_AXES = 3


@dataclass(frozen=True)
class Register:
    dtype: str
    largest: bool
    n: int
    k: int

    def build(self) -> Any:
        from native_ops_topk.rocm import register

        return register.build(self)


@dataclass(frozen=True)
class Radix:
    """n and k are run-time values, so three block sizes cover them all."""

    dtype: str
    largest: bool
    threads: int

    def build(self) -> Any:
        from native_ops_topk.rocm import radix

        return radix.build(self)


class Plan(NamedTuple):
    kernel: str
    spec: Register | Radix
    log_lanes: int
    """The radix kernel's groups are 2**log_lanes vectors of 16 bytes."""
    grid: tuple[Axis, ...]
    """The leading dims that the grid's x, y and z walk."""


def plan(problem: Problem, device: Device, force: bool) -> Plan | Decline:
    reason = _unsupported(problem, device) or (None if force else _unproven(problem, device))
    if reason:
        return Decline(reason)
    # HIP allows only 65535 blocks along y and z, which the second largest of these cannot exceed.
    axes = sorted(problem.batch, key=lambda axis: -axis.size)
    grid = (*axes, *[Axis(1, 0, 0)] * (_GRID_AXES - len(axes)))
    if _suits_registers(problem):
        spec = Register(problem.dtype, problem.largest, problem.n, problem.k)
        return Plan("register", spec, 0, grid)
    threads, log_lanes = _radix_shape(problem)
    if grid[0].size * threads >= 2**32:
        return Decline("more rows than HIP launches at once")
    return Plan("radix", Radix(problem.dtype, problem.largest, threads), log_lanes, grid)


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
    gates = (
        (device.arch == "gfx950", f"on {device.arch}"),
        (problem.dtype == "float32", f"for {problem.dtype}"),
        (problem.largest, "for largest=False"),
        (problem.sorted, "for sorted=False"),
        (in_range, "for this k and n"),
        (problem.rows >= device.compute_units, "with fewer rows than compute units"),
    )
    return next((f"not known to beat aten {case}" for holds, case in gates if not holds), None)


def _suits_registers(problem: Problem) -> bool:
    return problem.k in REGISTER_K and problem.n in REGISTER_N


def _radix_shape(problem: Problem) -> tuple[int, int]:
    """The block size, and the logarithm of the vectors in a group."""
    width = 16 // problem.itemsize
    vectors = problem.n // width
    least = max(_MIN_THREADS, problem.k, ceil_div(vectors // _MAX_LANES, GROUPS_PER_THREAD))
    threads = power_above(least)
    # Selection visits n / size groups and then k * size elements, which balance at sqrt(n / k).
    log_lanes = min(max(isqrt(problem.n // problem.k) // width, 1), _MAX_LANES).bit_length() - 1
    while vectors >> log_lanes > GROUPS_PER_THREAD * threads:
        log_lanes += 1
    return threads, log_lanes
