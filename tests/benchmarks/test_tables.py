"""benchmarks/tables.py, on the manual as it is."""

import re
import runpy
from pathlib import Path

import pytest

from native_core.kit.workloads import installed_workloads
from native_core.tools.bench.measure import Result
from native_core.tools.bench.summary import document

ROOT = Path(__file__).parents[2]
TABLES = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
update = TABLES["update"]
MANUAL, README = ((ROOT / page).read_text() for page in ("docs/performance.md", "README.md"))


def results(family, **figures):
    times = {"floor_us": 2, "ours_us": 4, "aten_us": 40, "ours_eager_us": 10, "aten_eager_us": 50}
    named = (workload.name for its, workload in installed_workloads() if its == family)
    return [Result(family, name, (), "", "", **times | figures) for name in named]


@pytest.mark.parametrize("family", sorted({family for family, _ in installed_workloads()}))
def test_a_run_replaces_its_familys_rows_and_nothing_else(family):
    run = results(family, compile_us=8, peers_us={"QuACK": 6})
    manual, readme = update(document({}, run), MANUAL, README)
    assert manual.count("| 2.0 | **4.0** | 40.0 | 10.0× |") == len(run)
    assert f"| {len(run)} | 10.0× | 5.00× | 2.00× | 2.00 | 20.0 |" in manual
    for old, new, count in (MANUAL, manual, len(run) + 1), (README, readme, 1):
        lines = zip(old.split("\n"), new.split("\n"), strict=True)
        assert sum(before != after for before, after in lines) == count


def test_a_programs_row_is_replaced_and_the_others_stay():
    times = {"stock ms": 9.0, "ours ms": 3.0, "speed-up": 3.0, "our calls": 7, "rounds": 6}
    intervals = {"95% interval": [2.9, 3.1], "control's 95% interval": [0.99, 1.01]}
    peaks = {"stock peak MB": 200, "our peak MB": 100}
    manual = TABLES["with_programs"](MANUAL, {"pruning": times | intervals | peaks})
    lines = zip(MANUAL.split("\n"), manual.split("\n"), strict=True)
    assert [after for before, after in lines if before != after] == [
        "| pruning | 6 | 9 | 3 | **3.000** | 2.900 to 3.100 | 0.990 to 1.010 | 50.0% | 7 |"
    ]


def test_figures_that_were_recorded_separately_stay():
    manual, _ = update(document({}, results("topk", peers_us={"QuACK": 6})), MANUAL, README)
    recorded = re.compile(r"× \| ([\d.]+ FlashInfer \| [\d.]*) \|")
    assert recorded.findall(manual) == recorded.findall(MANUAL) != []


@pytest.mark.parametrize(
    "run, why",
    [
        (results("sort")[1:], "the sort table has top-p-b1,"),
        (results("scan"), "has `torch.compile`, and this run does not"),
        (results("sort", error="it broke"), "a workload that failed"),
    ],
)
def test_a_run_that_would_leave_a_gap_is_refused(run, why):
    with pytest.raises(SystemExit, match=why):
        update(document({}, run), MANUAL, README)


def test_the_readme_repeats_the_manuals_figures():
    rows = re.findall(r"^\| (\[.*?\])\(docs/performance.md(.*?\) \| \d+ \|.*)", README, re.M)
    assert len(rows) == len({family for family, _ in installed_workloads()})
    assert all(f"| {title}({rest}" in MANUAL for title, rest in rows)
