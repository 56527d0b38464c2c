"""A user's script or module, for the commands that watch one run."""

import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class UserProgram:
    name: str
    args: Sequence[str]
    is_module: bool = False

    def exists(self) -> bool:
        """Of a module's name only the first part is looked for, since that runs no code."""
        if not self.is_module:
            return Path(self.name).is_file()
        top = self.name.partition(".")[0]
        sys.path.insert(0, os.getcwd())
        try:
            return top not in ("", "__main__") and find_spec(top) is not None
        finally:
            del sys.path[0]

    def __call__(self) -> None:
        """Run it as `python` would. Its exception, or its exit with a failure, is ours."""
        sys.argv = [self.name, *self.args]
        try:
            if self.is_module:
                sys.path.insert(0, os.getcwd())
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(self.name).resolve().parent))
                runpy.run_path(self.name, run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise
