"""Reading, generating and scoring text with transformers."""

from __future__ import annotations

import random
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from .language_models import QWEN, Builder, llama, qwen, tokens
from .steps import Step

NEW_TOKENS = 3
DECODING: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "top_k": 50},
    "beams": {"do_sample": False, "num_beams": 4},
}


def generate(device: str, batch: int, build: Builder = llama, **options: Any) -> Step:
    prompts = tokens(model := build(device), batch, 16)
    options |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), **options)


def prefill(device: str, prompts: int = 4, length: int = 2048, build: Builder = llama) -> Step:
    """A model reads some prompts."""
    model = build(device).eval()
    return torch.no_grad()(partial(model, tokens(model, prompts, length), logits_to_keep=1))


def log_probabilities(device: str) -> Step:
    """What PPO and GRPO want of the Qwen for 8 responses of 1024 tokens."""
    model = qwen(device).eval()
    batch = tokens(model, 8, 1024)

    @torch.no_grad()
    def step() -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(batch, use_cache=False).logits[:, :-1].float()
        chosen = logits.log_softmax(-1).gather(-1, batch[:, 1:, None])
        return chosen, logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)

    return step


def sampling(device: str) -> Step:
    """The sampler of `generate` alone, with the settings of Qwen2.5-Instruct, at batch 64."""
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    logits = 3 * torch.randn(64, QWEN["vocab_size"], device=device)
    so_far = torch.zeros(64, 1, dtype=torch.int64, device=device)
    return lambda: warpers(so_far, logits).softmax(-1).multinomial(1)


def new_lengths(device: str) -> Step:
    """BERT-base embeds 16 batches of 32 texts, each batch of another length."""
    with torch.device(device):
        model = transformers.BertModel(transformers.BertConfig()).bfloat16().eval()
    batches = [tokens(model, 32, length) for length in random.Random(0).sample(range(8, 256), 16)]
    return torch.no_grad()(lambda: [F.normalize(model(batch)[0].mean(1)) for batch in batches])
