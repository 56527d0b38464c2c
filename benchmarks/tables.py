"""Put the results of `native-ops bench --json` into the tables of the manual and the README.

    python benchmarks/tables.py [bench.json] [--programs models.json]

A table's own headings say which figures it takes. Columns marked with a dagger were recorded
separately, and stay as they are.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TITLES = {
    "topk": "Top-k",
    "sort": "Sorting",
    "select": "Selection",
    "reductions": "Reductions",
    "softmax": "Softmax",
    "norm": "Norms",
    "batchnorm": "Batch norm",
    "scan": "Scans",
    "pointwise": "Pointwise",
}
MEANS = {  # a heading of the summary, with its key and its unit
    "Speed-up over aten": ("speedup", "×"),
    "In eager time": ("eager_speedup", "×"),
    "Over `torch.compile`": ("compile_speedup", "×"),
    "Our time over the floor": ("ours_over_floor", ""),
    "aten's": ("aten_over_floor", ""),
}

Row = dict[str, str]
Figures = dict[str, Any]


def rewrite(page: str, after: str, change: Callable[[list[str], list[Row]], list[Row]]) -> str:
    """The page, with the rows of the first table that follows the text `after` changed."""
    table = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(page, page.index(after))
    assert table
    head, rule, *lines = table.group().splitlines()
    headings, *cells = ([cell.strip() for cell in x.split("|")[1:-1]] for x in (head, *lines))
    rows = change(headings, [dict(zip(headings, row, strict=True)) for row in cells])
    lines = [f"| {' | '.join(row[heading] for heading in headings)} |" for row in rows]
    return page[: table.start()] + "\n".join([head, rule, *lines, ""]) + page[table.end() :]


def workload_row(result: Figures) -> Row:
    speedup, times = result["speedup"], {"`torch.compile`": result["compile_us"]}
    times |= {"Floor": result["floor_us"], "aten": result["aten_us"], **result["peers_us"]}
    return {heading: f"{us:.1f}" for heading, us in times.items() if us} | {
        "Workload": result["name"],
        "Ours": f"**{result['ours_us']:.1f}**",
        "Speed-up": f"{speedup:.{1 if speedup >= 4 else 2}f}×",
        "Eager: ours / aten": f"{result['ours_eager_us']:.0f} / {result['aten_eager_us']:.0f}",
    }


def with_workloads(page: str, family: str, results: list[Figures]) -> str:
    def change(headings: list[str], rows: list[Row]) -> list[Row]:
        old, new = {row["Workload"]: row for row in rows}, list(map(workload_row, results))
        missing = [name for name in old if not any(row["Workload"] == name for row in new)]
        missing += [h for h in headings if "†" not in h and not any(h in row for row in new)]
        if missing:
            raise SystemExit(f"the {family} table has {', '.join(missing)}, and this run does not")
        return [
            {h: (old.get(row["Workload"], {}) if "†" in h else row).get(h, "") for h in headings}
            for row in new
        ]

    return rewrite(page, f"\n## {TITLES[family]}\n", change)


def with_summary(page: str, family: str, summary: Figures) -> str:
    means = summary["geometric_mean"]
    new = {h: f"{means[key]:#.3g}".rstrip(".") + x for h, (key, x) in MEANS.items() if key in means}
    new["Workloads"] = str(summary["workloads"])

    def change(headings: list[str], rows: list[Row]) -> list[Row]:
        return [row | new if f"[{TITLES[family]}]" in row[headings[0]] else row for row in rows]

    return rewrite(page, "| Geometric mean |", change)


def with_programs(page: str, programs: dict[str, Figures]) -> str:
    """From `models.py --json`."""

    def row(name: str, result: Figures) -> Row:
        return {
            "Program": name,
            "Rounds": str(result["rounds"]),
            "Stock ms": f"{result['stock ms']:.3g}",
            "Ours ms": f"{result['ours ms']:.3g}",
            "Speed-up": f"**{result['speed-up']:.3f}**",
            "95% interval": "{:.3f} to {:.3f}".format(*result["95% interval"]),
            "Stock against stock": "{:.3f} to {:.3f}".format(*result["control's 95% interval"]),
            "Our peak memory": f"{result['our peak MB'] / result['stock peak MB']:.1%}",
            "Calls on our kernels": str(result["our calls"]),
        }

    def change(headings: list[str], rows: list[Row]) -> list[Row]:
        new = {name: row(name, result) for name, result in programs.items()}
        return list(({old["Program"]: old for old in rows} | new).values())

    return rewrite(page, "\n## Whole programs\n", change)


def update(run: Figures, manual: str, readme: str) -> tuple[str, str]:
    for family, summary in run["summary"].items():
        if family not in TITLES or summary["failed"]:
            raise SystemExit(f"{family} has no table, or a workload that failed")
        results = [result for result in run["results"] if result["family"] == family]
        manual = with_summary(with_workloads(manual, family, results), family, summary)
        readme = with_summary(readme, family, summary)
    return manual, readme


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?")
    parser.add_argument("--programs", type=Path, help="from `models.py --json`")
    options = parser.parse_args()
    run = json.loads(options.results.read_text()) if options.results else {"summary": {}}
    files = ROOT / "docs" / "performance.md", ROOT / "README.md"
    manual, readme = update(run, *(file.read_text(encoding="utf-8") for file in files))
    if options.programs:
        manual = with_programs(manual, json.loads(options.programs.read_text()))
    for file, page in zip(files, (manual, readme), strict=True):
        file.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
