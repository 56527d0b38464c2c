"""The environment variables, as people type them."""

import re
from pathlib import Path

import pytest

from native_core.base.settings import Settings

pytestmark = pytest.mark.any_torch

FLAGS = {
    "FORCE": "force",
    "CHECK": "check",
    "BATCH_INVARIANT": "starts_invariant",
    "SKIP_VERSION_CHECK": "skip_version_check",
    "GATE": "gate",
}
YES = "1", "true", "True", "YES", "y", "on", "enabled", '"1"', " yes\r"
NO = "0", "false", "FALSE", "no", "N", "Off", "disabled", "None", "'0'"


def understood(**values):
    settings = Settings({f"NATIVE_OPS_{name}": value for name, value in values.items()})
    assert settings.complaints == []
    return settings


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_takes_the_usual_spellings(name):
    for value in YES + NO:
        assert getattr(understood(**{name: value}), FLAGS[name]) is (value in YES), value


def test_yes_and_no_are_not_folders():
    assert {understood(REPORT=value).report_dir for value in NO} == {None}
    assert {understood(REPORT=value).report_dir for value in YES} == {Path("native-ops-report")}
    assert understood(REPORT="./0").report_dir == Path("0")
    settings = Settings({"NATIVE_OPS_CACHE_DIR": "off"})
    assert settings.cache_dir == understood().cache_dir and "./off" in settings.complaints[0]


def test_a_report_that_is_off_makes_no_folder(python, tmp_path):
    assert python.code("import torch", NATIVE_OPS_REPORT="0").stderr == ""
    assert list(tmp_path.iterdir()) == [python.site]


def test_a_folder_may_be_quoted():
    settings = understood(REPORT='"my reports"', CACHE_DIR="'~/kernels'\r")
    assert settings.report_dir == Path("my reports")
    assert settings.cache_dir == Path.home() / "kernels"


def test_compile_takes_yes_and_no_and_suggests_a_policy():
    assert {understood(COMPILE=value).compile for value in (*NO, '"Never"')} == {"never"}
    assert {understood(COMPILE=value).compile for value in YES} == {"allow"}
    settings = Settings({"NATIVE_OPS_COMPILE": "backgroud"})
    assert settings.compile == "allow" and "did you mean 'background'" in settings.complaints[0]


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("NATIVE_OPS_DISABLED", "DISABLE"),
        ("NATIVE_OP_DISABLE", "DISABLE"),
        ("NATVE_OPS_FORCE", "FORCE"),
        ("NATIVEOPS_GATE", "GATE"),
        ("native_ops_check", "CHECK"),
        ("NATIVE_OPS_CACHE", "CACHE_DIR"),
        ("NATIVE_OPS_REPORT_DIR", "REPORT"),
        ("NATIVE_OPS_INVARIANT", "BATCH_INVARIANT"),
    ],
)
def test_a_misspelt_variable_gets_the_nearest_one(typed, meant):
    (complaint,) = Settings({typed: "1"}).complaints
    assert f"ignoring {typed}:" in complaint and f"did you mean 'NATIVE_OPS_{meant}'" in complaint


@pytest.mark.parametrize("typed", ["NATIVE_OPS", "NATIVE_OPS_VERBOSITY"])
def test_a_variable_that_is_like_none_of_ours_gets_those_of_the_manual(typed):
    (complaint,) = Settings({typed: "0"}).complaints
    page = (Path(__file__).parents[2] / "docs" / "controls.md").read_text()
    documented = set(re.findall(r"^\| `(NATIVE_OPS_\w+)=", page, re.MULTILINE))
    assert set(re.findall(r"NATIVE_OPS_\w+", complaint)) - {typed} == documented


def test_other_programs_variables_are_left_alone():
    names = "TORCH_NATIVE_SKIP_VERSION_CHECK TORCH_DISABLE_NATIVE_JIT NATIVE_OPTS DS_BUILD_OPS_DIR"
    assert Settings(dict.fromkeys(names.split(), "1")).complaints == []
