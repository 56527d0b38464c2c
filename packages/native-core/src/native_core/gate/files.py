"""Where the gate's source and its built library lie."""

import hashlib
import platform
from pathlib import Path

from native_core.settings import settings

SOURCE = Path(__file__).with_name("gate.cpp")


def library_path() -> Path:
    import torch

    identity = f"{torch.__version__} {torch.version.git_version} {platform.machine()}".encode()
    source = b"".join(file.read_bytes() for file in [SOURCE, *sorted(SOURCE.parent.glob("*.h"))])
    name = hashlib.sha256(identity + source).hexdigest()[:32]
    return settings.cache_dir / "gate" / f"{name}.so"


def failure_log(path: Path) -> Path:
    """Where a failed build says why. It also keeps later processes from trying again."""
    return path.with_suffix(".log")
