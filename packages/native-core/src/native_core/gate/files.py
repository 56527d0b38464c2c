"""Where the gate's source and its built library lie."""

import hashlib
import platform
from pathlib import Path

from native_core.base import disk, prebuilt
from native_core.base.settings import settings

SOURCE = Path(__file__).with_name("gate.cpp")
FOLDER = "gate"


def library_name(version: str, commit: str, has_new_abi: bool) -> str:
    """The CPU, CUDA and ROCm builds of a release of torch share a gate, which links no GPU code."""
    identity = f"{version.partition('+')[0]} {commit} {has_new_abi} {platform.machine()}".encode()
    source = b"".join(file.read_bytes() for file in [SOURCE, *sorted(SOURCE.parent.glob("*.h"))])
    return hashlib.sha256(identity + source).hexdigest()[:32] + ".so"


def library_path() -> Path:
    """The prebuilt gate for this torch, or else where one that is built here goes."""
    import torch

    name = library_name(
        torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    )
    installed = (path for path in prebuilt.files(FOLDER, name) if disk.is_sound(path))
    return next(installed, settings.cache_dir / FOLDER / name)


def failure_log(path: Path) -> Path:
    """Where a failed build says why. It also keeps later processes from trying again."""
    return path.with_suffix(".log")
