"""Training and running a classifier of 224 x 224 pixels, whatever its architecture."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F

from .steps import Step, training_step


def from_timm(device: str, name: str) -> torch.nn.Module:
    import timm

    # Weights start on the CPU, as in timm's own scripts. Meta tensors need none.
    return timm.create_model(name, device="meta" if device == "meta" else None).to(device)


def from_torchvision(device: str, name: str) -> torch.nn.Module:
    import torchvision

    return torchvision.models.get_model(name).to(device)


def classifier_training(
    model: torch.nn.Module,
    optimiser: Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer],
    batch: int,
    layout: torch.memory_format = torch.contiguous_format,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """Under autocast to `dtype`."""
    device = next(model.parameters()).device
    update = optimiser(model.to(memory_format=layout).parameters())  # type: ignore[call-overload]
    images = torch.randn(batch, 3, 224, 224, device=device).to(memory_format=layout)
    labels = torch.randint(1000, (batch,), device=device)
    return training_step(lambda: F.cross_entropy(model(images), labels), update, dtype)


def classifier_inference(model: torch.nn.Module, batch: int) -> Step:
    """With weights and images in bfloat16."""
    images = torch.randn(batch, 3, 224, 224, device=next(model.parameters()).device).bfloat16()
    return torch.no_grad()(partial(model.bfloat16().eval(), images))
