"""What core needs to know about a kernel language."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from packaging.version import Version

    from native_core.runtime.kernels import KernelMemo

#: The backends that have a name even when they are not installed, and the platform of each.
OWN_BACKENDS = {"cutedsl": "cuda", "flydsl": "rocm"}

#: `track(items, total)` yields the items, and shows the progress through them.
Track = Callable[[Iterable[Any], int], Iterable[Any]]


class Obstacle(NamedTuple):
    """Why a backend cannot run, and the command or step that would let it."""

    why: str
    fix: str


class Backend:
    """Subclass this, and name an instance in the `native_ops.backends` entry point group."""

    name: str
    #: "cuda" for NVIDIA builds of torch, "rocm" for HIP builds, None for any build.
    platform: str | None = None
    #: The compiler's distribution and the versions that it supports, as pip takes them.
    requirement: str | None = None

    def version(self) -> Version | None:
        """The version of the compiler, if it is installed."""
        return None

    def obstacle(self) -> Obstacle | None:
        """None if kernels can run.

        Asked on every routed call and never at import. Cache the answer, and find it without
        importing the compiler or initialising CUDA.
        """
        return None

    def devices(self) -> list[str]:
        """One line per device, for `native-ops doctor`. May touch the GPU."""
        return []

    def inventory(self) -> list[str]:
        """For `native-ops doctor`: which kernels are prebuilt, and which would be compiled."""
        return []

    def describe(self, index: int) -> Any:
        """For the op kit: what plans may know of a device, as a hashable value, or a `Decline`."""
        return None

    def kernels(self) -> KernelMemo:
        """For the op kit: this process's one memo of the backend's compiled kernels."""
        raise NotImplementedError(f"the {self.name} backend has no kernels for the op kit")

    def warm(self, arch: str | None, program: Callable[[], None] | None, track: Track) -> None:
        """Fill the disk cache, for `native-ops warm`: with what `program` needs, or else with the
        common kernels for `arch` or the GPUs at hand. Raise ValueError to refuse, with the reason.
        """
        if program is None:
            raise ValueError("it has no common set of kernels; name a script")
        program()

    def warm_all(self, arch: str | None, track: Track) -> None:
        """For `native-ops warm --all`: as `warm`, with every kernel that the ops list."""
        self.warm(arch, None, track)


def torch_platform() -> str:
    """Which build of torch this is: "cuda", "rocm" or "cpu"."""
    import torch

    if torch.version.hip:
        return "rocm"
    return "cuda" if torch.version.cuda else "cpu"
