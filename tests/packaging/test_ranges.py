"""scripts/ranges.py, on a repository of two small packages."""

import re
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.any_torch

SCRIPTS = Path(__file__).parents[2] / "scripts"
CORE, OP = "packages/native-core", "packages/native-ops-toy"
TABLE, OPS = f"{CORE}/src/native_core/table.py", f"{OP}/src/native_ops_toy/ops.py"
FILES = {
    f"{CORE}/pyproject.toml": '[project]\nname = "native-core"\nversion = "0.1.0"\n'
    "dependencies = []\n",
    f"{OP}/pyproject.toml": '[project]\nname = "native-ops-toy"\nversion = "0.1.0"\n'
    'dependencies = ["native-core>=0.1,<0.2"]\n',
    TABLE: "LIMIT = 1\nclass Op:\n    name: str\n    smallest: int = 0\n    def plan(self): ...\n"
    "def register(ops, key=None): ...\ndef unused(x): ...\n",
    OPS: "from native_core import table\nfrom native_core.table import LIMIT, Op\n"
    "table.register([Op('toy', LIMIT)])\n",
    "scripts/untagged_releases.txt": "",
    ".gitignore": "__pycache__\n",
}


class Repository:
    def __init__(self, shell):
        self.shell, self.folder = shell, shell.folder

    def edit(self, path, old, new):
        text = (self.folder / path).read_text()
        assert old in text
        (self.folder / path).write_text(text.replace(old, new))

    def check(self, status):
        return self.shell('"$1" scripts/ranges.py', sys.executable, status=status)

    def follow_the_advice(self):
        """Make the edits that the check asks for. Gives both versions and the range."""
        for _ in range(5):
            said = self.shell('"$1" scripts/ranges.py || true', sys.executable)
            for path, line in re.findall(r"In (\S+), write: (.*)", said):
                pattern = 'version = ".*"' if line.startswith("version") else '"native-core>.*?"'
                file = self.folder / path
                if line > re.search(pattern, file.read_text())[0] or line.startswith('"'):
                    file.write_text(re.sub(pattern, line, file.read_text()))
            if not said:
                break
        assert self.check(status=0) == ""
        text = "".join((self.folder / p / "pyproject.toml").read_text() for p in (CORE, OP))
        return re.findall(r'"(?:native-core)?([>0][^"]*)"', text)


@pytest.fixture
def repository(empty_shell):
    """Both packages are released at 0.1.0, without a tag."""
    shutil.copytree(SCRIPTS, empty_shell.folder / "scripts")
    for path, text in FILES.items():
        (empty_shell.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (empty_shell.folder / path).write_text(text)
    empty_shell("git init -q && git add . && git commit -qm Start")
    empty_shell("git rev-parse HEAD > scripts/untagged_releases.txt")
    repository = Repository(empty_shell)
    assert repository.check(status=0) == ""
    return repository


@pytest.mark.parametrize(
    "old, new",
    [
        ("LIMIT = 1", "LIMIT = 2"),
        ("def unused(x)", "def renamed(y)"),
        ("key=None", "key=None, more=1"),
        ("    def plan", "    aliases: tuple = ()\n    def plan"),
    ],
)
def test_a_change_that_a_sibling_survives_takes_a_patch_version(repository, old, new):
    repository.edit(TABLE, old, new)
    assert "pip would not replace 0.1.0" in repository.check(status=1)
    assert repository.follow_the_advice() == ["0.1.1", "0.1.0", ">=0.1,<0.2"]


@pytest.mark.parametrize(
    "old, new, lost",
    [
        ("LIMIT =", "MOST =", "native_core.table.LIMIT"),
        ("def register", "def offer", "native_core.table.register"),
        ("ops, key=None", "ops, key", "register(ops)"),
        ("ops, key=None", "ops", "register(key at position 1)"),
        ("    smallest: int = 0\n", "", "Op.smallest"),
        ("plan(self)", "plan(self, x)", "Op.plan(self)"),
    ],
)
def test_a_change_to_what_a_sibling_uses_takes_a_minor_version(repository, old, new, lost):
    repository.edit(TABLE, old, new)
    repository.edit(f"{CORE}/pyproject.toml", "0.1.0", "0.1.1")
    assert lost in repository.check(status=1).partition("no longer has")[2]
    assert repository.follow_the_advice() == ["0.2.0", "0.1.1", ">=0.2.0,<0.3"]


def test_a_module_that_moves_is_lost(repository):
    repository.shell(f"mv {TABLE} {TABLE.replace('table', 'tables')}")
    assert "no longer has native_core.table," in repository.check(status=1)


def test_a_package_that_uses_something_new_raises_its_lower_bound(repository):
    repository.edit(TABLE, "LIMIT = 1", "LIMIT = NEW = 1")
    repository.edit(OPS, "LIMIT", "NEW")
    assert repository.follow_the_advice() == ["0.1.1", "0.1.1", ">=0.1.1,<0.2"]


def test_a_version_may_change_freely_until_it_is_tagged(repository):
    repository.edit(TABLE, "LIMIT", "MOST")
    repository.edit(OPS, "LIMIT", "MOST")
    assert repository.follow_the_advice() == ["0.2.0", "0.1.1", ">=0.2.0,<0.3"]
    repository.edit(TABLE, "def register", "def offer")
    repository.edit(OPS, "register", "offer")
    repository.check(status=0)
    repository.shell("git commit -qam Next && git tag native-core-v0.2.0")
    repository.check(status=0)
    repository.edit(TABLE, "MOST = 1", "MOST = 2")
    assert "pip would not replace 0.2.0" in repository.check(status=1)


def test_a_clone_without_the_release_says_how_to_fetch_it(repository):
    (repository.folder / "scripts/untagged_releases.txt").write_text("1" * 40)
    assert "git fetch --unshallow" in repository.check(status=1)
