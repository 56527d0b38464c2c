"""A program's GPU time, by op and by routed call, from torch's profiler."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from native_core.routing.ledger import CallRecord
from native_core.torch_private import cuda, modes, profiler
from native_core.torch_private.profiler import Span, Trace
from native_core.warn import warn_once

OUTSIDE = "(outside any op)"
MARK = "native-ops call "

# A trace is read and dropped this often, so that a long program's does not fill memory.
_WINDOW_SECONDS = 5


class Times:
    """In nanoseconds. What an op runs on behalf of a routed call counts for that call."""

    def __init__(self) -> None:
        self.ops: Counter[str] = Counter()
        self.calls: Counter[CallRecord] = Counter()
        #: Calls that one of our accelerated calls made, which save nothing more than it does.
        self.nested: Counter[CallRecord] = Counter()
        self.marks: dict[CallRecord, str] = {}

    def mark_of(self, call: CallRecord) -> str:
        """The name of a span that, inside an op's, says which call that was."""
        return self.marks.setdefault(call, f"{MARK}{id(call)}")

    def add(self, trace: Trace) -> None:
        records = {mark: call for call, mark in list(self.marks.items())}
        spans = sorted(trace.spans, key=lambda span: (span.thread, span.start, -span.end))
        calls = {
            stack[-1]: records[span.name]
            for span, stack in _with_ancestors(spans)
            if span.name in records and stack
        }
        for span, stack in _with_ancestors(spans):
            routed = [s for s in (*stack, span) if s in calls] if span.gpu or span in calls else []
            ours = next((s for s in routed if calls[s].kernel), None)
            owner = ours or (routed[-1] if routed else span)
            if span in calls and owner is not span:
                self.nested[calls[span]] += 1
            if span.gpu:
                self.ops[owner.name.removeprefix("aten::")] += span.gpu
                if owner in calls:
                    self.calls[calls[owner]] += span.gpu
        if unowned := trace.gpu - sum(span.gpu for span in spans):
            self.ops[OUTSIDE] += unowned


def _with_ancestors(spans: list[Span]) -> Iterator[tuple[Span, list[Span]]]:
    stack: list[Span] = []
    for span in spans:
        while stack and (stack[-1].thread != span.thread or stack[-1].end < span.end):
            stack.pop()
        yield span, stack
        stack.append(span)


class Stopwatch:
    """Profiles the main thread from the start of CUDA, until the program profiles itself."""

    def __init__(self) -> None:
        self.times = Times()
        #: Why the times stop short of the program's end.
        self.interruption: str | None = None
        self._window: profiler.Window | None = None
        self._due, self._is_wanted, self._is_opening = 0.0, False, False

    @contextmanager
    def running(self) -> Iterator[None]:
        self._is_wanted = True
        os.register_at_fork(after_in_child=self._abandon)
        if torch.cuda.is_initialized():
            self._turn()
        else:
            cuda.when_started(self._turn)
        try:
            with profiler.before_each_start(self._give_way):
                yield
        finally:
            self._is_wanted = False
            self._turn()

    def mark(self, call: CallRecord) -> None:
        """Call this inside the op."""
        if self._window:
            with torch.profiler.record_function(self.times.mark_of(call)):
                pass
        # A declined call has yet to launch its kernels, and the next window would not know its op.
        is_due = time.monotonic() > self._due + (0 if call.kernel else _WINDOW_SECONDS)
        if self._is_wanted and is_due and torch.cuda.is_initialized():
            self._turn()

    def _turn(self) -> None:
        """Close any window, and open the next if one is wanted."""
        if threading.current_thread() is not threading.main_thread() or modes.in_backward_pass():
            return
        try:
            if self._window:
                if torch.cuda.is_current_stream_capturing():
                    return
                window, self._window = self._window, None
                self.times.add(window.close())
            if self._is_wanted and torch.cuda.is_available() and not profiler.is_running():
                self._is_opening = True
                self._window = profiler.Window()
        except Exception as error:  # which is no reason to stop the program
            self._is_wanted, self.interruption = False, f"the profiler failed: {error}"
            warn_once(f"the report lacks some times, because {self.interruption}")
        self._due, self._is_opening = time.monotonic() + _WINDOW_SECONDS, False

    def _give_way(self) -> None:
        if self._is_wanted and not self._is_opening:
            self._is_wanted, self.interruption = False, "the program started a profiler of its own"
            self._turn()

    def _abandon(self) -> None:
        if self._window:
            profiler.stop_recording()
        self._window, self._is_wanted, self.times = None, False, Times()
