"""Whole models in eager mode, with and without native-ops, in alternating turns.

    python benchmarks/models.py [names...] [--turns 64] [--json FILE]

Weights are random; vocabularies and expert counts are those of the real models.
"""

from __future__ import annotations

import argparse
import gc
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
import transformers

import native_core
from native_core.commands.bench.measure import stock_torch
from native_cutedsl.cache import precompile_calls

Step = Callable[[], object]

NEW_TOKENS = 3
TURN_SECONDS = 0.05


def on_gpu(config: Any) -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, model.config.vocab_size, (batch, length), device="cuda")


@cache
def llama() -> Any:
    """The sizes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return on_gpu(transformers.LlamaConfig(vocab_size=128256, pad_token_id=0, **sizes, **heads))


def generate(batch: int, **options: Any) -> Step:
    prompts = tokens(llama(), batch, 16)
    options |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return partial(llama().generate, prompts, attention_mask=torch.ones_like(prompts), **options)


def moe_prefill() -> Step:
    """Four of the 48 layers of Qwen3-30B-A3B, with 128 experts and 8 a token, on 8192 tokens."""
    model = on_gpu(transformers.Qwen3MoeConfig(num_hidden_layers=4, head_dim=128)).eval()
    return torch.no_grad()(partial(model, tokens(model, 4, 2048), logits_to_keep=1))


def training() -> Step:
    """Forward, backward, gradient clipping and an update of the Llama, on 4096 tokens."""
    model, batch = llama(), tokens(llama(), 4, 1024)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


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
MODELS: dict[str, Callable[[], Step]] = {
    **{
        f"llama-{name}-b{batch}": partial(generate, batch, **options)
        for name, options in DECODING.items()
        for batch in (1, 32)
    },
    "qwen3-moe-prefill": moe_prefill,
    "llama-training": training,
    "sparse-autoencoder": sparse_autoencoder,
    "nearest-neighbours": nearest_neighbours,
}


def seconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def turn(step: Step, ours: bool) -> float:
    """The best of a few steps. The first is not timed: a switch makes the gate forget."""
    with nullcontext() if ours else stock_torch():
        repeats = max(round(TURN_SECONDS / seconds(step)), 2)
        return min(seconds(step) for _ in range(repeats))


def compare(step: Step, turns: int) -> dict[str, float]:
    accepted = sum(bool(record.kernel) for record in native_core.explain(step))
    times: dict[bool, list[float]] = {True: [], False: []}
    for number in range(turns):
        for ours in (True, False) if number % 2 else (False, True):
            times[ours].append(turn(step, ours))
    # Decoding is bound by the host, whose speed drifts: only neighbouring turns are compared.
    low, middle, high = quantiles(s / o for s, o in zip(times[False], times[True], strict=True))
    return {
        "stock ms": 1e3 * median(times[False]),
        "ours ms": 1e3 * median(times[True]),
        "speed-up": middle,
        "quartile 1": low,
        "quartile 3": high,
        "our calls": accepted,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(MODELS)}")
    parser.add_argument("--turns", type=int, default=64)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    torch.manual_seed(0)
    with precompile_calls():
        steps = {name: MODELS[name]() for name in options.names or MODELS}
        for step in steps.values():
            step()
    gc.freeze()  # or a full collection, longer than a step, lands in some turns
    results = {}
    for name, step in steps.items():
        results[name] = compare(step, options.turns)
        print(f"{name:20}", *(f"{what} {value:<8.4g}" for what, value in results[name].items()))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
