"""The calls that are not known to beat aten. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.plan import Decline
from native_flydsl.device import Device
from native_ops_topk.plan import Problem
from native_ops_topk.rocm.tiling import suits_registers

# Where a radix kernel is reported to beat aten on an MI355, in float32.
RADIX_RANGES = (  # k from, k to, n from, n to
    (64, 256, 8192, 32768),
    (257, 383, 16384, 32768),
    (384, 831, 32768, 131072),
    (832, 1024, 32768, 262144),
)


def no_gain(problem: Problem, device: Device) -> Decline | None:
    in_range = suits_registers(problem) or any(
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
    failed = next((case for holds, case in conditions if not holds), None)
    return Decline(f"not known to beat aten {failed}") if failed else None
