"""Compile the gate against this torch. Run as a module, it is the background build."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from native_core.base import disk, prebuilt
from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.gate.files import SOURCE, failure_log, library_path


class BuildError(Exception):
    pass


def build() -> Path:
    """Build the gate unless a sound one is there. It does not load it."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    path = library_path()
    if not prebuilt.holds(path):
        build_at(path, *_torch_build())
    return path


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def has_compiler() -> bool:
    return any(map(shutil.which, compiler()[:1]))


def start_in_background() -> subprocess.Popen[bytes] | None:
    """Start a process that outlives this one, and ends once it or another has tried the build."""
    with suppress_faults(Exception):  # this runs inside the user's call
        path = library_path()
        # In a frozen application, `sys.executable` would start the application again.
        is_futile = failure_log(path).exists() or prebuilt.holds(path) or not has_compiler()
        if not (is_futile or getattr(sys, "frozen", False)):
            disk.claim_directory(path.parent)
            command = [sys.executable, "-P", "-m", __name__, str(path), *_torch_build()]
            quiet = subprocess.DEVNULL
            return subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
            )
    return None


def _torch_build() -> tuple[str, str]:
    import torch

    return str(Path(torch.__file__).parent), str(int(torch.compiled_with_cxx11_abi()))


def build_at(path: Path, torch_root: str, abi: str, retry: bool = True) -> None:
    """For the torch in the folder `torch_root`, which is not imported."""
    from filelock import FileLock

    disk.claim_directory(path.parent)
    with FileLock(path.with_suffix(".lock")):
        if disk.is_sound(path) or (failure_log(path).exists() and not retry):
            return
        with tempfile.TemporaryDirectory(dir=path.parent) as work:
            draft = Path(work, "gate.so")
            command = [
                *compiler(),
                *("-std=c++20", "-O2", "-shared", "-fPIC", "-s", "-fvisibility=hidden"),
                *("-fvisibility-inlines-hidden", "-fno-plt"),  # or torch's accessors are far calls
                "-fno-access-control",  # see typed.h
                *(f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{torch_root}/include", str(SOURCE)),
                *("-o", str(draft), f"-L{torch_root}/lib", "-lc10", "-ltorch_cpu"),
            ]
            try:
                subprocess.run(command, check=True, capture_output=True, text=True)
            except (OSError, subprocess.CalledProcessError) as error:
                reraise_interrupt(error)
                failure_log(path).write_text(getattr(error, "stderr", None) or str(error))
                raise BuildError(f"the gate did not compile; see {failure_log(path)}") from error
            disk.publish(draft, path)
        failure_log(path).unlink(missing_ok=True)


if __name__ == "__main__":
    os.nice(10)
    build_at(Path(sys.argv[1]), sys.argv[2], sys.argv[3], retry=False)
