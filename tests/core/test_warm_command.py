"""`native-ops warm` with backends that compile nothing, and the settings that it depends on."""

import sys
from pathlib import Path

import pytest

from native_core.base.settings import Settings
from native_core.plugin import Backend, settings
from native_core.tools import cli


class Watching(Backend):
    """A third party's, which knows only `warm`."""

    def __init__(self, name, log, fault=None):
        self.name, self.log, self.fault = name, log, fault

    def warm(self, arch, program, track):
        if self.fault:
            raise self.fault
        self.log.append(f"{self.name} watches")
        if program:
            program()
        self.log.append(f"{self.name} compiles, {settings.compile}")


@pytest.fixture
def log(registry, monkeypatch):
    monkeypatch.setattr(settings, "gate", False)
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "log", [], raising=False)
    return sys.log


@pytest.fixture
def warm(registry, log, tmp_path):
    def run(source, **faults):
        registry.backends |= {name: Watching(name, log, faults.get(name)) for name in "abc"}
        (tmp_path / "script.py").write_text(f"import sys; sys.log.append('script')\n{source}")
        return cli.main(["warm", str(tmp_path / "script.py")])

    return run


def test_the_script_runs_once_and_every_backend_sees_it(warm, log, monkeypatch):
    monkeypatch.setattr(settings, "compile", "never")
    assert warm("", b=ValueError("no")) == 1
    assert log == ["a watches", "c watches", "script", "c compiles, allow", "a compiles, allow"]
    assert settings.compile == "never"


@pytest.mark.parametrize("error", [ValueError, OSError, KeyError, SystemExit])
def test_the_scripts_failure_is_its_own_and_comes_after_compiling(warm, log, error):
    with pytest.raises(error) as raised:
        warm(f"raise {error.__name__}(3)")
    assert raised.traceback[-1].path.name == "script.py"
    assert log.count("script") == 1 and log[-1] == "a compiles, allow"


def test_a_backends_failure_is_one_line(warm, capsys):
    assert warm("", a=KeyError("sm_999")) == 1
    assert "a: KeyError: 'sm_999'" in capsys.readouterr().out


def test_all_falls_back_to_a_backends_common_set(registry, log):
    registry.backends["a"] = Watching("a", log)
    assert cli.main(["warm", "--all"]) == 0 and log == ["a watches", "a compiles, allow"]


def test_the_home_of_an_unknown_user_is_left_as_the_shell_leaves_it():
    assert Settings({"NATIVE_OPS_CACHE_DIR": "~nobodyhere/c"}).cache_dir == Path("~nobodyhere/c")
