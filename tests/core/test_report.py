"""`native-ops report`, and NATIVE_OPS_REPORT."""

import json
import sys

import pytest

from native_core.tools import cli

pytestmark = pytest.mark.usefixtures("registry")

PLUGIN = """
import native_core

def register():
    def negate(x):
        return x * -1

    native_core.register_op_override("mydsl", "aten", "neg", "CPU", lambda x: x.dim() == 2, negate)
"""


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)

    def report(source, *args, options=()):
        script = tmp_path / "my script.py"
        script.write_text(source)
        try:
            status = cli.main(["report", *options, str(script), *args])
        except SystemExit as stop:
            status = stop.code
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return report


def test_report_groups_calls_by_op_and_shape(report, override, tmp_path):
    override(cond=lambda x, k: x.dim() == 2)
    (tmp_path / "beside_the_script.py").write_text("K = 2")
    source = """
import sys, torch
from beside_the_script import K
if __name__ == "__main__":
    print(sys.argv[1:])
    for n in range(3, 23):
        torch.randn(4, 9).topk(K)
        torch.randn(n).topk(K)
    sys.exit(3)
"""
    status, lines = report(source, "--help", "[red] $HOME")
    assert status == 3 and lines[0] == "['--help', '[red] $HOME']"
    assert "topk float32[4, 9], 2 20 mydsl: kernel" in lines
    assert "topk float32[3], 2 1 declined: its condition is false" in lines
    assert "topk 8 more 8 declined: its condition is false" in lines
    assert "native-ops: 20 of 40 routed calls were accelerated." in lines


def test_report_still_reports_when_the_script_raises(report, override, capsys):
    override()
    with pytest.raises(ZeroDivisionError):
        report("import torch; torch.ones(3).topk(1); 1 / 0")
    assert "1 of 1 routed calls" in capsys.readouterr().out


def test_report_says_when_nothing_was_routed(report):
    status, lines = report("pass")
    assert status == 0 and "no call reached" in lines[0]


def test_the_script_gets_its_arguments_as_typed(report):
    args = "--", "-m", "--json", "--", "x"
    assert report("import sys; print(sys.argv[1:])", *args)[1][0] == str(list(args))


def test_json_has_every_call_even_after_a_failure_in_another_folder(report, override, tmp_path):
    override(cond=lambda x, k: x.dim() == 2)
    source = """
import os, torch
os.chdir("/")
for n in range(3, 23):
    torch.ones(4, 9).topk(2), torch.ones(n).topk(2)
raise SystemExit(3)
"""
    assert report(source, options=["--json", "calls.json"])[0] == 3
    document = json.loads((tmp_path / "calls.json").read_text())
    assert (document["routed"], document["accelerated"], len(document["calls"])) == (40, 20, 21)
    assert document["calls"][0] == {
        "op": "topk",
        "arguments": "float32[4, 9], 2",
        "backend": "mydsl",
        "kernel": "kernel",
        "reason": None,
        "count": 20,
        "gpu_ms": None,
        "saved_ms": None,
    }


def test_a_json_file_that_cannot_be_written_fails_before_the_run(report):
    status, lines = report("print('ran')", options=["--json", "nowhere/calls.json"])
    assert "cannot write the report" in status and lines == []


def test_a_module_runs_as_under_python(python, tmp_path):
    python.plugin("mine", PLUGIN, ops="register")
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__init__.py").write_text("ROWS = 3")
    (tmp_path / "job" / "__main__.py").write_text(
        "import sys, torch\nfrom . import ROWS\n-torch.ones(ROWS, 2)\nprint(sys.argv, __package__)"
    )
    command = "-m", "job", "--help", "-m"
    reported = python.run("-P", "-m", "native_core", "report", *command).stdout
    assert reported.startswith(python.run(*command).stdout)
    assert "1 of 1 routed calls" in reported


def test_each_rank_under_torchrun_writes_its_own(python, tmp_path):
    python.plugin("mine", PLUGIN, ops="register")
    (tmp_path / "job.py").write_text(
        "import os, torch\n"
        "for _ in range(int(os.environ['RANK']) + 1):\n"
        "    -torch.ones(3, 2), -torch.ones(3)\n"
        "os.chdir('/')\n"
    )
    local = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    python.run("-m", "torch.distributed.run", *local, "job.py", NATIVE_OPS_REPORT="a/b")
    assert len(list(tmp_path.glob("a/b/*"))) == 4  # and nothing from the launcher
    for rank in range(2):
        (file,) = tmp_path.glob(f"a/b/rank{rank}-*.json")
        document = json.loads(file.read_text())
        assert (document["accelerated"], document["routed"]) == (rank + 1, 2 * rank + 2)
        assert f"{rank + 1} of {2 * rank + 2} routed" in file.with_suffix(".txt").read_text()


def test_a_forked_child_does_not_report_its_parents_calls(python, tmp_path):
    python.plugin("mine", PLUGIN, ops="register")
    source = """
        import os, torch
        -torch.ones(3, 2), -torch.ones(3, 2)
        os.wait() if os.fork() else -torch.ones(3, 2)
    """
    python.code(source, NATIVE_OPS_REPORT="out")
    counts = [json.loads(file.read_text())["routed"] for file in tmp_path.glob("out/*.json")]
    assert sorted(counts) == [1, 2]


def test_a_folder_that_cannot_be_made_warns_and_the_program_runs(python, tmp_path):
    (tmp_path / "file").touch()
    done = python.code("import torch; print('ran')", NATIVE_OPS_REPORT="file/reports")
    assert done.stdout == "ran\n" and "NATIVE_OPS_REPORT is no folder" in done.stderr
