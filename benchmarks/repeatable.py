"""Time training programs in deterministic mode, and see whether they repeat bit for bit.

python benchmarks/repeatable.py [names...] [--turns 12] [--json FILE]

The speed-up is over stock PyTorch outside that mode, which is what a user would give up.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pairs
import torch
from models import cell, turn
from programs import PROGRAMS, Program
from torch.optim.optimizer import register_optimizer_step_post_hook

from native_cutedsl.cache import precompile_calls

USUAL = [
    *("gcn-training", "gat-training", "hash-grid-training"),
    *("deeplab-training", "segformer-training", "deformable-attention", "feature-resizing"),
]
STEPS = 5


@contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def weights_after_training(program: Program) -> str:
    """A digest of every weight after each of a few steps, from one seed."""
    digest = hashlib.sha256()

    def note(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
            digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy())

    torch.manual_seed(0)
    step = program("cuda")
    with register_optimizer_step_post_hook(note):
        for _ in range(STEPS):
            step()
    if digest.digest() == hashlib.sha256().digest():
        raise SystemExit("this program trains nothing")
    return digest.hexdigest()


def milliseconds_in_the_mode(stock: Callable[[], float]) -> float:
    """Infinite if stock PyTorch refuses, as it does for the gradient of `grid_sample`."""
    try:
        with deterministic():
            return 1e3 * min(stock(), stock())
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        return math.inf


def measure(program: Program, turns: int) -> dict[str, Any]:
    step = program("cuda")
    stock, ours = partial(turn, step, 1, False), deterministic()(partial(turn, step, 1, True))
    with precompile_calls(), deterministic():
        step()
    with deterministic():
        repeats = weights_after_training(program) == weights_after_training(program)
    stock_deterministic = milliseconds_in_the_mode(stock)
    times = pairs.compare(stock, ours, turns)
    return {
        "stock ms": 1e3 * times.stock_seconds,
        "stock deterministic ms": stock_deterministic,
        "ours deterministic ms": 1e3 * times.our_seconds,
        "speed-up": times.speedup.median,
        "95% interval": times.speedup[1:],
        "repeats": repeats,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--turns", type=int, default=12, help="best a multiple of 6")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(sorted(unknown))}")
    if options.turns < pairs.FEWEST:
        parser.error(f"an interval needs at least {pairs.FEWEST} turns")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which that mode asks for

    results = {}
    for name in options.names:
        results[name] = measure(PROGRAMS[name], options.turns)
        print(f"{name}:", ", ".join(f"{what} {cell(v)}" for what, v in results[name].items()))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if not all(result["repeats"] for result in results.values()):
        raise SystemExit("a program did not repeat")


if __name__ == "__main__":
    main()
