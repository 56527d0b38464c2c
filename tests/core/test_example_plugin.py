"""The plug-in of docs/extending.md: built, installed and run as that page says."""

import re
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "native-ops-example"


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_page_quotes_the_package():
    quoted = blocks("extending.md", "python")
    for name in ("backend.py", "median.py"):
        assert (EXAMPLE / "src" / "native_ops_example" / name).read_text() in quoted
    assert blocks("extending.md", "toml")[0] in (EXAMPLE / "pyproject.toml").read_text()


def test_it_installs_and_runs(python, tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel", reason="needs hatchling")
    (wheel,) = builders.WheelBuilder(str(EXAMPLE)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(python.site)  # all that installing a pure wheel does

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
