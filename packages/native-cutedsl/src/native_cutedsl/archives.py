"""Prebuilt kernels. A wheel installs one zip archive, for one op package and one architecture.

Each member is a kernel's shared library, under its `store.kernel_name`. The archive's comment is
the digest of the package's source, by which a whole archive is seen to be out of date.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from native_core.base import prebuilt
from native_core.base.interrupts import suppress_faults
from native_core.plugin import warn_once
from native_cutedsl import loader, shim, store
from native_cutedsl.device import RUNS_CODE_OF

FOLDER = "cutedsl"
_DAMAGE = OSError, EOFError, BadZipFile, zlib.error


@cache
def installed() -> list[Path]:
    """Each is `cutedsl/ARCH/PACKAGE.zip`."""
    return prebuilt.files(FOLDER, "*/*.zip")


@cache
def examine(path: Path) -> ZipFile | str:
    """The archive, or why it is ignored."""
    if not find_spec(path.stem):
        return "its op package is not installed"
    with suppress_faults(*_DAMAGE):
        archive = ZipFile(path)
        if archive.comment != store.source_digest(path.stem).encode():
            return "they were built for other versions of the packages"
        return archive if shim.find() else "the matching native-cutedsl-shim is not installed"
    return "the archive is damaged"


def load(spec: object, arch: str) -> loader.Compiled | None:
    if found := find(spec, arch):
        archive, name = found
        with suppress_faults(*_DAMAGE):
            return loader.load_content(archive.read(name))
        warn_once(f"ignoring prebuilt kernels that do not load, in {archive.filename}")
    return None


def find(spec: object, arch: str) -> tuple[ZipFile, str] | None:
    for archive in usable_for(spec, arch):
        name = store.kernel_name(spec, RUNS_CODE_OF.get(arch, arch))
        with suppress_faults(KeyError):
            return archive, archive.getinfo(name).filename
    return None


def usable_for(spec: object, arch: str) -> Iterator[ZipFile]:
    """The archive of its package. This backend's own kernels, for sorting, may be in any."""
    package = type(spec).__module__.partition(".")[0]
    for path in installed():
        if serves(path, arch) and package in (path.stem, __package__):
            if isinstance(archive := examine(path), ZipFile):
                yield archive


def serves(path: Path, arch: str) -> bool:
    return path.parent.name == RUNS_CODE_OF.get(arch, arch)
