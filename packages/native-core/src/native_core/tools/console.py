"""Where commands and reports print."""

import sys
from typing import TextIO

from rich.console import Console

_FILE_WIDTH = 160  # a log file has room for a wide table


def plain_console(file: TextIO | None = None) -> Console:
    """It takes text as it is: shapes look like markup's tags."""
    width = None if (file or sys.stdout).isatty() else _FILE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)
