"""Show ordinary torch calls running on native-ops, or without a GPU, what they would run on."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from native_core.kit.common import plans_of, specs_of
from native_core.kit.plan import Decline
from native_core.kit.workloads import installed_workloads
from native_core.plugin import Workload
from native_core.tools.bench import summary
from native_core.tools.bench.command import Job, describe_machine
from native_core.tools.bench.measure import measure
from native_cutedsl.cache import precompile
from native_cutedsl.device import H100


def two_of_each_family(every: Iterable[Job]) -> list[Job]:
    families = (list(jobs) for _, jobs in groupby(every, lambda job: job[0]))
    return [job for jobs in families for job in (jobs[0], jobs[len(jobs) // 2])]


def is_one_planned_call(workload: Workload) -> bool:
    """Without a GPU, a loss and its gradient show as the ops that stock PyTorch would run."""
    return not workload.syncs and len(plans_of(*workload.prepare("meta"), "cutedsl", H100)) == 1


def title(workload: Workload) -> str:
    return f"{workload.call} on {workload.dtype}{list(workload.shape)}"


def run_beside_aten(shown: list[Job]) -> Table:
    machine = describe_machine()
    table = Table("family", "call", "kernel", "ours µs", "aten µs", "speed-up")
    table.title = f"Device time on {machine['device']}; every result checked"
    for family, workload in shown:
        result = measure(family, workload, machine["bandwidth_tb_s"])
        if result.error:
            raise SystemExit(f"{workload.name} failed:\n{result.error}")
        ours, aten = result.ours_us, result.aten_us
        figures = f"{ours:.1f}", f"{aten:.1f}", f"{aten / ours:.1f}x"
        table.add_row(family, title(workload), summary.outcome(result), *figures)
    return table


def plan_and_compile(shown: list[Job]) -> Table:
    table, specs = Table("family", "call", "kernel"), set()
    table.title = f"No NVIDIA GPU here, so nothing is timed. The plans for an H100 ({H100.arch}):"
    for family, workload in shown:
        (plan,) = plans_of(*workload.prepare("meta"), "cutedsl", H100)
        kernel = f"aten: {plan.reason}" if isinstance(plan, Decline) else plan.kernel
        table.add_row(family, title(workload), kernel)
        specs.update(specs_of(plan))
    started = time.perf_counter()
    precompile(specs, H100.arch)
    waited = time.perf_counter() - started
    table.caption = f"Their {len(specs)} kernels were ready in {waited:.1f} s."
    return table


def main() -> None:
    on_gpu = torch.cuda.is_available()
    shown = two_of_each_family(
        job for job in installed_workloads() if on_gpu or is_one_planned_call(job[1])
    )
    console = Console(markup=False)  # shapes look like tags
    with console.status("Compiling the kernels that are not cached yet"):
        table = run_beside_aten(shown) if on_gpu else plan_and_compile(shown)
    console.print(table)
    if not on_gpu and find_spec("ziglang"):  # the emulator's linker, from native-flydsl[testing]
        # CuTeDSL and FlyDSL cannot share a process.
        subprocess.run([sys.executable, Path(__file__).with_name("demo_amd.py")], check=True)


if __name__ == "__main__":
    main()
