"""Have a kernel compiled by another process, which keeps the compiler out of the user's.

`multiprocessing` would run an unguarded script again, so workers are started with `subprocess`.
No thread is involved, which lets this work after the main script has ended.
"""

from __future__ import annotations

import atexit
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from native_core.interrupts import reraise_interrupt, suppress_faults
from native_core.kit.kernels import Spec
from native_core.plugin import record_compile
from native_cutedsl import build, store
from native_cutedsl.worker import Failed, Job, Outcome, Saved, Unreachable, Unsaved

_GONE = EOFError, OSError, pickle.UnpicklingError

# A worker is the socket that leads to it, and ends when that is closed.
_open: set[socket.socket] = set()
_idle: list[socket.socket] = []


def fill(spec: Spec, arch: str, path: Path) -> Outcome:
    """Wait until `spec` is compiled and saved at `path`. Each calling thread has a worker."""
    outcome = _delegate(spec, arch, path)
    if isinstance(outcome, Saved) and outcome.seconds:
        record_compile(repr(spec), outcome.seconds)
    return outcome


def _delegate(spec: Spec, arch: str, path: Path) -> Outcome:
    if type(spec).__module__ == "__main__":
        return Unreachable()
    try:
        pickled = pickle.dumps(spec)
    except Exception as error:
        reraise_interrupt(error)
        return Unreachable()
    try:
        place = path.absolute(), build.find_linker(), _search_path()
    except OSError as error:
        reraise_interrupt(error)
        return Unsaved(error)
    job = Job(pickled, store.source_digest(spec), arch, *place)

    with suppress_faults(IndexError, *_GONE):  # none is idle, or it has retired or been killed
        return _ask(_idle.pop(), job)
    try:
        worker = _start(arch)
    except _GONE as error:
        reraise_interrupt(error)
        return Unreachable()
    try:
        return _ask(worker, job)
    except _GONE as error:  # compiling here instead could kill the user's process in the same way
        reraise_interrupt(error)
        return Failed("the compiler's process died")


def keep_one() -> None:
    """Dismiss the other idle workers."""
    with suppress_faults(IndexError):
        while True:
            _dismiss(_idle.pop(1))


def _ask(worker: socket.socket, job: Job) -> Outcome:
    try:
        worker.sendall(pickle.dumps(job), socket.MSG_NOSIGNAL)
        outcome: Outcome = _receive(worker)
    except BaseException:  # after Ctrl-C too, or the next job would get this one's answer
        _dismiss(worker)
        raise
    _idle.append(worker)
    return outcome


def _receive(worker: socket.socket) -> Any:
    with worker.makefile("rb") as stream:
        return pickle.load(stream)


def _start(arch: str) -> socket.socket:
    # In a frozen or an embedding application, `sys.executable` would start the application again.
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        raise OSError("there is no interpreter to start")
    command = [sys.executable, "-P", "-c", "import native_cutedsl.worker as _; _.serve()"]
    worker, its_end = socket.socketpair()
    _open.add(worker)
    try:
        with its_end:
            for end in worker, its_end:
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            subprocess.run(
                command,
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=_environment(arch),
                start_new_session=True,  # Ctrl-C is for the user's process
            )
        _receive(worker)
    except BaseException:
        _dismiss(worker)
        raise
    return worker


def _environment(arch: str) -> dict[str, str]:
    unwanted = "PYTHONWARNINGS", "PYTHONINSPECT"
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PYTHONPATH": os.pathsep.join(_search_path()),
        "CUDA_VISIBLE_DEVICES": "",
        # Each job's own arch overrides this. Without it, CuTeDSL asks the driver for a GPU hundreds
        # of times, and several workers stall one another.
        "CUTE_DSL_ARCH": arch,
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


def _dismiss(worker: socket.socket) -> None:
    _open.discard(worker)
    with suppress_faults(OSError):
        os.close(worker.detach())  # `close` would wait for a reader, which a fork leaves behind


def _dismiss_all() -> None:
    _idle.clear()
    for worker in list(_open):
        _dismiss(worker)


# A forked child closes its copies. It would take its parent's answers, and keep its workers alive.
os.register_at_fork(after_in_child=_dismiss_all)
atexit.register(_dismiss_all)  # or Python warns of an unclosed socket
