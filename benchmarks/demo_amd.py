"""Run the AMD top-k kernels' gfx950 machine code on the CPU, and check it against torch.topk."""

import torch

from native_core.runtime.planner import Planner
from native_flydsl.backend import BACKEND
from native_flydsl.testing import Emulator
from native_ops_topk.ops import OPS

CALLS = [  # rows, n, k
    (5, 1024, 8),
    (3, 8192, 16),
    (2, 32768, 64),
    (2, 32769, 513),
]


def main() -> None:
    print("AMD top-k: gfx950 machine code, run in an emulator. This checks results, not speed.")
    print(f"{'call':<28}{'kernel':<10}{'VGPRs':>5}{'LDS bytes':>11}{'spills':>8}  torch.topk")
    generator = torch.Generator().manual_seed(0)
    with Emulator("gfx950", compute_units=2) as gpu:
        topk = Planner(OPS[0], "topk", BACKEND, in_invariant_mode=lambda: False)
        for rows, n, k in CALLS:
            # Distinct values, because torch.topk leaves the order of ties open.
            x = torch.randperm(rows * n, generator=generator).view(rows, n) - rows * n / 2
            call = topk.plan(x, k)
            torch.testing.assert_close(
                topk.run(call, x, k), tuple(torch.topk(x, k)), rtol=0, atol=0
            )
            report = gpu.launches[-1].kernel.metadata
            spills = report[".vgpr_spill_count"] + report[".sgpr_spill_count"]
            print(
                f"{f'topk({rows} x {n}, k={k})':<28}{call.kernel:<10}{report['.vgpr_count']:>5}"
                f"{report['.group_segment_fixed_size']:>11}{spills:>8}  identical"
            )


if __name__ == "__main__":
    main()
