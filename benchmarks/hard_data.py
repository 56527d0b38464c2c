"""Time workloads on data that defeats thresholds, and at ten times their size.

python benchmarks/hard_data.py [FAMILY...] [--only data|growth]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import native_core
from native_core.kit.common import aten_calls
from native_core.kit.workloads import installed_workloads
from native_core.plugin import Workload, settings
from native_core.tools.bench.timing import device_time_us
from native_core.torch_private.schema import schema_of
from native_cutedsl.cache import precompile_calls

ORDERING = "topk", "sort", "select"  # whose time can depend on the data


def masked(x: Tensor, dim: int) -> Tensor:
    """Integers are masked with zeros."""
    hidden = torch.rand(x.shape, device=x.device) < 0.99
    return x.masked_fill(hidden, -torch.inf if x.is_floating_point() else 0)


def cluster(x: Tensor, dim: int) -> Tensor:
    return 1 + x * 64 * torch.finfo(x.dtype).eps if x.is_floating_point() else 10**9 + x % 256


HARD: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda x, dim: torch.ones_like(x),
    "two-valued": lambda x, dim: (x > x.float().mean()).to(x.dtype),
    "ascending": lambda x, dim: x.sort(dim).values,
    "descending": lambda x, dim: x.sort(dim, descending=True).values,
    "99% -inf": masked,
    "cluster": cluster,
    "rounded": lambda x, dim: (x.bfloat16().float() / 0.7).to(x.dtype),  # as logits often are
}


def dim_of(workload: Workload) -> int:
    """The one along which the call orders."""
    (call,) = aten_calls(*workload.prepare("meta"))
    names = [parameter.name for parameter in schema_of(call.op.name()).parameters]
    dim = dict(zip(names, call.args, strict=False), **call.kwargs).get("dim")
    return -1 if dim is None else dim


def hard_data(workload: Workload) -> tuple[float, float]:
    """The worst time over that on normal data, and the worst over aten's on the same data."""
    call, x = workload.prepare("cuda")
    torch.manual_seed(0)
    normal, slowdowns, against_aten = device_time_us(call, x), [], []
    for harden in HARD.values():
        hard = harden(x, dim_of(workload)).contiguous()
        settings.check = True
        call(hard)
        settings.check = False
        ours = device_time_us(call, hard)
        with native_core.disabled():
            against_aten.append(ours / device_time_us(call, hard))
        slowdowns.append(ours / normal)
    print(f"{workload.name:20}", *(f"{r:10.2f}" for r in (*slowdowns, max(against_aten))))
    return max(slowdowns), max(against_aten)


def tenfold(workload: Workload) -> list[Workload]:
    """With the first dim, and with the last, ten times as long."""
    *most, last = workload.shape
    shapes = {(*most, 10 * last), (10 * workload.shape[0], *workload.shape[1:])}
    return [replace(workload, shape=shape) for shape in sorted(shapes)]


def cost(workload: Workload) -> tuple[float, int]:
    """Time, and the memory that the call takes beyond its input."""
    call, x = workload.prepare("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(x)
    memory = torch.cuda.max_memory_allocated() - before
    return device_time_us(call, x), memory


def precompile(cases: list[Workload]) -> None:
    with precompile_calls():
        for case in cases:
            call, x = case.prepare("cuda")
            call(x)


def report_hard_data(cases: list[Workload]) -> None:
    precompile(cases)
    print(f"{'time / normal data':20}", *(f"{name:>10}" for name in (*HARD, "/ aten's")))
    slowdowns, against_aten = zip(*map(hard_data, cases), strict=True)
    print(
        f"at most {max(slowdowns):.2f} times normal data's time, {max(against_aten):.2f} of aten's"
    )


def report_growth(cases: list[Workload]) -> None:
    precompile([sized for case in cases for sized in (case, *tenfold(case))])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["topk", "reductions"])
    parser.add_argument("--only", choices=["data", "growth"])
    options = parser.parse_args()
    jobs = [job for job in installed_workloads() if job[0] in options.families]
    if options.only != "growth" and (cases := [case for name, case in jobs if name in ORDERING]):
        report_hard_data(cases)
    if options.only != "data":
        report_growth([case for _, case in jobs if not case.setup])  # a setup may fix a size


if __name__ == "__main__":
    main()
