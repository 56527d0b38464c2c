"""Mixtures of experts from transformers. A few of a model's layers stand for them all."""

from __future__ import annotations

import transformers

from .language_models import causal_model, tokens
from .llm_inference import prefill
from .llm_training import next_token_training
from .steps import Step, fused_adamw


def qwen3_prefill(device: str) -> Step:
    """Four of the 48 layers of Qwen3-30B-A3B, with 128 experts and 8 a token, on 8192 tokens."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=4, head_dim=128)
    return prefill(device, build=lambda device: causal_model(device, config))


def olmoe_training(device: str, batch: int = 4, length: int = 2048, layers: int = 4) -> Step:
    """Four of the 16 layers of OLMoE-1B-7B, with 64 experts and 8 a token, on 8192 tokens.

    It trains with AdamW, and its loss includes the term that balances the experts' loads.
    """
    config = transformers.OlmoeConfig(
        num_hidden_layers=layers, intermediate_size=1024, output_router_logits=True
    )
    model = causal_model(device, config).train()
    return next_token_training(model, fused_adamw(model.parameters()), tokens(model, batch, length))
