"""The manual's examples run, and its links lead somewhere.

Those of extending.md, traits.md and install.md have tests of their own.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/controls.md",
        "docs/export.md",
        "packages/native-core/README.md",
        pytest.param("docs/amd.md", marks=pytest.mark.emulated),
    ],
)
def test_examples_run(python, tmp_path, page):
    if page == "docs/amd.md" and not find_spec("ziglang"):
        pytest.skip("needs native-flydsl[testing]")
    (example,) = examples(page)
    if not torch.cuda.is_available():
        example = example.replace('"cuda"', '"cpu"')
    (tmp_path / "example.py").write_text(example)  # the DSLs read a kernel's source file
    python.run("example.py")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
