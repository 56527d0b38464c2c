"""The dense language models that several programs use, in bfloat16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

Builder = Callable[[str], Any]
"""Makes a transformers model on a device."""

QWEN = {  # Qwen2.5-0.5B
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


def causal_model(device: str, config: transformers.PreTrainedConfig) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)


def llama(device: str) -> Any:
    """The sizes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, pad_token_id=0, **sizes, **heads)
    return causal_model(device, config)


def qwen(device: str) -> Any:
    return causal_model(device, transformers.Qwen2Config(**QWEN, tie_word_embeddings=True))


def gpt2(device: str) -> Any:
    """Unlike the others, it calls torch's own layer norm."""
    return causal_model(device, transformers.GPT2Config(pad_token_id=0)).eval()
