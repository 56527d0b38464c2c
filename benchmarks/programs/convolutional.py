"""Convolutional classifiers from torchvision and timm."""

from __future__ import annotations

import torch

from .classifying import classifier_inference, classifier_training, from_timm, from_torchvision
from .steps import Step, fused_adamw, sgd_with_momentum


def torchvision_training(
    device: str,
    name: str,
    layout: torch.memory_format = torch.contiguous_format,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """One of torchvision's classifiers on 256 images, with SGD and momentum."""
    model = from_torchvision(device, name)
    return classifier_training(model, sgd_with_momentum, 256, layout, dtype)


def resnet_inference(device: str, batch: int = 256) -> Step:
    """torchvision's ResNet-50 on 256 images."""
    return classifier_inference(from_torchvision(device, "resnet50"), batch)


def convnext_training(device: str) -> Step:
    """timm's convnext_tiny on 128 images, channels last, with AdamW."""
    model = from_timm(device, "convnext_tiny")
    return classifier_training(model, fused_adamw, 128, torch.channels_last)
