"""The manual's examples run, its links lead somewhere, and the users' pages stay short.

Those of extending.md, traits.md and install.md have tests of their own.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.any_torch

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TOPICS = "install", "accelerated", "numerics", "controls", "performance", "export", "report"
USERS_PAGES = ["README.md", *(f"docs/{topic}.md" for topic in TOPICS)]
# The tables that benchmarks/tables.py writes.
GENERATED = re.compile(r"^\| (Workload|Program|Kind of program|Family) \|.*\n(\|.*\n)+", re.M)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/controls.md",
        "docs/numerics.md",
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


def count_words(page):
    """Commands and examples count, but the bars and rules of a table are no words."""
    text = (ROOT / page).read_text()
    if page in ("README.md", "docs/performance.md"):
        text = GENERATED.sub("", text)
    return sum(any(map(str.isalnum, word)) for word in text.split())


def test_the_users_pages_are_short():
    counts = {page: count_words(page) for page in USERS_PAGES}
    assert sum(counts.values()) < 7000, counts


def test_the_readmes_install_from_source_is_one_that_is_tested():
    (command,) = re.findall(r"^uv pip install .*", (ROOT / "README.md").read_text(), re.M)
    assert f"\n{command}  # NVIDIA\n" in (ROOT / "docs" / "install.md").read_text()
