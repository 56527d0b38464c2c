"""The backend says whether its kernel language can run, without importing it."""

from functools import cache
from importlib import metadata

from packaging.version import Version

from native_core.plugin import Backend, Obstacle


@cache
def numpy_version() -> Version | None:
    try:
        return Version(metadata.version("numpy"))
    except metadata.PackageNotFoundError:
        return None


class NumPy(Backend):
    name = "numpy"

    def version(self) -> Version | None:
        return numpy_version()

    def obstacle(self) -> Obstacle | None:
        return None if numpy_version() else Obstacle("NumPy is not installed", "pip install numpy")


BACKEND = NumPy()
