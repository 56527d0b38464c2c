import sys

import pytest
import torch

import native_core
from native_core import cli
from native_core.commands import doctor
from native_core.plugin import Backend, Obstacle, torch_platform

pytestmark = pytest.mark.usefixtures("registry")


class Configurable(Backend):
    def __init__(self, name, obstacle=None):
        self.name, self.obstacle = name, obstacle or (lambda: None)

    def version(self):
        return "1.2"

    def devices(self):
        return ["abacus 0"]


def test_doctor_gives_a_reason_and_a_fix_for_whatever_is_off(registry, override, capsys):
    for backend in (
        Configurable("good"),
        Configurable("off"),
        Configurable("old", lambda: Obstacle("it is too old", 'pip install "old[new]"')),
        Configurable("faulty", lambda: 1 / 0),
    ):
        registry.backends[backend.name] = backend
    registry.broken_plugins["broken (broken:register)"] = "ImportError()"
    for op, backend in (("topk", "good"), ("neg", "good"), ("abs", "old")):
        override(op, backend)
    native_core.off.disable()
    native_core.disable_operations("neg")

    assert cli.main(["doctor"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    fixes = {line: lines[i + 1] for i, line in enumerate(lines) if ": off" in line}
    assert all(fix.startswith("fix: ") for fix in fixes.values())
    assert fixes["old 1.2: off, because it is too old"] == 'fix: pip install "old[new]"'
    assert "NATIVE_OPS_DISABLE" in fixes["off 1.2: off, because it is disabled"]
    assert "NATIVE_OPS_DISABLE" in fixes["neg (CPU): off, because neg is disabled"]
    assert {"faulty", "abs", "broken"} <= {line.split()[0].rstrip(":") for line in fixes}
    assert {"good 1.2: on", "abacus 0", "topk (CPU): on, with good"} <= set(lines)
    assert any(line.startswith(f"torch {torch.__version__}") for line in lines)


@pytest.mark.skipif(torch_platform() != "cuda", reason="needs a CUDA build of torch")
def test_doctor_names_the_missing_backend_of_this_platform():
    text = "\n".join(doctor.examine())
    assert "cutedsl: off, because native-cutedsl is not installed" in text
    assert "flydsl: not used" in text


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def report(source, *args):
        script = tmp_path / "my script.py"
        script.write_text(source)
        try:
            status = cli.main(["report", str(script), *args])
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


def test_bad_command_lines_get_a_clear_error(python):
    assert (
        "no such script: x.py"
        in python.run("-m", "native_core", "report", "x.py", returncode=2).stderr
    )
    assert "usage: native-ops" in python.run("-m", "native_core", returncode=2).stderr


@pytest.mark.parametrize(
    "section, part",
    [
        ("Versions", "native_core.commands.doctor.metadata.entry_points"),
        ("Devices", "torch.cuda.is_available"),
        ("Backends", "native_core.routing.registry.Registry.backend_names"),
        ("Ops", "native_core.commands.doctor.install_command"),
        ("Router", "native_core.gate.link.library"),
        ("Settings", "native_core.torch_private.modes.autoload_is_enabled"),
    ],
)
def test_doctor_outlives_a_section_that_raises(monkeypatch, section, part):
    monkeypatch.setattr(doctor, "torch_platform", lambda: "cuda")
    monkeypatch.setattr(part, lambda *args, **kwargs: 1 / 0)
    lines = list(doctor.examine())
    titles = [line for line in lines if not line.startswith(" ")]
    assert titles == ["Versions", "Devices", "Backends", "Ops", "Router", "Settings"]
    (at,) = (i for i, line in enumerate(lines) if "could not finish: ZeroDivisionError" in line)
    assert [line for line in lines[:at] if line in titles][-1] == section
    assert lines[at + 1].startswith("    fix: ")


def test_doctor_names_a_cache_folder_in_nobodys_home(python):
    done = python.run("-m", "native_core", "doctor", NATIVE_OPS_CACHE_DIR="~nobodyhere/c")
    assert "NATIVE_OPS_CACHE_DIR=~nobodyhere/c" in done.stdout and "Traceback" not in done.stderr
