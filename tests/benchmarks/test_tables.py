"""benchmarks/tables.py, on the manual as it is."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from native_core.kit.workloads import installed_workloads
from native_core.tools.bench.measure import Result
from native_core.tools.bench.summary import document

ROOT = Path(__file__).parents[2]
TABLES = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
update = TABLES["update"]
MANUAL, README = ((ROOT / page).read_text() for page in ("docs/performance.md", "README.md"))
NO_RUN = {"summary": {}}
PROGRAM = {
    **{"stock ms": 9.0, "ours ms": 3.0, "speed-up": 3.0, "our calls": 7, "rounds": 6},
    **{"95% interval": [2.9, 3.1], "control's 95% interval": [0.99, 1.01]},
    **{"stock peak MB": 200, "our peak MB": 100},
}


def changed(old, new):
    lines = zip(old.split("\n"), new.split("\n"), strict=True)
    return [after for before, after in lines if before != after]


def results(family, **figures):
    times = {"floor_us": 2, "ours_us": 4, "aten_us": 40, "ours_eager_us": 10, "aten_eager_us": 50}
    named = (workload.name for its, workload in installed_workloads() if its == family)
    return [Result(family, name, (), "", "", **times | figures) for name in named]


@pytest.mark.parametrize("family", sorted({family for family, _ in installed_workloads()}))
def test_a_run_replaces_its_familys_rows_and_nothing_else(family):
    run = results(family, compile_us=8, peers_us={"QuACK": 6})
    manual, readme = update(document({}, run), MANUAL, README)
    assert manual.count("| 2.0 | **4.0** | 40.0 | 10.0× |") == len(run)
    assert f"| {len(run)} | 10.0× (10×) | 5.00× (5.0×) |" in manual
    assert "| 2.00 (2.0) | 20.0 (20) |" in manual
    assert len(changed(MANUAL, manual)) == len(run) + 1 and len(changed(README, readme)) == 1


def test_a_summary_has_the_median_beside_the_geometric_mean():
    run = results("select")  # nine, of which one gains 512 times as much as the others
    run[0] = replace(run[0], aten_us=40 * 512)
    (row,) = changed(README, update(document({}, run), MANUAL, README)[1])
    assert row.endswith("#selection) | 20.0× (10×) | Not timed |")


def test_a_programs_row_is_replaced_and_the_others_stay():
    assert changed(MANUAL, TABLES["with_programs"](MANUAL, {"pruning": PROGRAM})) == [
        "| pruning | 6 | 9 | 3 | **3.000** | 2.900 to 3.100 | 0.990 to 1.010 | 50.0% | 7 |"
    ]


def test_a_kind_of_program_is_summarised_from_its_table():
    names = [row["Program"] for row in TABLES["read"](MANUAL, "### Language models")]
    programs = dict.fromkeys(names, PROGRAM | {"speed-up": 1})
    programs["new"] = PROGRAM | {"speed-up": 2 ** (len(names) + 1)}
    manual = TABLES["with_programs"](MANUAL, programs, "Language models")
    _, row = changed(README, update(NO_RUN, manual, README)[1])
    assert f"#language-models) | {len(programs)} | 2.00× | 1.00× | 1.00× to " in row


def test_the_first_row_summarises_the_headline_set_and_nothing_else():
    pytest.importorskip("transformers")
    from programs import HEADLINE

    manual = TABLES["with_programs"](MANUAL, dict.fromkeys(HEADLINE, PROGRAM))
    first, *_ = changed(README, update(NO_RUN, manual, README)[1])
    assert first.endswith(f"jobs** | {len(HEADLINE)} | 3.00× | 3.00× | 3.00× to 3.00× |")


@pytest.mark.parametrize("under", [None, "Top-k"])
def test_a_new_program_needs_a_table_of_programs(under):
    with pytest.raises(SystemExit, match="new is in no table"):
        TABLES["with_programs"](MANUAL, {"new": PROGRAM}, under)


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


def test_the_summaries_follow_from_the_tables_and_the_readme_repeats_them():
    assert update(NO_RUN, MANUAL, README) == (MANUAL, README)
