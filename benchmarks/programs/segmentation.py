"""Segmentation and detection."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import transformers

from .steps import Step, fused_adamw, sgd_with_momentum, training_step

UNLABELLED = 255


def labelled_images(device: str, batch: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of 512 x 512 pixels. Labels come in patches, as objects do, and a twentieth have none."""
    patches = torch.randint(classes, (batch, 16, 16), device=device)
    patches.masked_fill_(torch.rand(patches.shape, device=device) < 0.05, UNLABELLED)
    labels = patches.repeat_interleave(32, dim=1).repeat_interleave(32, dim=2)
    return torch.randn(batch, 3, 512, 512, device=device), labels


def deeplab_training(device: str, batch: int = 16) -> Step:
    """torchvision's DeepLabV3 with a ResNet-50, on 16 images with Pascal VOC's 21 classes.

    As in torchvision's recipe, it trains with SGD and momentum, and has an auxiliary head whose
    loss counts half.
    """
    from torchvision.models.segmentation import deeplabv3_resnet50

    with torch.device(device):
        model = deeplabv3_resnet50(weights_backbone=None, num_classes=21, aux_loss=True)
    images, labels = labelled_images(device, batch, 21)

    def forward() -> torch.Tensor:
        heads = model(images)
        main, auxiliary = (
            F.cross_entropy(heads[name], labels, ignore_index=UNLABELLED) for name in ("out", "aux")
        )
        return main + 0.5 * auxiliary

    return training_step(forward, sgd_with_momentum(model.parameters()), torch.bfloat16)


def segformer_training(device: str, batch: int = 8) -> Step:
    """SegFormer-B0 on 8 images with ADE20K's 150 classes, with AdamW and clipping.

    The model and the batch are those of the segmentation example of transformers.
    """
    config = transformers.SegformerConfig(num_labels=150, semantic_loss_ignore_index=UNLABELLED)
    model = transformers.SegformerForSemanticSegmentation(config).to(device).train()
    images, labels = labelled_images(device, batch, 150)
    optimiser = fused_adamw(model.parameters())
    return training_step(
        lambda: model(images, labels=labels).loss, optimiser, torch.bfloat16, clip=True
    )


def feature_resizing(device: str, batch: int = 16, side: int = 128) -> Step:
    """Float32 maps of 64 channels learn a target of twice their size, through bilinear resizing.

    No job is only this. It shows what deterministic mode costs, where torch rewrites the resizing.
    """
    features = torch.randn(batch, 64, side, side, device=device, requires_grad=True)
    target = torch.randn(batch, 64, 2 * side, 2 * side, device=device)

    def forward() -> torch.Tensor:
        return F.mse_loss(F.interpolate(features, scale_factor=2, mode="bilinear"), target)

    return training_step(forward, sgd_with_momentum([features]))


def deformable_attention(device: str, batch: int = 2, size: tuple[int, int] = (800, 1216)) -> Step:
    """One attention layer of Deformable DETR's encoder trains on two images, in float32.

    Each pixel of four feature maps samples four points near itself from each map, for eight heads.
    """
    from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrEncoder

    # The backbone is never built. Naming one keeps transformers from looking for the default.
    config = transformers.DeformableDetrConfig(
        encoder_layers=1, backbone_config=transformers.ResNetConfig()
    )
    encoder = DeformableDetrEncoder(config).to(device)  # which sets the first sampling offsets
    attention = encoder.layers[0].self_attn

    maps = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in (8, 16, 32, 64)]
    pixels = torch.tensor([height * width for height, width in maps])
    shape = batch, int(pixels.sum()), config.d_model
    features = torch.randn(shape, device=device, requires_grad=True)  # as a backbone's output does
    unpadded = torch.ones(batch, len(maps), 2, device=device)
    arguments = {
        "attention_mask": torch.ones(shape[:2], dtype=torch.bool, device=device),
        "position_embeddings": torch.randn(shape, device=device),
        "reference_points": encoder.get_reference_points(tuple(maps), unpadded, device),
        "spatial_shapes": torch.tensor(maps, device=device),
        "spatial_shapes_list": maps,
        "level_start_index": (pixels.cumsum(0) - pixels).to(device),
    }

    def forward() -> torch.Tensor:
        features.grad = None
        attended, _ = attention(features, encoder_hidden_states=features, **arguments)
        return attended.square().mean()

    return training_step(forward, fused_adamw(attention.parameters()))
