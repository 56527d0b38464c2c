"""`torch.median(x)` by selection. Torch loads this module as it starts, so it imports little."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from native_core.plugin import Decline, register_planned_override, settings

if TYPE_CHECKING:
    from torch import Tensor

MIN_ELEMENTS = 4096  # a speed threshold: small calls cannot repay the trip through Python


class Plan(NamedTuple):
    kernel: str
    middle: int


def is_float32(x: Tensor) -> bool:
    import torch

    return x.dtype == torch.float32


def plan(x: Tensor) -> Plan | Decline:
    if not is_float32(x):
        return Decline("only float32 is supported")
    if x.numel() == 0:
        return Decline("the input is empty")
    if x.numel() < MIN_ELEMENTS and not settings.force:
        return Decline("too small to gain")
    return Plan("partition", middle=(x.numel() - 1) // 2)  # aten takes the lower of two middles


def run(plan: Plan, x: Tensor) -> Tensor:
    import numpy as np

    values = np.partition(x.detach().numpy(), (plan.middle, -1), axis=None)
    # NumPy orders NaN last, and one NaN makes aten's median NaN.
    return x.new_full((), float(values[-1] if np.isnan(values[-1]) else values[plan.middle]))


def register() -> None:
    register_planned_override("numpy", "aten", "median", "CPU", plan, run, traceable=is_float32)
