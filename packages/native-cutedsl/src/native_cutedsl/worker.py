"""Compile kernels into the disk cache in another process, which keeps CuTeDSL out of the user's.

`multiprocessing` would run an unguarded script again, so that process is started by `subprocess`.
Its standard input is a file, from which it reads the `Job`, and to which it appends each `Outcome`.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from native_core.base import disk
from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.kit.kernels import CompileError, Spec, brief
from native_core.plugin import record_compile
from native_cutedsl import build, shim, store


class Unreachable(Exception):
    """Only the process that has the spec can compile it."""


#: The seconds that compiling took, or why it failed. An OSError means that it could not be saved.
Outcome = float | CompileError | OSError | Unreachable


class Job(NamedTuple):
    kernels: list[tuple[bytes, str, Path]]
    """For each: its pickled spec, the digest of its source, and where it goes."""
    arch: str
    linker: str
    shim: Path | None


def fill(paths: Mapping[Spec, Path], arch: str, *, outlives_ctrl_c: bool) -> list[Outcome]:
    """Wait until one process has compiled each spec and saved it at its path."""
    kernels = [
        (_pickled(spec), store.source_digest(type(spec).__module__), path.absolute())
        for spec, path in paths.items()
    ]
    if not (_has_interpreter() and any(pickled for pickled, _, _ in kernels)):
        return [Unreachable()] * len(paths)
    try:
        answers = _run(Job(kernels, arch, build.find_linker(), shim.find()), outlives_ctrl_c)
    except OSError as error:
        reraise_interrupt(error)
        return [error] * len(paths)
    # If it died while compiling, the same work could kill the user's process.
    unanswered = CompileError("the compiler's process died") if answers else Unreachable()
    outcomes = [*answers[1:], *[unanswered] * len(paths)][: len(paths)]
    for spec, outcome in zip(paths, outcomes, strict=True):
        if isinstance(outcome, float) and outcome:
            record_compile(repr(spec), outcome)
    return outcomes


def _pickled(spec: Spec) -> bytes:
    if type(spec).__module__ != "__main__":
        with suppress_faults(Exception):
            return pickle.dumps(spec)
    return b""


def _has_interpreter() -> bool:
    """In a frozen or an embedding application, `sys.executable` is the application itself."""
    return not getattr(sys, "frozen", False) and "python" in Path(sys.executable or "").name.lower()


def _run(job: Job, outlives_ctrl_c: bool) -> list[Any]:
    with tempfile.TemporaryFile(dir=job.kernels[0][2].parent, buffering=0) as file:
        length = file.write(pickle.dumps(job))
        file.seek(0)
        subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.main()"],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_environment(job.arch),
            start_new_session=outlives_ctrl_c,
        )
        file.seek(length)
        return list(_unpickled(file))


def _unpickled(file: IO[bytes]) -> Iterator[Any]:
    with suppress_faults(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def _environment(arch: str) -> dict[str, str]:
    unwanted = "PYTHONWARNINGS", "PYTHONINSPECT"
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PYTHONPATH": os.pathsep.join(_search_path()),
        "CUDA_VISIBLE_DEVICES": "",
        "CUTE_DSL_ARCH": arch,  # or CuTeDSL asks the driver for a GPU, hundreds of times
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start one for each core
    }


def _search_path() -> list[str]:
    """`sys.path` without the working folder and the script's, where a `numpy.py` is no NumPy."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {os.path.dirname(os.path.realpath(script))} if script else set()
    with suppress_faults(OSError):
        own.add(os.getcwd())
    folders = (entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    return [folder for folder in folders if os.path.realpath(folder) not in own]


# The other process.


def main() -> None:
    job: Job = pickle.loads(sys.stdin.buffer.read())
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)  # ahead of what a .pth file has added
    os.write(0, pickle.dumps("started"))
    for kernel in job.kernels:
        os.write(0, pickle.dumps(_compile(job, *kernel)))
    os._exit(0)  # tearing the compiler down takes longer than some kernels do


def _compile(job: Job, pickled: bytes, source: str, path: Path) -> Outcome:
    from filelock import FileLock

    try:
        spec = pickle.loads(pickled)
        if store.source_digest(type(spec).__module__) != source:  # it has been upgraded meanwhile
            return Unreachable()
    except Exception:
        return Unreachable()
    try:
        with FileLock(path.with_suffix(".lock")):
            if disk.is_sound(path):
                return 0.0
            started = time.perf_counter()
            try:
                _import_compiler()
                compiled = build.compile_spec(spec, job.arch)
            except Exception as error:
                return CompileError(brief(error))
            build.save(compiled, path, job.linker, job.shim)
            return time.perf_counter() - started
    except OSError as error:
        return OSError(error.errno, error.strerror)
    except Exception as error:
        return CompileError(brief(error))


@cache
def _import_compiler() -> None:
    """tvm-ffi imports torch if it can, which takes longer than the compiler and a kernel do."""
    blocked = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        for module in "tvm_ffi", "cutlass.cute":
            importlib.import_module(module)
    finally:
        if blocked:
            del sys.modules["torch"]
    gc.freeze()  # tracing makes many objects, and each collection would walk these too
