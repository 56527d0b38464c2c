"""The programs that models.py times. Each function sets one up, and returns a step of it.

Weights and inputs are random. Sizes are those of the public models that are named.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers.models.janus import modeling_janus

Step = Callable[[], object]

NEW_TOKENS = 3
QWEN = {  # Qwen2.5-0.5B
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


def on_gpu(config: Any) -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, model.config.vocab_size, (batch, length), device="cuda")


def llama() -> Any:
    """The sizes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return on_gpu(transformers.LlamaConfig(vocab_size=128256, pad_token_id=0, **sizes, **heads))


def qwen() -> Any:
    return on_gpu(transformers.Qwen2Config(**QWEN, tie_word_embeddings=True))


def gpt2() -> Any:
    """Unlike the others, it calls torch's own layer norm."""
    return on_gpu(transformers.GPT2Config(pad_token_id=0)).eval()


def generate(batch: int, make: Callable[[], Any] = llama, **options: Any) -> Step:
    prompts = tokens(model := make(), batch, 16)
    options |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), **options)


def moe_prefill() -> Step:
    """Four of the 48 layers of Qwen3-30B-A3B, with 128 experts and 8 a token, on 8192 tokens."""
    model = on_gpu(transformers.Qwen3MoeConfig(num_hidden_layers=4, head_dim=128)).eval()
    return torch.no_grad()(partial(model, tokens(model, 4, 2048), logits_to_keep=1))


def llm_training(model: Any, optimiser: torch.optim.Optimizer, batch: torch.Tensor) -> Step:
    """Forward, backward, gradient clipping and an update."""

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def training() -> Step:
    """The Llama with SGD, on 4096 tokens."""
    model = llama()
    return llm_training(model, torch.optim.SGD(model.parameters(), lr=1e-6), tokens(model, 4, 1024))


def fine_tuning() -> Step:
    """The Qwen with AdamW, on 8192 tokens."""
    model = qwen().train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    return llm_training(model, optimiser, tokens(model, 4, 2048))


def prefill(prompts: int = 4, length: int = 2048, build: Callable[[], Any] = llama) -> Step:
    """A model reads some prompts."""
    model = build().eval()
    return torch.no_grad()(partial(model, tokens(model, prompts, length), logits_to_keep=1))


def log_probabilities() -> Step:
    """What PPO and GRPO want of the Qwen for 8 responses of 1024 tokens."""
    model = qwen().eval()
    batch = tokens(model, 8, 1024)

    @torch.no_grad()
    def step() -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(batch, use_cache=False).logits[:, :-1].float()
        chosen = logits.log_softmax(-1).gather(-1, batch[:, 1:, None])
        return chosen, logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)

    return step


def sampling() -> Step:
    """The sampler of `generate` alone, with the settings of Qwen2.5-Instruct, at batch 64."""
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    logits = 3 * torch.randn(64, QWEN["vocab_size"], device="cuda")
    so_far = torch.zeros(64, 1, dtype=torch.int64, device="cuda")
    return lambda: warpers(so_far, logits).softmax(-1).multinomial(1)


def from_timm(name: str) -> torch.nn.Module:
    import timm

    return timm.create_model(name).to("cuda")


