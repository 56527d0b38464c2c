"""What a program is, and the training step that most of them share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch

Step = Callable[[], object]
Program = Callable[[str], Step]
"""Sets itself up on a device, and returns a step. Tests name "meta" or "cpu" as the device."""

RATE = 1e-6
"""Timing repeats one batch hundreds of times. So low a learning rate keeps those steps alike."""


def autocast(device: str, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Does nothing without a dtype, or on meta tensors, which have no autocast."""
    if dtype is None or device == "meta":
        return nullcontext()
    return torch.autocast(device, dtype)


def fused_adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=RATE, fused=True)


def sgd_with_momentum(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=RATE, momentum=0.9)


def training_step(
    forward: Callable[[], torch.Tensor],
    optimiser: torch.optim.Optimizer,
    dtype: torch.dtype | None = None,
    clip: bool = False,
) -> Step:
    """`forward` gives the loss, under autocast to `dtype`. `clip` limits the gradients' norm."""
    parameters = [p for group in optimiser.param_groups for p in group["params"]]
    device = parameters[0].device.type

    @torch.compiler.disable  # as in a script that compiles only its model
    def update(loss: torch.Tensor) -> torch.Tensor:
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    def step() -> torch.Tensor:
        with autocast(device, dtype):
            loss = forward()
        return update(loss)

    return step


def power_law_ids(high: int, *shape: int, exponent: float = 1.0) -> torch.Tensor:
    """Below `high`, on the CPU. The r-th commonest has a chance in proportion to r ** -exponent."""
    chances = torch.arange(1, high + 1, dtype=torch.float64).pow(-exponent).cumsum(0)
    ranks = torch.searchsorted(chances, chances[-1] * torch.rand(shape, dtype=torch.float64))
    return torch.randperm(high)[ranks]  # so that common ids are not neighbours in memory
