"""What the batch-invariant mode costs on each family's workloads, in GPU time.

python benchmarks/invariant.py [families or workloads...] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from statistics import geometric_mean

import native_core
from native_core.kit.workloads import installed_workloads
from native_core.plugin import Workload
from native_core.runtime import compiling
from native_core.tools.bench.command import select
from native_core.tools.bench.timing import device_time_us
from native_cutedsl.cache import precompile_calls

FAMILIES = "topk", "reductions", "softmax", "norm", "sort", "select", "scan"
MODES = nullcontext, native_core.batch_invariant


def compile_for(workloads: list[Workload]) -> None:
    with precompile_calls():
        for workload in workloads:
            call, x = workload.prepare("cuda")
            for mode in MODES:
                with mode():
                    call(x)


def times_of(workload: Workload) -> list[float]:
    """With the mode off, and on."""
    (call, x), times = workload.prepare("cuda"), []
    for mode in MODES:
        with mode(), compiling.wait_for_optional():
            times.append(device_time_us(call, x))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=FAMILIES)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    jobs = select(installed_workloads(), options.names)
    compile_for([workload for _, workload in jobs])

    results: dict[str, dict[str, list[float]]] = {}
    for family, workload in jobs:
        off, on = results.setdefault(family, {})[workload.name] = times_of(workload)
        print(f"{family:12}{workload.name:24}{off:9.1f} µs{on:9.1f} µs{on / off:7.2f}", flush=True)
    for family, times in results.items():
        print(f"{family}: {geometric_mean(on / off for off, on in times.values()):.3f}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
