import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What would let the checkout, or the environment that runs the tests, show through.
LEAKS = ("NATIVE_OPS_", "PYTHON", "GIT_", "UV_NO_SOURCES", "UV_PYTHON", "VIRTUAL_ENV")


class Shell:
    """Runs command lines in one folder, as a user with git and uv would."""

    def __init__(self, folder):
        uv = pytest.importorskip("uv", reason="needs uv and a package index")
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(LEAKS)}
        self.env["PATH"] = f"{Path(uv.find_uv_bin()).parent}:{os.environ['PATH']}"
        self.env["GIT_CONFIG_GLOBAL"] = os.devnull
        for role in ("AUTHOR", "COMMITTER"):
            self.env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}

    def __call__(self, line, *arguments, status=0, cwd=None, **variables):
        """Gives stdout and stderr together. `arguments` are the line's $1, $2 and so on."""
        done = subprocess.run(
            ["bash", "-ec", line, "bash", *map(str, arguments)],
            cwd=cwd or self.folder,
            env=self.env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, f"{line}\n{done.stdout}"
        return done.stdout


@pytest.fixture
def empty_shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="session")
def new_clone(tmp_path_factory):
    """Makes a git repository of the packages as they are now, and gives a `Shell` in it."""

    def make():
        shell = Shell(tmp_path_factory.mktemp("clone"))
        litter = shutil.ignore_patterns("__pycache__", "dist")
        for name in ("packages", "scripts"):
            shutil.copytree(ROOT / name, shell.folder / name, ignore=litter)
        shutil.copy(ROOT / ".gitignore", shell.folder)
        (shell.folder / "scripts" / "untagged_releases.txt").write_text("")  # it has no history
        shell("git init -q && git add . && git commit -qm Start")
        return shell

    return make
