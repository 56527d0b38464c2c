from importlib.metadata import version

import pytest
import torch

import native_core
from native_core.plugin import Backend, Obstacle, torch_platform
from native_core.tools import cli, doctor

pytestmark = [pytest.mark.any_torch, pytest.mark.usefixtures("registry")]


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


def test_doctor_lists_ops_by_package(python):
    source = """
        import native_core

        def register():
            for op in {}:
                native_core.register_op_override("mydsl", "aten", op, "CPU", bool, print)
    """
    python.plugin("first", source.format(["neg", "abs", "abs.out"]), ops="register")
    python.plugin("second", source.format(["sin", "sin.out"]), ops="register")
    lines = python.run("-m", "native_core", "doctor", NATIVE_OPS_DISABLE="sin.out").stdout.split(
        "\n"
    )
    first, second = lines.index("  first"), lines.index("  second")
    assert lines[first + 1] == "    abs, neg (CPU): on, with mydsl"
    assert lines[second + 1] == "    sin.default (CPU): on, with mydsl"
    assert lines[second + 2].startswith("    sin.out (CPU): off")


@pytest.mark.parametrize(
    "line, error",
    [
        ("", "usage: native-ops"),
        ("report", "name the script"),
        ("report x.py", "no such script: x.py"),
        ("warm -m", "name the module"),
        ("report -m nowhere.main", "no such module: nowhere.main"),
        ("report -m .", "no such module: ."),
        ("warm -m __main__", "no such module: __main__"),
        ("warm --all -m json", "--all cannot go with it"),
    ],
)
def test_bad_command_lines_get_a_clear_error(capsys, line, error):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert error in capsys.readouterr().err


def test_the_version_does_not_wait_for_torch(python):
    done = python.run("-X", "importtime", "-m", "native_core", "--version")
    assert done.stdout.startswith(f"native-core {version('native-core')} ")
    assert "| native_core\n" in done.stderr and " torch\n" not in done.stderr


@pytest.mark.parametrize(
    "section, part",
    [
        ("Versions", "native_core.tools.doctor.metadata.entry_points"),
        ("Devices", "torch.cuda.is_available"),
        ("Backends", "native_core.routing.registry.Registry.backend_names"),
        ("Ops", "native_core.tools.doctor.install_command"),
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
