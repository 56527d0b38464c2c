"""The kernels that `native-ops warm` compiles when it is given no script."""

from __future__ import annotations

from itertools import product

import torch

from native_core.plugin import Decline
from native_cutedsl.device import Device
from native_ops_topk.cuda.plan import plan
from native_ops_topk.cuda.specs import Spec
from native_ops_topk.problem import describe_problem
from native_ops_topk.workloads import topk_arguments, workloads

_DTYPES = ["float32", "bfloat16", "float16"]
_BATCH_SCALES = [1 / 64, 1 / 8, 1, 8]


def common_specs(device: Device) -> set[Spec]:
    """Those of the benchmark's workloads, in each float type and at a range of batch sizes."""
    specs = set()
    for workload in workloads():
        arguments = topk_arguments(workload.function(), torch.empty(workload.shape, device="meta"))
        for dtype, scale in product(_DTYPES, _BATCH_SCALES):
            x = torch.empty(
                max(round(workload.shape[0] * scale), 1), *workload.shape[1:], device="meta"
            )
            problem = describe_problem(x.shape, x.stride(), dtype, *arguments)
            chosen = problem if isinstance(problem, Decline) else plan(problem, device)
            if not isinstance(chosen, Decline):
                specs.add(chosen.spec)
    return specs
