"""Time programs under plain `torch.compile`, under our backend for it, and eagerly.

python benchmarks/compiled.py [names...] [--turns 12] [--mode MODE] [--json FILE]

native-ops is installed in all three. A training step is compiled up to its loss, which also
compiles the backward pass, and not the optimiser.

Torch 2.11's Inductor fails on the sampler as it fuses its `cumsum`. That op is then left whole on
both sides, which is the least change that we found to compile.
"""

from __future__ import annotations

import argparse
import gc
import json
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pairs
import torch
from models import TURN_SECONDS, cell, our_calls, seconds
from programs import PROGRAMS, Step
from torch._inductor import lowering

from native_cutedsl.cache import precompile_calls

# Four on which fusion should win, and so the backend must not lose, and four with calls to keep.
USUAL = [
    *("fine-tuning", "prefill", "swin-inference", "resnet-training"),
    *("vae-decoding", "gcn-training", "sampling", "log-probabilities"),
]


def cumsum_left_whole() -> AbstractContextManager[object]:
    op = torch.ops.aten.cumsum.default
    return patch.dict(lowering.lowerings, {op: lowering.fallback_handler(op, False)})


def measure(step: Step, turns: int, mode: str | None = None) -> dict[str, Any]:
    torch.compiler.reset()
    plain, ours = (torch.compile(step, backend=b, mode=mode) for b in ("inductor", "native_ops"))
    with precompile_calls():
        step()
    for way in [plain, ours] * 3:  # a second step may compile again, and a third capture a graph
        way()
    steps = max(round(TURN_SECONDS / seconds(plain)), 1)

    def turn(way: Step) -> float:
        return min(seconds(way) for _ in range(steps))

    with torch.compiler.set_stance("fail_on_recompile"):
        times = pairs.compare(partial(turn, plain), partial(turn, ours), turns)
        eager = pairs.compare(partial(turn, step), partial(turn, ours), turns)
        more_calls = our_calls(ours) - our_calls(plain)
    return {
        "eager ms": 1e3 * eager.stock_seconds,
        "plain ms": 1e3 * times.stock_seconds,
        "backend ms": 1e3 * times.our_seconds,
        "over plain": times.speedup.median,
        "95% interval": times.speedup[1:],
        "control's 95% interval": times.control[1:],
        "over eager": eager.speedup.median,
        "calls kept": more_calls,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--turns", type=int, default=12, help="best a multiple of 6")
    parser.add_argument("--mode", help="of torch.compile; a CUDA graph's replays count no calls")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(sorted(unknown))}")
    if options.turns < pairs.FEWEST:
        parser.error(f"an interval needs at least {pairs.FEWEST} turns")

    results = {}
    for name in options.names:
        gc.collect()
        torch.manual_seed(0)
        with cumsum_left_whole() if name == "sampling" else nullcontext():
            results[name] = measure(PROGRAMS[name]("cuda"), options.turns, options.mode)
        print(f"{name}:", ", ".join(f"{what} {cell(v)}" for what, v in results[name].items()))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
