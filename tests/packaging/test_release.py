"""scripts/release.py, in a repository of its own."""

import re
import sys
import tomllib
import zipfile

import pytest

pytestmark = pytest.mark.installs

TOPK = "native-ops-topk"


@pytest.fixture
def shell(new_clone):
    """A clone whose packages are all at 0.1.0, whatever has been released since."""
    shell = new_clone()
    for file in shell.folder.glob("packages/*/pyproject.toml"):
        text = re.sub(r'(?m)^version = ".*"', 'version = "0.1.0"', file.read_text())
        file.write_text(re.sub(r'"(native-[][a-z-]+)>=[^"]*"', r'"\1>=0.1,<0.2"', text))
    shell("git commit -qa --amend --no-edit")
    return shell


def release(shell, *arguments, status=0):
    return shell('"$1" scripts/release.py "${@:2}"', sys.executable, *arguments, status=status)


def state(shell):
    return shell("git log --format=%H%d && git status --short && git diff")


def versions(shell):
    files = shell.folder.glob("packages/*/pyproject.toml")
    return {f.parent.name: tomllib.loads(f.read_text())["project"]["version"] for f in files}


def test_one_package_is_bumped_built_and_tagged(shell):
    before, tag = versions(shell), f"{TOPK}-v0.1.1"
    assert f"git push --atomic origin HEAD {tag}" in release(shell, "tag", TOPK, "patch")
    assert versions(shell) == before | {TOPK: "0.1.1"}
    assert shell("git describe && git status --short") == f"{tag}\n"
    assert shell("git diff --numstat HEAD~") == f"1\t1\tpackages/{TOPK}/pyproject.toml\n"
    assert sorted(file.name for file in (shell.folder / "dist" / tag).iterdir()) == [
        "native_ops_topk-0.1.1-py3-none-any.whl",
        "native_ops_topk-0.1.1.tar.gz",
    ]
    assert "Built and checked" in release(shell, "build", tag)  # as the workflow does


def test_a_first_release_keeps_the_version_and_ships_the_data_files(shell):
    head = shell("git rev-parse HEAD")
    release(shell, "tag", "native-core", "0.1.0")
    assert shell("git rev-parse native-core-v0.1.0^{commit}") == head
    with zipfile.ZipFile(*shell.folder.glob("dist/*/*.whl")) as wheel:
        assert {"native_core/py.typed", "native_core/gate/gate.cpp"} <= set(wheel.namelist())


def test_the_package_without_code_ships_only_its_metadata(shell):
    release(shell, "tag", "native-ops", "patch")
    with zipfile.ZipFile(*shell.folder.glob("dist/native-ops-v0.1.1/*.whl")) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist()} == {
            "native_ops-0.1.1.dist-info"
        }


EXCLUDE_DATA = f"""
printf '[tool.hatch.build]\\nexclude = ["*.toml"]\\n' >> packages/{TOPK}/pyproject.toml
git commit -qam Exclude"""


@pytest.mark.parametrize(
    "before, arguments, why",
    [
        ("touch notes", f"tag {TOPK} patch", "commit or remove these changes first:\n?? notes"),
        ("", f"tag {TOPK} soon", "'soon' is neither a version nor"),
        ("", f"tag {TOPK} 0.0.9", "already at 0.1.0"),
        (f"git tag {TOPK}-v0.1.1", f"tag {TOPK} 0.1.1.0", "v0.1.1 is already released"),
        ("", "tag native-core minor", f"{TOPK} requires native-core<0.2,>=0.1, which excludes 0.2"),
        (EXCLUDE_DATA, f"tag {TOPK} patch", "differ in ['native_ops_topk/workloads.toml']"),
        ("", f"build {TOPK}-v0.3.0", "is at version 0.1.0, not 0.3.0"),
        ("", "build v0.1.0", "is not PACKAGE-vVERSION"),
    ],
    ids=["dirty", "no version", "older", "released", "range", "lost file", "wrong tag", "no tag"],
)
def test_a_refusal_says_why_and_changes_nothing(shell, before, arguments, why):
    shell(before)
    expected = state(shell)
    assert why in release(shell, *arguments.split(), status=1)
    assert state(shell) == expected
