"""Compile the gate against this torch. Run as a module, it is the background build."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from native_core.base import disk, prebuilt
from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.gate.files import SOURCE, failure_log, library_path
from native_core.plan.op import Op


class BuildError(Exception):
    pass


def build(ops: Iterable[Op]) -> Path:
    """Build the gate unless a sound one is there that knows these ops. It does not load it."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    path = library_path()
    if not prebuilt.holds(path):
        build_at(path, *_torch_build(), typed_symbols(ops))
    return path


def typed_symbols(ops: Iterable[Op]) -> list[str]:
    """The overloads that the gate is to take unboxed: see `typed.h`."""
    from native_core.torch_private.schema import schema_of  # the background build has no torch

    symbols = {symbol for op in ops if _is_typed(op) for symbol in op.symbols}
    return sorted(symbol for symbol in symbols if schema_of(f"aten::{symbol}").returns_tensors)


def _is_typed(op: Op) -> bool:
    return op.library == "aten" and not op.long_lists


def _typed_header(torch_root: str, symbols: Sequence[str]) -> str:
    """Torch's headers have a struct for each overload, with its signature."""
    lines, structs = [f'#define GATE_TYPED_NAMES "typed ops: {" ".join(symbols)};"'], []
    for symbol in symbols:
        header = Path(torch_root, f"include/ATen/ops/{symbol.partition('.')[0].rstrip('_')}_ops.h")
        struct = symbol.replace(".", "_")
        if header.exists() and f"struct TORCH_API {struct} " in header.read_text():
            lines.append(f"#include <ATen/ops/{header.name}>")
            structs.append(f"at::_ops::{struct}")
    return "\n".join([*lines, f"using TypedOps = std::tuple<{', '.join(structs)}>;\n"])


def _has_typed(path: Path, symbols: Sequence[str]) -> bool:
    found = disk.is_sound(path) and re.search(rb"typed ops: ([^;]*)", path.read_bytes())
    return bool(found and set(symbols) <= set(found[1].decode().split()))


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def has_compiler() -> bool:
    return any(map(shutil.which, compiler()[:1]))


def start_in_background(ops: Iterable[Op]) -> subprocess.Popen[bytes] | None:
    """Start a process that outlives this one, and ends once it or another has tried the build."""
    with suppress_faults(Exception):  # this runs inside the user's call
        path = library_path()
        # In a frozen application, `sys.executable` would start the application again.
        is_futile = failure_log(path).exists() or prebuilt.holds(path) or not has_compiler()
        if not (is_futile or getattr(sys, "frozen", False)):
            disk.claim_directory(path.parent)
            command = [sys.executable, "-P", "-m", __name__, str(path), *_torch_build()]
            command += typed_symbols(ops)
            quiet = subprocess.DEVNULL
            return subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
            )
    return None


def _torch_build() -> tuple[str, str]:
    import torch

    return str(Path(torch.__file__).parent), str(int(torch.compiled_with_cxx11_abi()))


def build_at(
    path: Path, torch_root: str, abi: str, symbols: Sequence[str], retry: bool = True
) -> None:
    """For the torch in the folder `torch_root`, which is not imported."""
    from filelock import FileLock

    disk.claim_directory(path.parent)
    with FileLock(path.with_suffix(".lock")):
        if _has_typed(path, symbols) or (failure_log(path).exists() and not retry):
            return
        with tempfile.TemporaryDirectory(dir=path.parent) as work:
            draft = Path(work, "gate.so")
            Path(work, "typed_ops.h").write_text(_typed_header(torch_root, symbols))
            command = [
                *compiler(),
                *("-std=c++20", "-O2", "-shared", "-fPIC", "-s", "-fvisibility=hidden"),
                *("-fvisibility-inlines-hidden", "-fno-plt"),  # or torch's accessors are far calls
                "-fno-access-control",  # see typed.h
                *(f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{torch_root}/include", str(SOURCE)),
                *(f"-I{work}", "-o", str(draft), f"-L{torch_root}/lib", "-lc10", "-ltorch_cpu"),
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
    build_at(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:], retry=False)
