"""Time the top-k workloads on data that defeats thresholds, and all at ten times their size.

python benchmarks/hard_data.py
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import native_core
from native_core.commands.bench.timing import device_time_us
from native_core.plugin import Workload
from native_core.workloads import installed_workloads
from native_cutedsl.cache import precompile_calls
from native_ops_topk.reference import assert_exact
from native_ops_topk.workloads import topk_arguments, workloads

HARD: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda x, dim: torch.ones_like(x),
    "two-valued": lambda x, dim: (x > 0).to(x.dtype),
    "ascending": lambda x, dim: x.sort(dim).values,
    "descending": lambda x, dim: x.sort(dim, descending=True).values,
    "99% -inf": lambda x, dim: x.masked_fill(
        torch.rand(x.shape, device=x.device) < 0.99, -torch.inf
    ),
    "cluster": lambda x, dim: 1 + x * 64 * torch.finfo(x.dtype).eps,
}


def hard_data(workload: Workload) -> tuple[float, float]:
    """The worst time over that on normal data, and the worst over aten's on the same data."""
    call, x = workload.function(), workload.make_input("cuda")
    arguments = topk_arguments(call, x)
    normal, slowdowns, against_aten = device_time_us(call, x), [], []
    for harden in HARD.values():
        hard = harden(x, arguments[1]).contiguous()
        assert_exact(call(hard), hard, *arguments)
        ours = device_time_us(call, hard)
        with native_core.disabled():
            against_aten.append(ours / device_time_us(call, hard))
        slowdowns.append(ours / normal)
    print(f"{workload.name:20}", *(f"{ratio:10.2f}" for ratio in slowdowns))
    return max(slowdowns), max(against_aten)


def tenfold(workload: Workload) -> list[Workload]:
    """With the first dim, and with the last, ten times as long."""
    *most, last = workload.shape
    shapes = {(*most, 10 * last), (10 * workload.shape[0], *workload.shape[1:])}
    return [replace(workload, shape=shape) for shape in sorted(shapes)]


def cost(workload: Workload) -> tuple[float, int]:
    """Time, and the memory that the call takes beyond its input."""
    call, x = workload.function(), workload.make_input("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(x)
    memory = torch.cuda.max_memory_allocated() - before
    return device_time_us(call, x), memory


def main() -> None:
    cases = [workload for _, workload in installed_workloads()]
    with precompile_calls():
        for case in cases:
            for sized in [case, *tenfold(case)]:
                sized.function()(sized.make_input("cuda"))

    print(f"{'time / normal data':20}", *(f"{name:>10}" for name in HARD))
    slowdowns, against_aten = zip(*map(hard_data, workloads()), strict=True)
    print(
        f"at most {max(slowdowns):.2f} times normal data's time, {max(against_aten):.2f} of aten's"
    )

    growth = []
    for case in cases:
        time, memory = cost(case)
        for large in tenfold(case):
            large_time, large_memory = cost(large)
            which = f"{case.name} as {large.shape}, {large_memory / 1e3:.0f} KB"
            growth.append((large_time / time, large_memory / memory, which))
    for column, what in enumerate(["time", "memory"]):
        print(f"at ten times the size, {what} grows most for:")
        for row in sorted(growth, key=lambda row: row[column], reverse=True)[:4]:
            print(f"  {row[column]:.1f}-fold: {row[2]}")


if __name__ == "__main__":
    main()
