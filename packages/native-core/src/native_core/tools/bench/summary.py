"""Geometric means, the table and the JSON document."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from native_core.tools.bench.measure import Result

#: Each ratio's key in the JSON, its words, and the two times that it divides.
RATIOS = (
    ("speedup", "speed-up over aten, device time", "aten_us", "ours_us"),
    ("eager_speedup", "speed-up over aten, eager time", "aten_eager_us", "ours_eager_us"),
    ("compile_speedup", "speed-up over torch.compile", "compile_us", "ours_us"),
    ("ours_over_floor", "our time / floor", "ours_us", "floor_us"),
    ("aten_over_floor", "aten's time / floor", "aten_us", "floor_us"),
)


def ratios(result: Result) -> dict[str, float]:
    times = vars(result)
    return {key: times[a] / times[b] for key, _, a, b in RATIOS if times[a] and times[b]}


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    """Declined workloads count in the means, at the time they took; failed ones do not."""
    sound = [result for result in results if result.error is None]
    rows = [ratios(result) for result in sound]
    columns = {key: [row[key] for row in rows if key in row] for key, *_ in RATIOS}
    return {
        "workloads": len(results),
        "accelerated": sum(bool(result.kernels) for result in sound),
        "failed": len(results) - len(sound),
        "slowest_speedup": min(columns["speedup"], default=None),
        "geometric_mean": {key: geometric_mean(c) for key, c in columns.items() if c},
    }


def by_family(results: Sequence[Result]) -> dict[str, list[Result]]:
    families: dict[str, list[Result]] = {}
    for result in results:
        families.setdefault(result.family, []).append(result)
    return families


def document(machine: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    return {
        **machine,
        "summary": {family: summarise(rows) for family, rows in by_family(results).items()},
        "results": [asdict(result) | ratios(result) for result in results],
    }


def outcome(result: Result) -> str:
    if result.error:
        # The exception's own line is the last one that is not indented under a frame.
        raised = re.findall(r"^  .*\n(\S.*)", result.error, re.MULTILINE)
        return f"FAILED: {raised[-1] if raised else result.error}"
    return " + ".join(result.kernels) or f"aten: {result.reason}"


def show(console: Console, results: Sequence[Result]) -> None:
    for family, rows in by_family(results).items():
        console.print(_table(family, rows))
        summary = summarise(rows)
        console.print(
            f"{summary['accelerated']} of {summary['workloads']} workloads ran on our kernels, "
            f"{summary['failed']} failed."
        )
        for key, words, *_ in RATIOS:
            if mean := summary["geometric_mean"].get(key):
                console.print(f"  geometric mean of {words}: {mean:.2f}")


def _table(family: str, results: Sequence[Result]) -> Table:
    columns = {
        "ours": "ours_us",
        "aten": "aten_us",
        "compile": "compile_us",
        "floor": "floor_us",
        "speed-up": "speedup",
        "/ floor": "ours_over_floor",
        "eager ours": "ours_eager_us",
        "eager aten": "aten_eager_us",
    }
    if not any(result.compile_us for result in results):
        del columns["compile"]
    peers = sorted({name for result in results for name in result.peers_us})
    columns |= {name: f"{name}_us" for name in peers}
    table = Table(title=f"{family} (µs per call)", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("workload", no_wrap=True)
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("kernel", overflow="fold")
    for result in results:
        figures = vars(result) | ratios(result) | {f"{n}_us": t for n, t in result.peers_us.items()}
        cells = [_cell(key, figures.get(key)) for key in columns.values()]
        table.add_row(result.name, *cells, outcome(result), style="red" if result.error else None)
    return table


def _cell(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if key.endswith("_us") else f"{value:.2f}x"
