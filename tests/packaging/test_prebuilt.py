"""The wheels of machine code: built with one kernel each, installed, and run with no compiler."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.installs

HERE = Path(__file__).parent
RELEASE = torch.__version__.partition("+")[0]
OPS = [
    f"native-ops-{name}"
    for name in (
        "image",
        "index",
        "norm",
        "optim",
        "pointwise",
        "reductions",
        "scan",
        "sort",
        "topk",
    )
]


@pytest.fixture(scope="module")
def shell(new_clone, built, tmp_path_factory):
    """In a download folder, far from the clone, after the README's commands have run under `sh`."""
    shell, home = new_clone(), tmp_path_factory.mktemp("home")
    shell('uv venv --python "$1" "$2"', sys.executable, home / "venv")
    shell.env |= {
        "VIRTUAL_ENV": str(home / "venv"),
        "PATH": f"{home / 'venv' / 'bin'}:{shell.env['PATH']}",
        "PYTHONPYCACHEPREFIX": str(home / "bytecode"),
        "NATIVE_OPS_CACHE_DIR": str(home / "cache"),
    }
    tools = f"torch=={RELEASE} numpy nvidia-cutlass-dsl apache-tvm-ffi wheel"
    shell(f"uv pip install {tools} ./packages/native-{{core,cutedsl,ops-*}}")
    shutil.copytree(built, shell.folder / "build" / "prebuilt")  # as after an interrupted run
    shell(f"python scripts/prebuild.py sm_90 --sample 1 --torch {RELEASE}")
    shell('tar -C dist -cf "$1" sm_90', home / "native-ops-sm_90.tar")
    shell(f"uv pip install --exact torch=={RELEASE} numpy pip rich packaging")
    shutil.rmtree(shell.folder)

    shell.folder = home
    readme = (HERE.parents[1] / "README.md").read_text()
    shell('sh -ec "$1"', re.search(r"(?ms)^```sh\n(.*?)^```", readme)[1], PIP_NO_INDEX="1")
    return shell


@pytest.fixture(scope="module")
def run(shell, stand_in_driver):
    """Run Python with nothing else on the PATH, and the stand-in for a driver."""

    def python(*arguments):
        line = 'PATH="$VIRTUAL_ENV/bin"; python -P "$@"'
        return shell(line, *arguments, LD_LIBRARY_PATH=stand_in_driver)

    return python


def test_kernels_launch_with_no_compiler_and_no_cache(shell, run):
    *log, result = run(HERE / "jobs.py", "launch_prebuilt").splitlines()
    assert json.loads(result) == {"packages": OPS, "gate": True, "compilers": []}
    assert log.count("load") == len(OPS)
    assert len([line for line in log if re.fullmatch(r"launch .* on stream 77", line)]) >= len(OPS)
    assert not (shell.folder / "cache").exists()


def test_doctor_says_what_is_prebuilt_and_what_no_longer_matches(shell, run):
    (site,) = shell.folder.glob("venv/lib/*/site-packages")
    edited = {
        file: file.read_text()
        for file in (site / "native_ops_scan" / "spec.py", site / "native_core" / "gate" / "tape.h")
    }
    try:
        for file, text in edited.items():
            file.write_text(text + "\n")
        said = " ".join(run("-m", "native_core", "doctor").split())
    finally:
        for file, text in edited.items():
            file.write_text(text)
    assert "cutedsl: on" in said and "prebuilt sm_90 kernels of native-ops-norm: 1" in said
    assert "native-ops-scan: ignored, because they were built for other versions" in said
    assert "stay on PyTorch's kernels: native-ops-scan calls" in said
    assert "the prebuilt gates are ignored" in said and "C++ gate: off" in said
    assert "compiler: none, because CuTeDSL is not installed" in said


def test_the_uninstall_command_leaves_no_machine_code(shell):
    page = (HERE.parents[1] / "docs" / "install.md").read_text()
    shell(re.search(r"(?s)## Uninstalling.*?```sh\n(.*?)```", page)[1])
    left = shell.folder.glob("venv/lib/*/site-packages/native_*/**/*")
    assert [path for path in left if path.is_file()] == []  # pip leaves a shared folder, empty
