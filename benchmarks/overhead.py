"""What native-ops costs the host: for a small call, at import, and on a kernel's first use.

native-ops warm && python benchmarks/overhead.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from random import random
from statistics import median

import pairs
import torch

import native_core
from native_core.tools.bench.baseline import bypassed

Call = Callable[[], object]

TURNS, LOOP = 100, 50
SMALL_CALLS = {
    "x.sum()": (1, 4096),
    "x.mean(-1, keepdim=True)": (1, 4096),
    "x.argmax(-1)": (1, 4096),
    "x.any()": (1, 4096),
    "x.var(-1)": (1, 4096),
    "torch.argmax(x, -1, out=out)": (1, 4096),
    "x.topk(8, sorted=False)": (64, 256),
    "x.softmax(-1)": (1, 4096),
    "F.layer_norm(x, [4096], w, w)": (1, 4096),
    "F.layer_norm(x, [4096], w, w, random())": (1, 4096),  # a new eps each time
    "F.rms_norm(x, [4096], w)": (1, 4096),
    "F.group_norm(x, 32, w, w)": (1, 4096),
    "x.quantile(random(), -1)": (1, 4096),
    "x * w": (1, 4096),
    "x + x": (1, 4096),
    "x * 2": (1, 4096),
    "y.copy_(x)": (1, 4096),
    "torch.cat((x, x))": (1, 4096),
    "y.add_(x)": (512, 4096),
    "h.copy_(x)": (512, 4096),  # a cast, which is screened
    "x.mul_(1)": (512, 4096),
    "torch.mul(x, w, out=t)": (512, 4096),  # which the plan declines, for the layout of `t`
}

# Our whole share of `import torch` is the entry point that it calls as its last step.
IMPORT = """
import time, torch
start = time.perf_counter()
from native_core.activation import autoload
autoload()
print(time.perf_counter() - start)
"""

FIRST_CALLS = """
import time, torch, native_core
for shape, call in [
    ((1, 128256), "x.topk(50)"), ((16384, 256), "x.topk(8)"), ((1, 10**7), "x.topk(1000)"),
    ((16384, 4096), "x.mean(-1)"), ((16384, 4096), "torch.var_mean(x, 0)"),
]:
    x = torch.randn(shape, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    (record,) = native_core.explain(eval, call, {"x": x, "torch": torch})
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
    assert record.kernel, record.reason
"""


def loop_us(call: Call) -> float:
    """Host time for each call of a loop that is too short to fill the GPU's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(LOOP):
        call()
    return (time.perf_counter() - start) / LOOP * 1e6


def turn(calls: list[Call], yardstick: Call, ours: bool) -> list[tuple[float, float]]:
    """Each call's time, and by how much that exceeds the yardstick's a moment later."""
    times = []
    with bypassed(sham=ours):
        for call in calls:
            loops = [(loop_us(call), loop_us(yardstick)) for _ in range(5)]
            times.append((median(a for a, _ in loops), median(a - b for a, b in loops)))
    return times


def small_calls() -> None:
    """The host's speed drifts by more than we cost, so an op that is not ours is the yardstick."""
    inputs = {text: torch.randn(shape, device="cuda") for text, shape in SMALL_CALLS.items()}
    names = {"torch": torch, "F": torch.nn.functional, "random": random}
    names["out"] = torch.empty(0, dtype=torch.int64, device="cuda")
    others = [
        {"x": x, "y": x.clone(), "h": x.half(), "w": x[0].clone(), "t": x.t().contiguous().t()}
        for x in inputs.values()
    ]
    calls = [eval(f"lambda: {text}", names | own) for text, own in zip(inputs, others, strict=True)]
    taken = ((r.kernel for r in native_core.explain(call) if r.kernel) for call in calls)
    kernels = [next(names, "declined") for names in taken]
    yardstick = torch.ones(1, 4096, device="cuda").neg
    turns: dict[bool, list[list[tuple[float, float]]]] = {True: [], False: []}
    for number in range(TURNS):
        for ours in (True, False) if number % 2 else (False, True):
            turns[ours].append(turn(calls, yardstick, ours))

    print(f"{'host µs a call':42}{'stock':>7}{'extra':>7}  95% interval")
    for i, text in enumerate(SMALL_CALLS):
        stock = median(times[i][0] for times in turns[False])
        both = zip(turns[True], turns[False], strict=True)
        extra, low, high = pairs.estimate([ours[i][1] - theirs[i][1] for ours, theirs in both])
        print(f"{text:42}{stock:7.2f}{extra:7.2f}  {low:5.2f} to {high:5.2f}  {kernels[i]}")


def in_new_process(code: str, **variables: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    return [float(line) for line in output.split()]


def main() -> None:
    small_calls()
    imports = [in_new_process(IMPORT, TORCH_DEVICE_BACKEND_AUTOLOAD="0")[0] for _ in range(5)]
    print(f"import torch grows by {1e3 * median(imports):.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            # Forced, so that the reductions are ours though this cache holds no gate.
            variables = {"NATIVE_OPS_GATE": "0", "NATIVE_OPS_FORCE": "1"}
            times = in_new_process(FIRST_CALLS, NATIVE_OPS_CACHE_DIR=folder, **variables)
            print(f"{cache} cache, first calls of five kernels:", *(f"{t:.3f} s" for t in times))


if __name__ == "__main__":
    main()
