"""Show ordinary torch calls running on native-ops, or without a GPU, what they would run on."""

from __future__ import annotations

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import native_core
from native_core.commands.bench.timing import device_time_us
from native_core.kit.common import plans_of, specs_of
from native_core.plugin import Workload
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import H100
from native_ops_topk.workloads import workloads

SHOWN = ["sample-llama3-b1", "beam-4", "moe-deepseek", "sae-16k", "retrieve-10m"]


def title(workload: Workload) -> str:
    return f"{workload.call} on {workload.dtype}{list(workload.shape)}"


def run_beside_aten(shown: list[Workload]) -> Table:
    table = Table("call", "kernel", "ours µs", "aten µs", "speed-up")
    table.title = f"Device time on {torch.cuda.get_device_name()}; every result checked"
    for workload in shown:
        call, x = workload.function(), workload.make_input("cuda")
        (record,) = native_core.explain(call, x)
        result, ours = call(x), device_time_us(call, x)
        with native_core.disabled():
            workload.check(call, x, result)
            aten = device_time_us(call, x)
        kernel = record.kernel or f"aten: {record.reason}"
        table.add_row(title(workload), kernel, f"{ours:.1f}", f"{aten:.1f}", f"{aten / ours:.1f}x")
    return table


def plan_and_compile(shown: list[Workload]) -> Table:
    table = Table("call", "plan", "ready in", show_lines=True)
    table.title = f"No NVIDIA GPU here, so nothing is timed. The plans for an H100 ({H100.arch}):"
    for workload in shown:
        (plan,) = plans_of(*workload.prepare("meta"), "cutedsl", H100)
        (spec,), started = specs_of(plan), time.perf_counter()
        KernelCache().get(spec, H100.arch)
        table.add_row(title(workload), str(spec), f"{time.perf_counter() - started:.1f} s")
    return table


def main() -> None:
    shown = [workload for workload in workloads() if workload.name in SHOWN]
    on_gpu, console = torch.cuda.is_available(), Console()
    with console.status("Compiling the kernels that are not cached yet"):
        table = run_beside_aten(shown) if on_gpu else plan_and_compile(shown)
    console.print(table)
    if not on_gpu and find_spec("ziglang"):  # the emulator's linker, from native-flydsl[testing]
        # CuTeDSL and FlyDSL cannot share a process.
        subprocess.run([sys.executable, Path(__file__).with_name("demo_amd.py")], check=True)


if __name__ == "__main__":
    main()
