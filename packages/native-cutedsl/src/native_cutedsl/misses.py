"""Compile what is not in the cache: in a worker if that can be done, and else in this process."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from native_core import disk
from native_core.backend import Track
from native_core.interrupts import reraise_interrupt
from native_core.kit import compiling
from native_core.kit.kernels import CompileError, Spec, brief
from native_core.override import KernelMissing
from native_core.plugin import record_compile
from native_cutedsl import build, store, workers
from native_cutedsl.background import BACKLOG
from native_cutedsl.guard import handlers_kept
from native_cutedsl.worker import Failed, Outcome, Saved, Unreachable, Unsaved

# If so many kernels fail before one compiles, the fault is with the arch or the compiler.
_HOPELESS = 4


def compile_one(spec: Spec, arch: str, path: Path | None) -> store.Compiled:
    """For a call that needs it now. `path` is None if it is not to be saved."""
    is_optional = compiling.is_optional(spec)
    if path:
        if is_optional or compiling.policy() == "background":
            outcome = BACKLOG.fill(spec, arch, path)
        else:
            compiling.announce_wait()
            outcome = workers.fill(spec, arch, path)
        match outcome:
            case Saved() if kernel := store.load(path):
                return kernel
            case Failed(why):
                raise CompileError(why)
            case Unsaved(error):
                store.warn_unsaved(error)
                path = None

    if is_optional:
        raise KernelMissing("a kernel cannot be compiled in the background, or cannot be saved")
    compiling.announce_wait()
    compiled = _compile_here(spec, arch)
    if path:
        try:
            build.save(compiled, path, build.find_linker())
        except OSError as error:
            reraise_interrupt(error)
            store.warn_unsaved(error)
        else:
            return store.load(path) or store.Compiled(compiled)
    return store.Compiled(compiled)


def compile_all(paths: Mapping[Spec, Path], arch: str, jobs: int, track: Track | None) -> None:
    """One that fails does not cost the others their place in the cache."""
    from concurrent.futures import ThreadPoolExecutor, as_completed

    for folder in {path.parent for path in paths.values()}:
        try:
            disk.claim_directory(folder)
        except OSError as error:
            reraise_interrupt(error)
            raise OSError(store.why_unsaved(error)) from error
    failures: list[str] = []
    pool = ThreadPoolExecutor(jobs)
    try:
        pending = {pool.submit(workers.fill, spec, arch, paths[spec]): spec for spec in paths}
        finished = as_completed(pending)
        for count, done in enumerate(track(finished, len(paths)) if track else finished, 1):
            spec, outcome = pending[done], done.result()
            if isinstance(outcome, Unreachable):
                outcome = _fill_here(spec, arch, paths[spec])
            if isinstance(outcome, Unsaved):
                raise OSError(store.why_unsaved(outcome.error))
            if isinstance(outcome, Failed):
                failures.append(f"{spec} did not compile for {arch}: {outcome.why}")
            if len(failures) == count == _HOPELESS:
                break
    finally:
        pool.shutdown(cancel_futures=True)
        workers.keep_one()
    if failures:
        raise RuntimeError(failures[0] + (" (and others failed)" if failures[1:] else ""))


def _fill_here(spec: Spec, arch: str, path: Path) -> Outcome:
    try:
        compiled = _compile_here(spec, arch)
    except Exception as error:
        reraise_interrupt(error)
        return Failed(brief(error))
    try:
        build.save(compiled, path, build.find_linker())
    except OSError as error:
        reraise_interrupt(error)
        return Unsaved(error)
    return Saved(0)


def _compile_here(spec: Spec, arch: str) -> Any:
    started = time.perf_counter()
    with handlers_kept(), compiling.warnings_as_warnings():
        compiled = build.compile_spec(spec, arch, to_call=True)
    record_compile(repr(spec), time.perf_counter() - started)
    return compiled
