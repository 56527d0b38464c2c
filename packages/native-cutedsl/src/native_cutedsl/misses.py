"""Compile what is neither prebuilt nor cached: in a worker if possible, else in this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from native_core.base import disk
from native_core.base.errors import KernelMissing, KernelPending
from native_core.base.interrupts import reraise_interrupt, suppress_faults
from native_core.gate.link import forget
from native_core.kit.kernels import CompileError, Spec, brief
from native_core.plugin import record_compile
from native_core.runtime import compiling
from native_core.runtime.backend import Track
from native_cutedsl import build, shim, store, worker
from native_cutedsl.guard import handlers_kept
from native_cutedsl.loader import Compiled
from native_cutedsl.worker import Outcome, Unreachable

# A worker takes as long to start as two kernels take to compile, and grows with each kernel.
_KERNELS_PER_WORKER = 32

_background: dict[Path, Outcome | None] = {}
_one_at_a_time = threading.Lock()


def compile_one(spec: Spec, arch: str, path: Path | None) -> Compiled:
    """For a call that needs it now. `path` is None if it is not to be saved."""
    is_optional = compiling.is_optional(spec)
    if path:
        if is_optional or compiling.policy() == "background":
            outcome = _fill_in_background(spec, arch, path)
        else:
            compiling.announce_wait()
            outcome = _fill(spec, arch, path)
        if isinstance(outcome, CompileError):
            raise outcome
        if isinstance(outcome, OSError):
            store.warn_unsaved(outcome)
            path = None
        elif kernel := store.load(path):
            return kernel

    if is_optional:
        raise KernelMissing("a kernel cannot be compiled in the background, or cannot be saved")
    compiling.announce_wait()
    compiled = _compile_here(spec, arch)
    if path and (error := _save(compiled, path)):
        store.warn_unsaved(error)
    return (path and store.load(path)) or Compiled(compiled)


def _fill(spec: Spec, arch: str, path: Path) -> Outcome:
    # A program that handles Ctrl-C and goes on must not find that its kernel has failed.
    return worker.fill({spec: path}, arch, outlives_ctrl_c=True)[0]


def _fill_in_background(spec: Spec, arch: str, path: Path) -> Outcome:
    """Raises `KernelPending` for as long as `_fill` would wait."""

    def work() -> None:
        with _one_at_a_time:
            _background[path] = _fill(spec, arch, path)
        forget()  # the gate has been declining the calls that need it

    if path not in _background:
        _background[path] = None
        with suppress_faults(RuntimeError):  # from Python 3.12, once the main script has ended
            threading.Thread(target=work, name="native-ops compiler", daemon=True).start()
    if (outcome := _background[path]) is None:
        raise KernelPending("its kernel is being compiled in the background")
    return outcome


def compile_all(paths: Mapping[Spec, Path], arch: str, jobs: int, track: Track | None) -> None:
    """One that fails does not cost the others their place in the cache."""
    try:
        for folder in {path.parent for path in paths.values()}:
            disk.claim_directory(folder)
    except OSError as error:
        reraise_interrupt(error)
        raise OSError(store.why_unsaved(error)) from error
    failures: list[str] = []
    finished = _fill_in_parallel(paths, arch, jobs)
    for count, (spec, outcome) in enumerate(track(finished, len(paths)) if track else finished, 1):
        if isinstance(outcome, Unreachable):
            outcome = _fill_here(spec, arch, paths[spec])
        if isinstance(outcome, OSError):
            raise OSError(store.why_unsaved(outcome))
        if isinstance(outcome, CompileError):
            failures.append(f"{spec} did not compile for {arch}: {outcome}")
        if len(failures) == count == _KERNELS_PER_WORKER:
            break  # none compiles, so the fault is with the arch or the compiler
    if failures:
        raise RuntimeError(failures[0] + (" (and others failed)" if failures[1:] else ""))


def _fill_in_parallel(
    paths: Mapping[Spec, Path], arch: str, jobs: int
) -> Iterator[tuple[Spec, Outcome]]:
    from concurrent.futures import ThreadPoolExecutor, as_completed

    # Neighbours cost about the same, so dealing them out gives the workers equal shares.
    items, shares = list(paths.items()), jobs * -(-len(paths) // (jobs * _KERNELS_PER_WORKER))
    dealt = [dict(items[first::shares]) for first in range(min(shares, len(items)))]
    pool = ThreadPoolExecutor(jobs)
    try:
        running = {pool.submit(worker.fill, own, arch, outlives_ctrl_c=False): own for own in dealt}
        for done in as_completed(running):
            yield from zip(running[done], done.result(), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _fill_here(spec: Spec, arch: str, path: Path) -> Outcome:
    try:
        compiled = _compile_here(spec, arch)
    except Exception as error:
        reraise_interrupt(error)
        return CompileError(brief(error))
    return _save(compiled, path) or 0.0


def _compile_here(spec: Spec, arch: str) -> Any:
    started = time.perf_counter()
    with handlers_kept(), compiling.warnings_as_warnings():
        compiled = build.compile_spec(spec, arch, to_call=True)
    record_compile(repr(spec), time.perf_counter() - started)
    return compiled


def _save(compiled: Any, path: Path) -> OSError | None:
    try:
        build.save(compiled, path, build.find_linker(), shim.find())
    except OSError as error:
        reraise_interrupt(error)
        return error
    return None
