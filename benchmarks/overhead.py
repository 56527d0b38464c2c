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
from contextlib import nullcontext
from statistics import median

import torch

import native_core
from native_core.bench.measure import stock_torch

SMALL_CALLS = {
    "x.sum()": (1, 4096),
    "x.mean(-1, keepdim=True)": (1, 4096),
    "x.argmax(-1)": (1, 4096),
    "x.any()": (1, 4096),
    "x.topk(8, sorted=False)": (64, 256),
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


def host_us(call: Callable[[], object], ours: bool) -> float:
    """The best of a few loops, each too short to fill the GPU's queue."""
    times = []
    with nullcontext() if ours else stock_torch():
        for _ in range(5):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            times.append((time.perf_counter() - start) / 200 * 1e6)
    return min(times)


def in_new_process(code: str, **variables: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    return [float(line) for line in output.split()]


def main() -> None:
    print(f"{'host µs a call':28}{'stock':>7}{'ours':>7}{'extra':>7}")
    for text, shape in SMALL_CALLS.items():
        call = eval(f"lambda: {text}", {"x": torch.randn(shape, device="cuda")})
        record = native_core.explain(call)[0]
        turns = [(host_us(call, False), host_us(call, True)) for _ in range(15)]
        stock, ours = map(min, zip(*turns, strict=True))  # noise only ever adds time
        print(f"{text:28}{stock:7.2f}{ours:7.2f}{ours - stock:7.2f}  {record.kernel or 'declined'}")

    imports = [in_new_process(IMPORT, TORCH_DEVICE_BACKEND_AUTOLOAD="0")[0] for _ in range(5)]
    print(f"import torch grows by {1e3 * median(imports):.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            times = in_new_process(FIRST_CALLS, NATIVE_OPS_CACHE_DIR=folder, NATIVE_OPS_GATE="0")
            print(f"{cache} cache, first calls of five kernels:", *(f"{t:.3f} s" for t in times))


if __name__ == "__main__":
    main()
