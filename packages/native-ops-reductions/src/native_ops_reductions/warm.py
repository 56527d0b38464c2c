"""The kernels that `native-ops warm` compiles when it is given no script."""

from __future__ import annotations

from itertools import product

import torch

from native_cutedsl.device import Device
from native_ops_reductions.plan import Plan, plan_op
from native_ops_reductions.spec import Spec

_OPS = {"sum": None, "mean": None, "amax": None, "argmax": None, "linalg_vector_norm": 2}
_DTYPES = torch.float32, torch.bfloat16, torch.float16
# Heads, hidden states, a bias gradient, logits at two batch sizes, and a whole tensor.
_CALLS = [
    ((1 << 17, 128), 1),
    ((4096, 4096), 1),
    ((4096, 4096), 0),
    ((1, 1 << 17), 1),
    ((32, 1 << 17), 1),
    ((1, 1 << 25), 1),
]


def common_specs(device: Device) -> set[Spec]:
    plans = [
        plan_op(op, shape, (shape[1], 1), dtype, 0, dim, False, None, order, device, False)
        for (op, order), dtype, (shape, dim) in product(_OPS.items(), _DTYPES, _CALLS)
    ]
    return {plan.spec for plan in plans if isinstance(plan, Plan)}
