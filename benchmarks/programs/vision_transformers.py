"""Vision transformers from timm and transformers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import transformers

from .classifying import classifier_inference, classifier_training, from_timm
from .steps import Step, fused_adamw


def vit_training(device: str, batch: int = 128) -> Step:
    """timm's vit_base_patch16_224 on 128 images, with AdamW."""
    return classifier_training(from_timm(device, "vit_base_patch16_224"), fused_adamw, batch)


def swin_inference(device: str) -> Step:
    """timm's swin_tiny_patch4_window7_224 on 128 images."""
    return classifier_inference(from_timm(device, "swin_tiny_patch4_window7_224"), 128)


def clip_embedding(device: str, batch: int = 256) -> Step:
    """CLIP ViT-B/32 makes unit vectors of 256 images, in float16."""
    with torch.device(device):
        model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig())
    model.half().eval()
    images = torch.randn(batch, 3, 224, 224, device=device).half()
    return torch.no_grad()(lambda: F.normalize(model(images).image_embeds))
