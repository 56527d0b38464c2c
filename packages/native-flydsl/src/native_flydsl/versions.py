"""Which FlyDSL is installed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

#: The newest Python that the supported versions have wheels for.
NEWEST_PYTHON = (3, 14)


def installed_version() -> Version | None:
    """FlyDSL's version, or None if it is absent or has none, as in a source checkout."""
    from importlib import metadata

    from packaging.version import InvalidVersion, Version

    try:
        return Version(metadata.version("flydsl"))
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None
