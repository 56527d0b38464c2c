"""Training dense language models with transformers."""

from __future__ import annotations

from typing import Any

import torch

from .language_models import llama, qwen, tokens
from .steps import RATE, Step, fused_adamw, training_step


def next_token_training(model: Any, optimiser: torch.optim.Optimizer, batch: torch.Tensor) -> Step:
    """Forward, backward, gradient clipping and an update."""
    return training_step(
        lambda: model(batch, labels=batch, use_cache=False).loss, optimiser, clip=True
    )


def llama_training(device: str) -> Step:
    """The Llama with SGD, on 4096 tokens."""
    model = llama(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    return next_token_training(model, optimiser, tokens(model, 4, 1024))


def fine_tuning(device: str) -> Step:
    """The Qwen with AdamW, on 8192 tokens."""
    model = qwen(device).train()
    return next_token_training(model, fused_adamw(model.parameters()), tokens(model, 4, 2048))
