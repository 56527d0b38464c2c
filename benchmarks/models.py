"""Time the whole programs of programs/, with and without native-ops.

python benchmarks/models.py [names... | --headline] [--turns 60] [--json FILE] [--profile]

A run that includes the whole headline set ends with a summary of that set's speed-ups.
"""

from __future__ import annotations

import argparse
import gc
import json
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import pairs
import torch
from programs import HEADLINE, PROGRAMS, Program, Step

from native_core import disabled
from native_core.kit.replaying import accepted
from native_core.routing.startup import active_registry
from native_core.tools.bench.baseline import bypassed
from native_core.tools.console import plain_console
from native_core.tools.report import tables
from native_core.tools.report.collect import Report
from native_cutedsl.cache import precompile_calls

TURN_SECONDS = 0.05
"""Short turns leave the host less time to drift."""


def seconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def turn(step: Step, steps: int, ours: bool) -> float:
    with bypassed(sham=ours):
        return min(seconds(step) for _ in range(steps))


def our_calls(step: Step) -> int:
    before = accepted()
    step()
    return accepted() - before


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def show_profile(step: Step) -> None:
    report = Report(active_registry())
    with report.watching():
        step()
    tables.show(report.document(), plain_console())


def measure(program: Program, turns: int, profile: bool = False) -> dict[str, Any]:
    with disabled():  # a switch ends the following of the last program's large calls
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()
    torch.manual_seed(0)
    left_over = torch.cuda.memory_allocated()
    with precompile_calls():
        (step := program("cuda"))()
        step()  # whose first calls may follow the last ones of the step before
    if profile:
        show_profile(step)
    usual = our_calls(step)
    if (in_turn := our_calls(partial(turn, step, 1, ours=True))) != usual:
        raise RuntimeError(f"a turn has {in_turn} calls on our kernels, and a step {usual}")
    gc.freeze()  # or a full collection, longer than a step, lands in some turns
    # Both sides take as many steps, since the best of more is lower.
    steps = max(round(TURN_SECONDS / turn(step, 2, ours=False)), 1)
    stock, ours = (partial(turn, step, steps, ours) for ours in (False, True))
    times = pairs.compare(stock, ours, turns)
    return {
        "stock ms": 1e3 * times.stock_seconds,
        "ours ms": 1e3 * times.our_seconds,
        "speed-up": times.speedup.median,
        "95% interval": times.speedup[1:],
        "control": times.control.median,
        "control's 95% interval": times.control[1:],
        "stock peak MB": (bypassed()(peak_bytes)(step) - left_over) / 1e6,
        "our peak MB": (peak_bytes(step) - left_over) / 1e6,
        "our calls": usual,
        "rounds": turns,
    }


def cell(value: float | tuple[float, float]) -> str:
    return " to ".join(map(cell, value)) if isinstance(value, tuple) else f"{value:.5g}"


def summary(speedups: dict[str, float]) -> str:
    lowest = min(speedups, key=speedups.__getitem__)
    return (
        f"geometric mean {geometric_mean(speedups.values()):.3f}, "
        f"median {median(speedups.values()):.3f}, lowest {speedups[lowest]:.3f} ({lowest})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--headline", action="store_true", help="time just the headline set")
    parser.add_argument("--turns", type=int, default=60, help="best a multiple of 6")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--profile", action="store_true", help="also show the report of one step")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.headline and options.names:
        parser.error("give names or --headline, not both")
    if options.turns < pairs.FEWEST:
        parser.error(f"an interval needs at least {pairs.FEWEST} turns")

    results = {}
    for name in options.names or (HEADLINE if options.headline else PROGRAMS):
        results[name] = measure(PROGRAMS[name], options.turns, options.profile)
        print(f"{name}:", ", ".join(f"{what} {cell(v)}" for what, v in results[name].items()))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if results.keys() >= HEADLINE.keys():  # a mean over a part would pass for the set's
        speedups = {name: results[name]["speed-up"] for name in HEADLINE}
        print(f"The {len(HEADLINE)} headline programs: {summary(speedups)}")


if __name__ == "__main__":
    main()