def image_training(
    model: torch.nn.Module,
    optimiser: Callable[..., torch.optim.Optimizer],
    batch: int,
    layout: torch.memory_format,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """A classifier of 224 x 224 pixels, under autocast."""
    update = optimiser(model.to(memory_format=layout).parameters())
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=layout)
    labels = torch.randint(1000, (batch,), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        update.step()
        update.zero_grad()

    return step


def convnext_training() -> Step:
    """timm's convnext_tiny on 128 images, channels last, with AdamW."""
    optimiser = partial(torch.optim.AdamW, lr=1e-6, fused=True)
    return image_training(from_timm("convnext_tiny"), optimiser, 128, torch.channels_last)


def torchvision_training(
    name: str,
    layout: torch.memory_format = torch.contiguous_format,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """One of torchvision's classifiers on 256 images, with SGD and momentum."""
    import torchvision

    model = torchvision.models.get_model(name).to("cuda")
    optimiser = partial(torch.optim.SGD, lr=1e-6, momentum=0.9)
    return image_training(model, optimiser, 256, layout, dtype)


def swin_inference() -> Step:
    """timm's swin_tiny_patch4_window7_224 on 128 images, in bfloat16."""
    model = from_timm("swin_tiny_patch4_window7_224").bfloat16().eval()
    return torch.no_grad()(partial(model, torch.randn(128, 3, 224, 224, device="cuda").bfloat16()))


def vae_decoding() -> Step:
    """The image decoder of Janus-Pro makes 1024 x 1024 pixels, in bfloat16."""
    config = transformers.JanusVQVAEConfig()
    model = modeling_janus.JanusVQVAEDecoder(config).to("cuda", torch.bfloat16).eval()
    latents = torch.randn(1, config.latent_channels, 64, 64, device="cuda").bfloat16()
    return torch.no_grad()(partial(model, latents))


def semantic_search(compiled: bool = False) -> Step:
    """The 10 nearest by cosine of a million all-MiniLM-L6-v2 embeddings, for 256 queries."""
    from torchmetrics.functional import pairwise_cosine_similarity

    def search(queries: torch.Tensor, corpus: torch.Tensor) -> object:
        return pairwise_cosine_similarity(queries, corpus).topk(10)

    vectors = (torch.randn(n, 384, device="cuda").bfloat16() for n in (256, 10**6))
    return partial(torch.compile(search) if compiled else search, *vectors)


def pruning() -> Step:
    """Wanda (Sun et al., 2023) halves each row of one layer of Llama 2 7B."""
    shapes = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
    weights = [torch.randn(shape, device="cuda").half() for shape in shapes]
    input_norms = [torch.rand(columns, device="cuda") for _, columns in shapes]

    def pruned(weight: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
        order = (weight.abs() * norms).sort(stable=True).indices
        return weight.scatter(1, order[:, : weight.shape[1] // 2], 0)

    return lambda: list(map(pruned, weights, input_norms))


def new_lengths() -> Step:
    """BERT-base embeds 16 batches of 32 texts, each batch of another length."""
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).bfloat16().eval()
    batches = [tokens(model, 32, length) for length in random.Random(0).sample(range(8, 256), 16)]
    return torch.no_grad()(lambda: [F.normalize(model(batch)[0].mean(1)) for batch in batches])


def sparse_autoencoder() -> Step:
    """A training step on 4096 activations of width 768, with 32 of 32768 latents active."""
    encoder = torch.nn.Linear(768, 32768, device="cuda")
    decoder = torch.nn.EmbeddingBag(32768, 768, mode="sum", device="cuda")
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
    x = torch.randn(4096, 768, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            values, latents = encoder(x).topk(32, sorted=False)
        decoded = decoder(latents, per_sample_weights=values.relu().float())
        (decoded - x).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def nearest_neighbours() -> Step:
    """The 100 best of a million 384-wide float16 vectors, for each of 256 queries."""
    corpus, queries = (torch.randn(n, 384, device="cuda").half() for n in (10**6, 256))
    return lambda: (queries @ corpus.T).topk(100)


DECODING: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "top_k": 50},
    "beams": {"do_sample": False, "num_beams": 4},
}
PROGRAMS: dict[str, Callable[[], Step]] = {
    "fine-tuning": fine_tuning,
    "prefill": prefill,
    "log-probabilities": log_probabilities,
    "sampling": sampling,
    "convnext-training": convnext_training,
    "resnet-training": partial(torchvision_training, "resnet50"),
    "resnet-training-last": partial(torchvision_training, "resnet50", torch.channels_last),
    "resnet-training-float16": partial(torchvision_training, "resnet50", dtype=torch.float16),
    "mobilenet-training": partial(torchvision_training, "mobilenet_v3_large"),
    "swin-inference": swin_inference,
    "vae-decoding": vae_decoding,
    "semantic-search": semantic_search,
    "pruning": pruning,
    "new-lengths": new_lengths,
    "short-prefill": partial(prefill, 1, 1200),  # we take its calls, but the host bounds it
    "short-prefill-qwen": partial(prefill, 1, 3000, qwen),
    "tiny-prefill": partial(prefill, 1, 300),  # we decline them all
    "semantic-search-compiled": partial(semantic_search, compiled=True),
    **{
        f"llama-{name}-b{batch}": partial(generate, batch, **options)
        for name, options in DECODING.items()
        for batch in (1, 32)
    },
    "gpt2-greedy-b1": partial(generate, 1, gpt2, do_sample=False),  # its tiny norms are ours
    "qwen3-moe-prefill": moe_prefill,
    "llama-training": training,
    "sparse-autoencoder": sparse_autoencoder,
    "nearest-neighbours": nearest_neighbours,
}
