"""Machine code that wheels have installed: gates, and each backend's kernels.

All those wheels put their files in one namespace package. The name of a gate or a kernel is a
digest of what it was built from, so one that does not match this install is never found.
"""

from importlib.util import find_spec
from pathlib import Path

PACKAGE = "native_ops_prebuilt"


def files(folder: str, pattern: str) -> list[Path]:
    return [path for root in _roots() for path in sorted((root / folder).glob(pattern))]


def holds(path: Path) -> bool:
    """Such a file is trusted as the installed Python code is, whoever can write its folder."""
    return any(map(path.is_relative_to, _roots()))


def _roots() -> list[Path]:
    spec = find_spec(PACKAGE)
    return [Path(place) for place in (spec and spec.submodule_search_locations) or ()]
