"""A training script's first and later steps in a new process, with and without native-ops.

python benchmarks/first_steps.py [--rounds 5]

Every process gets an empty kernel cache, as where the packages have just been installed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

LATER_STEPS = 50
STOCK = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def training() -> Callable[[], None]:
    """A step of a small transformer language model, from torch.nn alone."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    words, width = 10_000, 512
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    body = nn.TransformerEncoder(layer, 6)
    model = nn.Sequential(nn.Embedding(words, width), body, nn.Linear(width, words)).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    tokens = torch.randint(words, (32, 257), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def in_this_process() -> dict[str, float]:
    import torch

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    steps: list[Callable[[], None]] = []
    figures = {
        "set-up, s": seconds(lambda: steps.append(training())),
        "first step, s": seconds(steps[0]),
        "second step, ms": 1e3 * seconds(steps[0]),
        "later steps, ms": 1e3 * median(seconds(steps[0]) for _ in range(LATER_STEPS)),
    }
    ours = sys.modules.get("native_core")
    accepted = ours.stats()["accepted"].values() if ours else ()
    return figures | {"calls on our kernels": sum(sum(op.values()) for op in accepted)}


def in_new_process(variables: dict[str, str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | variables | {"NATIVE_OPS_CACHE_DIR": cache}
        figures: dict[str, float] = json.loads(
            subprocess.check_output([sys.executable, __file__, "--here"], env=env)
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--here", action="store_true", help="time one run, in this process")
    options = parser.parse_args()
    if options.here:
        return print(json.dumps(in_this_process()))

    in_new_process(STOCK)  # which brings torch's libraries into the page cache
    runs: dict[str, list[dict[str, float]]] = {"stock": [], "ours": []}
    for number in range(options.rounds):
        for side in sorted(runs, reverse=number % 2 == 0):
            runs[side].append(in_new_process(STOCK if side == "stock" else {}))
    for figure in runs["stock"][0]:
        for side, own in runs.items():
            values = sorted(run[figure] for run in own)
            spread = f"{values[0]:.4g} to {values[-1]:.4g}"
            print(f"{figure:22}{side:7}{median(values):8.4g}  ({spread})")


if __name__ == "__main__":
    main()
