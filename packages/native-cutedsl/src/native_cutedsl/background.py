"""NATIVE_OPS_COMPILE=background: one thread has kernels compiled, in turn, while aten runs."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from queue import SimpleQueue

from native_core.gate.link import forget
from native_core.interrupts import reraise_interrupt
from native_core.kit.kernels import Spec, brief
from native_core.override import KernelPending
from native_cutedsl import workers
from native_cutedsl.worker import Failed, Outcome


class Backlog:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # the thread stays with the parent

    def _reset(self) -> None:
        self._jobs = SimpleQueue[tuple[Spec, str, Path]]()
        self._outcomes: dict[Path, Outcome | None] = {}
        self._thread: threading.Thread | None = None

    def fill(self, spec: Spec, arch: str, path: Path) -> Outcome:
        """As `workers.fill`, but it raises `KernelPending` for as long as that would wait."""
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="native-ops compiler", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # as in Python 3.12, once the main script has ended
                reraise_interrupt(error)
                return workers.fill(spec, arch, path)
            self._thread = thread
        if path not in self._outcomes:
            self._outcomes[path] = None
            self._jobs.put((spec, arch, path))
        if (outcome := self._outcomes[path]) is None:
            raise KernelPending("its kernel is being compiled in the background")
        return outcome

    def _work(self) -> None:
        while True:
            spec, arch, path = self._jobs.get()
            try:
                outcome = workers.fill(spec, arch, path)
            except Exception as error:
                outcome = Failed(brief(error))
            self._outcomes[path] = outcome
            forget()  # the gate has been declining the calls that need it


BACKLOG = Backlog()
