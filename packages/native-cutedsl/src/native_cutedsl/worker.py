"""The compiler's own process, which fills the disk cache. `workers` starts it and talks to it.

Its standard input is a socket. It reads a pickled `Job` from there, and answers with an `Outcome`.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import queue
import socket
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from native_core import disk
from native_core.kit.kernels import brief
from native_cutedsl import build, store

# The compiler takes some hundreds of megabytes, and more with each kernel. A long job should not
# hold them for good, and starting again costs about one more compile.
_IDLE_SECONDS, _MOST_JOBS = 300, 250


class Job(NamedTuple):
    spec: bytes
    """Pickled apart, since it can be read only once `search_path` is in force."""
    source: str
    """The digest that is part of the name of `path`."""
    arch: str
    path: Path
    linker: str
    search_path: list[str]


class Saved(NamedTuple):
    seconds: float
    """Zero if another process had compiled it."""


class Unsaved(NamedTuple):
    error: OSError


class Failed(NamedTuple):
    why: str


class Unreachable(NamedTuple):
    """Only the process that has the spec can compile it."""


Outcome = Saved | Unsaved | Failed | Unreachable


def serve() -> None:
    if os.fork():  # so that a script which waits for all of its children does not wait for this one
        os._exit(0)
    channel, jobs = socket.socket(fileno=os.dup(0)), queue.SimpleQueue[Job]()
    threading.Thread(target=_listen, args=(channel, jobs), daemon=True).start()
    own_path = sys.path.copy()
    try:
        channel.sendall(pickle.dumps("ready"))
        for _ in range(_MOST_JOBS):
            job = jobs.get(timeout=_IDLE_SECONDS)
            sys.path[:] = dict.fromkeys(job.search_path + own_path)
            importlib.invalidate_caches()
            channel.sendall(pickle.dumps(_do(job)))
    finally:
        os._exit(0)


def _listen(channel: socket.socket, jobs: queue.SimpleQueue[Job]) -> None:
    """However the user's process ends, the socket closes, which ends this one even in mid-job."""
    try:
        stream = channel.makefile("rb")
        while True:
            jobs.put(pickle.load(stream))
    finally:
        os._exit(0)


def _do(job: Job) -> Outcome:
    from filelock import FileLock

    try:
        spec = pickle.loads(job.spec)
        if store.source_digest(spec) != job.source:
            return Unreachable()
    except Exception:
        return Unreachable()
    try:
        with FileLock(job.path.with_suffix(".lock")):
            if disk.is_sound(job.path):
                return Saved(0)
            started = time.perf_counter()
            try:
                _import_compiler()
                compiled = build.compile_spec(spec, job.arch)
            except Exception as error:
                return Failed(brief(error))
            build.save(compiled, job.path, job.linker)
            return Saved(time.perf_counter() - started)
    except OSError as error:
        return Unsaved(OSError(error.errno, error.strerror))
    except Exception as error:
        return Failed(brief(error))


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
