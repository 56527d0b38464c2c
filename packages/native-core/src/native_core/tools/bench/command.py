"""Choosing workloads and running them to the end, whatever one of them does to the GPU."""

import json
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from native_core.base.spelling import did_you_mean, nearest
from native_core.gate import build
from native_core.kit.workloads import installed_workloads
from native_core.plugin import Workload, settings
from native_core.routing.startup import active_registry
from native_core.tools.bench import chart, summary
from native_core.tools.bench.floor import bandwidth_tb_s
from native_core.tools.bench.measure import Result, measure

Job = tuple[str, Workload]  # a family and one of its workloads


def own_workload(call: str, shape: tuple[int, ...], dtype: str, setup: str = "") -> Workload:
    """A user's call, beside the peers of every installed family that covers it."""
    finders = {workload.peers for _, workload in installed_workloads() if workload.peers}

    def peers(*call_and_x: Any) -> dict[str, Any]:
        return {name: peer for find in finders for name, peer in find(*call_and_x).items()}

    try:
        return Workload("x".join(map(str, shape)), shape, dtype, call, peers=peers, setup=setup)
    except ValueError as error:  # which starts with the field, and so with the option's name
        raise SystemExit(f"--{error}") from None


def select(jobs: Sequence[Job], names: Sequence[str]) -> list[Job]:
    if not jobs:
        raise SystemExit("no workloads are installed; they come with op packages")
    known = {name.lower() for family, workload in jobs for name in (family, workload.name)}
    if unknown := [name for name in names if name.lower() not in known]:
        listed = ", ".join(name + did_you_mean(nearest(name.lower(), known)) for name in unknown)
        raise SystemExit(f"unknown workload or family: {listed}; see `native-ops bench --list`")
    wanted = {name.lower() for name in names} or known
    return [job for job in jobs if {job[0].lower(), job[1].name.lower()} & wanted]


def describe_machine() -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise SystemExit("bench needs a GPU, and torch sees none; `native-ops doctor` says more")
    gpu = torch.cuda.get_device_properties()
    backends = active_registry().backends
    return {
        "device": gpu.name,
        "bandwidth_tb_s": bandwidth_tb_s(gpu.memory_clock_rate, gpu.memory_bus_width),
        "torch": torch.__version__,
        "backends": {name: str(v) for name, b in backends.items() if (v := b.version())},
        "environment": settings.variables,
    }


def _take_every_op(log: Console) -> None:
    """With the gate, if one can be built: eager times would otherwise be the Python router's."""
    registry = active_registry()
    registry.take_every_op()
    if registry.lacks_gate and settings.gate and settings.compile != "never":
        log.print("building the C++ gate")
        try:
            build.build(registry.ops)
            registry.adopt_gate()
        except (build.BuildError, OSError) as error:
            log.print(f"C++ gate: {error}", soft_wrap=True)
    if registry.lacks_gate:
        log.print("there is no C++ gate, so eager times include the Python router's")


def measure_all(jobs: Sequence[Job], tb_s: float, with_compile: bool) -> Iterator[Result]:
    """Measure here until a fault leaves CUDA unusable in this process, then in fresh ones."""
    worker: ProcessPoolExecutor | None = None
    try:
        for family, workload in jobs:
            if worker is None:
                result, usable = _measure(family, workload, tb_s, with_compile)
            else:
                job = worker.submit(_measure_by_name, family, workload.name, tb_s, with_compile)
                result, usable = job.result()
            yield result
            if not usable:
                if worker is not None:
                    worker.shutdown()
                worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    finally:
        if worker is not None:
            worker.shutdown()


def _measure(family: str, workload: Workload, tb_s: float, compile: bool) -> tuple[Result, bool]:
    result = measure(family, workload, tb_s, compile)
    return result, result.error is None or _cuda_still_works()


def _measure_by_name(family: str, name: str, tb_s: float, compile: bool) -> tuple[Result, bool]:
    active_registry().gateless.is_managed = True
    active_registry().take_every_op()
    # A workload's check need not be picklable, so the worker finds its own copy.
    workload = next(w for f, w in installed_workloads() if (f, w.name) == (family, name))
    return _measure(family, workload, tb_s, compile)


def _cuda_still_works() -> bool:
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.rand(1, device="cuda").item()  # a broken capture leaves the generator stuck
    except Exception:
        return False
    return True


def run(
    console: Console,
    names: Sequence[str],
    json_path: Path | None = None,
    with_compile: bool = False,
    list_only: bool = False,
    chart_path: Path | None = None,
    own: Workload | None = None,
) -> int:
    jobs = select(installed_workloads(), names) if names or not own else []
    jobs += [(own.call, own)] if own else []
    if list_only:
        for family, w in jobs:
            after = f", after {w.setup}" if w.setup else ""
            console.print(f"{family:12}{w.name:24}{w.call} on {w.dtype}{list(w.shape)}{after}")
        return 0

    active_registry().gateless.is_managed = True
    machine = describe_machine()
    results: list[Result] = []

    def save() -> None:
        if json_path is not None:
            json_path.write_text(json.dumps(summary.document(machine, results), indent=1) + "\n")

    if chart_path:
        chart.require(chart_path)
    try:
        save()  # a path that cannot be written should fail now, not after the run
    except OSError as error:
        raise SystemExit(f"cannot write the results: {error}") from None
    console.print("{device}, torch {torch}, floor at {bandwidth_tb_s} TB/s".format(**machine))
    log = Console(stderr=True, markup=False, highlight=False)
    _take_every_op(log)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # No refresh thread: it would take the GIL in the middle of a timed loop.
    progress = Progress(*columns, console=log, auto_refresh=False, transient=True)
    try:
        with progress:
            task = progress.add_task("bench", total=len(jobs))
            for result in measure_all(jobs, machine["bandwidth_tb_s"], with_compile):
                results.append(result)
                save()  # so that a hang or a kill loses nothing that came before
                if result.error:
                    log.print(f"{result.name} failed:\n{result.error}", soft_wrap=True)
                elif not log.is_terminal:
                    times = f"{result.ours_us:.1f} µs, aten {result.aten_us:.1f}"
                    log.print(f"[{len(results)}/{len(jobs)}] {result.name}: {times}")
                progress.update(task, advance=1, refresh=True)
    finally:
        summary.show(console, results)
    if chart_path:
        chart.draw(results, machine["device"], chart_path)
    return int(any(result.error for result in results))
