"""The plug-in of docs/extending.md: built, installed and run as that page says."""

import re
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.any_torch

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
def test_the_gpu_op_is_planned_compiled_and_launched(installed, python, tmp_path, stand_in_driver):
    source = """
        import torch
        from native_core.kit.common import plans_of
        from native_cutedsl import store
        from native_cutedsl.cache import KernelCache
        from native_cutedsl.device import H100

        def plan(x, diagonal=0):
            return plans_of(lambda x: x.tril(diagonal), x, "cutedsl", H100)[0]

        x = torch.empty(3, 1001, 2048, device="meta")
        for unfit in x.mT, x[..., :-4], x.view(-1, 2), x.half(), x[0, :8]:
            assert plan(unfit).reason
        assert plan(x, 1 << 40).launches[0].arguments[-1] == 2048

        (launch,) = plan(x[:, :, :1000].contiguous(), -5).launches
        assert launch.arguments[2:] == [750750, 1001, 250, -5]
        KernelCache().find(launch.spec, H100.arch)
        kernel = store.load(store.entry_path(launch.spec, H100.arch))
        kernel.function(1 << 40, 1 << 41, *launch.arguments[2:], 77)
    """
    cache = str(tmp_path / "cache")
    done = python.code(source, NATIVE_OPS_CACHE_DIR=cache, LD_LIBRARY_PATH=stand_in_driver)
    assert done.stdout.endswith(": 2933 blocks of 256 on stream 77\n")  # the last is not full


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
