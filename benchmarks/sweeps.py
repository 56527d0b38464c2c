"""Eager time beside aten's when no shape repeats, and for a few calls that are hard on the host.

native-ops warm && python benchmarks/sweeps.py [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from native_core.gate import link
from native_core.kit.common import plans_of
from native_core.kit.replaying import accepted, has_gate, replays
from native_core.plugin import Decline, Workload
from native_core.tools.bench.baseline import bypassed
from native_cutedsl.cache import precompile_calls
from native_cutedsl.device import describe

PAIRS = 9
CALLS = 3000


class Sweep(NamedTuple):
    call: str
    """In `x`, and in `n`, which has another value on every call."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    first: int = 1
    step: int = 1
    shuffled: bool = False
    setup: str = ""

    @property
    def title(self) -> str:
        return f"{self.call}, {self.dtype}{list(self.shape)}" + ", shuffled" * self.shuffled

    def values(self) -> list[int]:
        values = [self.first + self.step * i for i in range(CALLS)]
        return random.Random(0).sample(values, CALLS) if self.shuffled else values

    def prepare(self, device: str) -> Callable[[int], Any]:
        workload = Workload("", self.shape, self.dtype, f"lambda n: {self.call}", setup=self.setup)
        call, x = workload.prepare(device)
        return call(x)


OUT = "v, i = x.new_empty(3000, 8), x.new_empty(3000, 8, dtype=torch.int64)"
SWEEPS = [
    # The rows grow.
    Sweep("x[:n].var(-1)", (3000, 1024)),
    Sweep("x[:n].topk(8)", (3000, 256)),
    Sweep("x[:n].mean()", (3000, 1024)),
    Sweep("x[:n].mean(-1)", (3000, 1024), shuffled=True),
    Sweep("x[:n].sum(0)", (3000, 4096), "bfloat16"),
    Sweep("x[:n].argmax(-1)", (3000, 8192), "bfloat16", shuffled=True),
    Sweep("x[:n].topk(2, sorted=False)", (3000, 64), "bfloat16"),
    Sweep("torch.topk(x[:n], 8, out=(v[:n], i[:n]))", (3000, 128), setup=OUT),
    # The rows get longer.
    Sweep("x[:, :n].max(-1)", (256, 4096), first=1000),
    Sweep("x[:, :n].topk(50)", (8, 32768), first=64, step=10),
    Sweep("x[:, :n].logsumexp(-1)", (32, 32768), "bfloat16", first=64, step=9, shuffled=True),
    Sweep("x[:, :n].sum(-1)", (512, 4096), first=1000),
    Sweep("x[:n].norm()", (12_000_000,), first=1000, step=3999),
    Sweep("x[:n].any()", (3000,), "bool"),
    # Both grow, or k does.
    Sweep("x[:n, :n].std(-1)", (3100, 3100), first=2),
    Sweep("x[:n, :n].amax(0)", (3100, 3104), "float16", first=2),
    Sweep("x[:n, :n].topk(4)", (3100, 3100), first=4, shuffled=True),
    Sweep("x[: n * n].view(n, n).sum(1)", (3100 * 3100,), first=2),
    Sweep("x.topk(n)", (4, 32768)),
]
REPEATED = [
    Sweep("x.topk(128, 0)", (256, 8)),
    Sweep("torch.topk(x, 8, out=out)", (1024, 64), setup="out = tuple(x.topk(8))"),
    Sweep("torch.amax(x, -1, out=out)", (4096, 4096), "bfloat16", setup="out = x.amax(-1)"),
    Sweep("torch.argmax(x, -1, out=out)", (32, 128256), setup="out = x.argmax(-1)"),
]


class Result(NamedTuple):
    name: str
    ours_us: float
    aten_us: float
    ratio: float
    planned: int
    """The calls that the plan accepts."""
    ran: int
    """Those that `stats()` counts on our kernels."""
    recordings: int
    """Those of them that entered Python."""


def loop_us(call: Callable[[int], Any], values: Sequence[int]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for n in values:
        call(n)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / len(values)


def planned(sweep: Sweep) -> int:
    """Asked of the plans directly, with no router or gate."""
    call, device = sweep.prepare("meta"), describe(0)
    plans = (plans_of(call, n, "cutedsl", device) for n in sweep.values())
    return sum(not isinstance(plan, Decline) for found in plans for plan in found)


def measure(sweep: Sweep) -> Result:
    """The gate forgets everything before each of our turns, so recording is in the time."""
    call, values = sweep.prepare("cuda"), sweep.values()
    loop_us(call, values)  # loads the kernels, and fills the allocator's pools
    pairs = []
    for _ in range(PAIRS):
        with bypassed():
            aten = loop_us(call, values)
        link.forget()
        ran, replayed = accepted(), replays()
        with bypassed(sham=True):
            pairs.append((loop_us(call, values), aten))
        ran, replayed = accepted() - ran, replays() - replayed
    ours, aten = map(median, zip(*pairs, strict=True))
    ratio = median(a / b for a, b in pairs)
    return Result(sweep.title, ours, aten, ratio, planned(sweep), ran, ran - replayed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    torch.cuda.init()
    if not has_gate():
        raise SystemExit("this needs the C++ gate: run `native-ops warm`")
    with precompile_calls():
        for sweep in SWEEPS + REPEATED:
            loop_us(sweep.prepare("cuda"), sweep.values())
    print(f"{'µs a call':66}  ours   aten  ratio  planned    ran  recordings")
    results = []
    for sweep in SWEEPS + REPEATED:
        results.append(result := measure(sweep))
        print("{:66}{:6.1f}{:7.1f}{:7.3f}{:9}{:7}{:12}".format(*result))
    if options.json:
        options.json.write_text(json.dumps([result._asdict() for result in results], indent=1))
    if any(result.planned != result.ran for result in results):
        raise SystemExit("a call that the plan accepts did not run on our kernel")


if __name__ == "__main__":
    main()
