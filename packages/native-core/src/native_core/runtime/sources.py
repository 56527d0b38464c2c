"""A digest of the source that a kernel is compiled from, found without importing any of it.

It covers whole packages: those named, and all that their `import` statements lead to. Of core it
covers only what kernels use, so that a new release of core keeps the prebuilt kernels.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from glob import escape, glob
from importlib.util import find_spec
from itertools import islice

from native_core.base.interrupts import reraise_interrupt

# It starts with a newline, and not with `^`, since searching for a literal is much faster.
_IMPORT = re.compile(rb"\n[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))")

# None of their code ends up in a kernel.
_HOST_SIDE = frozenset({"torch", "filelock", "packaging", *sys.stdlib_module_names})

# A key has its own compiler's version and names its own backend. The other vendor's, which an op
# for both imports, have no part in the kernel.
_TOOLCHAINS = frozenset({"cutlass", "cuda", "tvm_ffi", "native_cutedsl", "flydsl", "native_flydsl"})

#: The files of core that a kernel's code may use.
KERNEL_TABLES = (
    *("base/dtypes.py", "plan/integers.py", "plan/types.py"),
    *("kit/axes.py", "kit/dtypes.py", "kit/integers.py", "kit/plan.py"),
)

# A package with more files would take too long to read, so its installed version stands for it.
_MOST_FILES = 400


@cache
def digest(*modules: str, without: frozenset[str] = frozenset()) -> str:
    """`without` names files that have no part in a kernel, such as "package/commands.py"."""
    waiting = {module.partition(".")[0] for module in modules}
    found: dict[str, str] = {}
    while waiting:
        package = waiting.pop()
        found[package], imported = _read(package, without)
        waiting |= imported.difference(found, _HOST_SIDE, _TOOLCHAINS)
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()


def has_source(module: str) -> bool:
    """Not so for a notebook's `__main__`, which no digest could tell from the next one."""
    return any(map(os.path.exists, _places(module.partition(".")[0])))


@cache
def _read(package: str, without: frozenset[str]) -> tuple[str, frozenset[str]]:
    """Its own digest, and the packages that it imports."""
    places = _places(package)
    if package == "native_core":
        files = [f"{place}/{name}" for place in places for name in KERNEL_TABLES]
    else:
        files = list(islice((file for place in places for file in _files(place)), _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        releases = (info for place in places for info in glob(f"{escape(place)}-*-info"))
        return repr(sorted(map(os.path.basename, releases))), frozenset()
    ignored = tuple(f"/{name}" for name in without)
    source = b"\n".join([b"", *(_content(file) for file in files if not file.endswith(ignored))])
    statements = _IMPORT.findall(source)
    names = (name for one, several in statements for name in (one or several).decode().split(","))
    imported = frozenset(re.split(r"[. ]", name.strip())[0] for name in names) - {"", "__main__"}
    return hashlib.sha256(source).hexdigest(), imported


def _places(package: str) -> list[str]:
    """Its folders, or its one file, or nothing if it is not installed."""
    if module := sys.modules.get(package):
        folders, file = vars(module).get("__path__"), vars(module).get("__file__")
    elif spec := find_spec(package):
        folders, file = spec.submodule_search_locations, spec.origin
    else:
        return []
    return list(folders or filter(None, [file]))


def _files(place: str) -> Iterator[str]:
    if os.path.isfile(place):
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = sorted(name for name in inner if name.isidentifier() and name != "__pycache__")
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(".py"))


def _content(file: str) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:
            return stream.read()
    except OSError as error:  # such as an editor's lock, which is a dangling link
        reraise_interrupt(error)
        return b""
