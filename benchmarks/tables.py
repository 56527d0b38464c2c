"""Put the benchmarks' results into the tables of the manual and the README.

    python benchmarks/tables.py [bench.json] [--programs models.json [--under HEADING]]

A table's own headings say which figures it takes. Columns marked with a dagger were recorded
separately, and stay as they are. Medians and the programs' summary are worked out from the tables,
and the README gets copies of the manual's summaries.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
TITLES = {
    "topk": "Top-k",
    "sort": "Sorting",
    "select": "Selection",
    "reductions": "Reductions",
    "softmax": "Softmax",
    "norm": "Norms",
    "strided": "Strided softmax and norms",
    "batchnorm": "Batch norm",
    "scan": "Scans",
    "pointwise": "Pointwise",
    "gather": "Gathers",
    "scatter": "Scatters",
    "image": "Images",
    "convolution": "Convolutions",
    "loss": "Cross-entropy",
    "masks": "Masks",
    "optim": "The optimiser",
}
MEANS = {  # a heading of the summary, with its key and its unit
    "Speed-up over aten": ("speedup", "×"),
    "In eager time": ("eager_speedup", "×"),
    "Over `torch.compile`": ("compile_speedup", "×"),
    "Our time over the floor": ("ours_over_floor", ""),
    "aten's": ("aten_over_floor", ""),
}
# The two summaries, by their first headings.
FAMILIES, KINDS = "| Family |", "| Kind of program |"
# The tables that hold the headline set of `models.py`. The summary's first row covers them all.
ORDINARY = "Language models", "Vision models", "Diffusion and speech", "Graphs and recommendation"

Row = dict[str, str]
Figures = dict[str, Any]


def find(page: str, after: str) -> re.Match[str]:
    """The first table that starts with the text `after`, or follows it."""
    table = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(page, page.index(after))
    assert table
    return table


def read(page: str, after: str) -> list[Row]:
    head, _, *lines = find(page, after).group().splitlines()
    headings, *cells = ([cell.strip() for cell in x.split("|")[1:-1]] for x in (head, *lines))
    return [dict(zip(headings, row, strict=True)) for row in cells]


def rewrite(page: str, after: str, change: Callable[[list[str], list[Row]], list[Row]]) -> str:
    """The page, with the rows of that table changed."""
    table, rows = find(page, after), read(page, after)
    head, rule, *_ = table.group().splitlines()
    headings = list(rows[0])
    lines = [f"| {' | '.join(row[h] for h in headings)} |" for row in change(headings, rows)]
    return page[: table.start()] + "\n".join([head, rule, *lines, ""]) + page[table.end() :]


def section(title: str) -> str:
    return f"\n### {title}\n"


def number(cell: str) -> float:
    return float(cell.strip("*× "))


def digits(value: float, count: int) -> str:
    return f"{value:#.{count}g}".rstrip(".") if value < 10**count - 0.5 else f"{value:.0f}"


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

    return rewrite(page, section(TITLES[family]), change)


def ratios(row: Row) -> dict[str, float]:
    """A workload's ratios as its row has rounded them, under the keys of `MEANS`."""
    ours, floor = number(row["Ours"]), number(row["Floor"])
    our_eager, aten_eager = map(number, row["Eager: ours / aten"].split("/"))
    compiled = row.get("`torch.compile`")
    return {
        "speedup": number(row["Speed-up"]),
        "eager_speedup": aten_eager / our_eager,
        "ours_over_floor": ours / floor,
        "aten_over_floor": number(row["aten"]) / floor,
    } | ({"compile_speedup": number(compiled) / ours} if compiled else {})


def with_summary(page: str, family: str, means: dict[str, float]) -> str:
    """Each cell is a geometric mean and a median. One that `means` lacks keeps its mean."""
    workloads = read(page, section(TITLES[family]))

    def summarised(row: Row) -> Row:
        new = {"Workloads": str(len(workloads))}
        for heading, (key, unit) in MEANS.items():
            if not (values := [its[key] for its in map(ratios, workloads) if key in its]):
                continue
            mean = digits(means[key], 3) + unit if key in means else row[heading].split()[0]
            new[heading] = f"{mean} ({digits(median(values), 2)}{unit})"
        return row | new

    def change(headings: list[str], rows: list[Row]) -> list[Row]:
        return [summarised(row) if f"[{TITLES[family]}]" in row["Family"] else row for row in rows]

    return rewrite(page, FAMILIES, change)


def program_row(name: str, result: Figures) -> Row:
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


def kinds(page: str) -> list[str]:
    """The headings of the programs' tables, in the order of their rows in the summary."""
    programs = page.partition("\n## Whole programs\n")[2].partition("\n## ")[0]
    return re.findall(r"^### (.*)", programs, re.MULTILINE)


def with_programs(page: str, programs: dict[str, Figures], under: str | None = None) -> str:
    """From `models.py --json`. A program that is in no table yet goes `under` that heading."""
    homes = {row["Program"]: kind for kind in kinds(page) for row in read(page, section(kind))}
    for name, result in programs.items():
        kind, new = homes.get(name, under), {name: program_row(name, result)}
        if kind is None or kind not in kinds(page):
            raise SystemExit(f"{name} is in no table: give --under one of {kinds(page)}")

        def change(headings: list[str], rows: list[Row], new: dict[str, Row] = new) -> list[Row]:
            return list(({old["Program"]: old for old in rows} | new).values())

        page = rewrite(page, section(kind), change)
    return page


def with_kinds(page: str) -> str:
    def summarised(row: Row, tables: Sequence[str]) -> Row:
        programs = (program for kind in tables for program in read(page, section(kind)))
        gains = [number(program["Speed-up"]) for program in programs]
        return row | {
            "Programs": str(len(gains)),
            "Geometric mean": f"{geometric_mean(gains):.2f}×",
            "Median": f"{median(gains):.2f}×",
            "Range": f"{min(gains):.2f}× to {max(gains):.2f}×",
        }

    def change(headings: list[str], rows: list[Row]) -> list[Row]:
        groups = ORDINARY, *([kind] for kind in kinds(page))
        return [summarised(row, tables) for row, tables in zip(rows, groups, strict=True)]

    return rewrite(page, KINDS, change)


def with_copy(readme: str, manual: str, summary: str) -> str:
    rows = read(manual.replace("](#", "](docs/performance.md#"), summary)
    return rewrite(readme, summary, lambda *_: rows)


def update(run: Figures, manual: str, readme: str) -> tuple[str, str]:
    for family, summary in run["summary"].items():
        if family not in TITLES or summary["failed"]:
            raise SystemExit(f"{family} has no table, or a workload that failed")
        results = [result for result in run["results"] if result["family"] == family]
        manual = with_workloads(manual, family, results)
    for family in TITLES:
        means = run["summary"].get(family, {}).get("geometric_mean", {})
        manual = with_summary(manual, family, means)
    manual = with_kinds(manual)
    return manual, with_copy(with_copy(readme, manual, KINDS), manual, FAMILIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", help="from `native-ops bench --json`")
    parser.add_argument("--programs", type=Path, help="from `models.py --json`")
    parser.add_argument("--under", metavar="HEADING", help="the table for programs that are new")
    options = parser.parse_args()
    run = json.loads(options.results.read_text()) if options.results else {"summary": {}}
    files = ROOT / "docs" / "performance.md", ROOT / "README.md"
    manual, readme = (file.read_text(encoding="utf-8") for file in files)
    if options.programs:
        manual = with_programs(manual, json.loads(options.programs.read_text()), options.under)
    for file, page in zip(files, update(run, manual, readme), strict=True):
        file.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
