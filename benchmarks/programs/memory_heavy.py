"""Programs that were chosen because they spend much of their time in memory-bound ops."""

from __future__ import annotations

from functools import partial

import torch
import transformers

from .steps import Step, autocast


def vae_decoding(device: str) -> Step:
    """The image decoder of Janus-Pro makes 1024 x 1024 pixels, in bfloat16."""
    from transformers.models.janus import modeling_janus

    config = transformers.JanusVQVAEConfig()
    model = modeling_janus.JanusVQVAEDecoder(config).to(device, torch.bfloat16).eval()
    latents = torch.randn(1, config.latent_channels, 64, 64, device=device).bfloat16()
    return torch.no_grad()(partial(model, latents))


def semantic_search(device: str, compiled: bool = False) -> Step:
    """The 10 nearest by cosine of a million all-MiniLM-L6-v2 embeddings, for 256 queries."""
    from torchmetrics.functional import pairwise_cosine_similarity

    def search(queries: torch.Tensor, corpus: torch.Tensor) -> object:
        return pairwise_cosine_similarity(queries, corpus).topk(10)

    vectors = (torch.randn(n, 384, device=device).bfloat16() for n in (256, 10**6))
    return partial(torch.compile(search) if compiled else search, *vectors)


def nearest_neighbours(device: str) -> Step:
    """The 100 best of a million 384-wide float16 vectors, for each of 256 queries."""
    corpus, queries = (torch.randn(n, 384, device=device).half() for n in (10**6, 256))
    return lambda: (queries @ corpus.T).topk(100)


def pruning(device: str) -> Step:
    """Wanda (Sun et al., 2023) halves each row of one layer of Llama 2 7B."""
    shapes = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
    weights = [torch.randn(shape, device=device).half() for shape in shapes]
    input_norms = [torch.rand(columns, device=device) for _, columns in shapes]

    def pruned(weight: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
        order = (weight.abs() * norms).sort(stable=True).indices
        return weight.scatter(1, order[:, : weight.shape[1] // 2], 0)

    return lambda: list(map(pruned, weights, input_norms))


def sparse_autoencoder(device: str) -> Step:
    """A training step on 4096 activations of width 768, with 32 of 32768 latents active."""
    encoder = torch.nn.Linear(768, 32768, device=device)
    decoder = torch.nn.EmbeddingBag(32768, 768, mode="sum", device=device)
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
    x = torch.randn(4096, 768, device=device)

    def step() -> None:
        with autocast(device, torch.bfloat16):
            values, latents = encoder(x).topk(32, sorted=False)
        decoded = decoder(latents, per_sample_weights=values.relu().float())
        (decoded - x).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
