"""The plug-in of docs/extending.md: built, installed and run as that page says."""

import re
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "native-ops-example"
SOURCE = EXAMPLE / "src" / "native_ops_example"


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_page_quotes_the_package():
    quoted = blocks("extending.md", "python")
    for name in ("tril/ops.py", "tril/plan.py", "backend.py"):
        assert (SOURCE / name).read_text() in quoted
    assert (EXAMPLE / "tests" / "test_tril.py").read_text() in quoted
    assert blocks("extending.md", "toml")[0] in (EXAMPLE / "pyproject.toml").read_text()


def test_an_op_needs_under_forty_lines_besides_its_plan_and_kernel():
    files = [*SOURCE.glob("tril/*.py"), EXAMPLE / "tests" / "test_tril.py"]
    rest = [file.read_text() for file in files if file.name not in ("plan.py", "kernel.py")]
    assert "".join(rest).count("\n") + 2 < 40  # and two in pyproject.toml


@pytest.fixture
def installed(python, tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel", reason="needs hatchling")
    (wheel,) = builders.WheelBuilder(str(EXAMPLE)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(python.site)  # all that installing a pure wheel does


@pytest.mark.compiles
def test_the_gpu_op_is_planned_and_compiles(installed, python, tmp_path):
    source = """
        import torch
        from native_core.kit.common import plans_of, specs_of
        from native_cutedsl.cache import KernelCache
        from native_cutedsl.device import H100
        (plan,) = plans_of(torch.tril, torch.empty(2048, 2048, device="meta"), "cutedsl", H100)
        assert KernelCache().find(*specs_of(plan), H100.arch).address
    """
    python.code(source, NATIVE_OPS_CACHE_DIR=str(tmp_path / "cache"))


@pytest.mark.gpu
def test_the_gpu_op_conforms(installed, python):
    done = python.run("-m", "pytest", "-p", "no:cacheprovider", "-rs", EXAMPLE / "tests")
    assert " passed" in done.stdout and "needs the C++ gate" not in done.stdout


def test_the_cpu_op_runs(installed, python):
    usage = [block for block in blocks("extending.md", "python") if block.startswith("import")]
    hard_inputs = """
for x in (torch.randn(4097), torch.randn(90, 200).T[::2], torch.randn(5000).log()):
    assert native_core.explain(torch.median, x)[0].kernel == "partition"
    ours = x.median()
    with native_core.numpy.disabled():
        torch.testing.assert_close(ours, x.median(), rtol=0, atol=0, equal_nan=True)
assert native_core.numpy.available and native_core.numpy.version.major >= 1
"""
    done = python.code("".join(usage) + hard_inputs, NATIVE_OPS_CHECK="1")
    printed = re.findall(r"^# (.*)", "".join(usage), re.MULTILINE)
    assert printed and done.stdout.splitlines() == printed
