"""A program's GPU time, by op and by routed call, from torch's profiler."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.routing.arguments import NUMBER_SCOPE
from native_core.routing.ledger import CallRecord
from native_core.torch_private import cuda, modes, profiler
from native_core.torch_private.profiler import Span, Trace

OUTSIDE = "(outside any op)"
MARK = "native-ops call "

# A trace takes memory, and time to read, for every op. So it ends after so many routed calls.
MOST_CALLS = 50_000


class Times:
    """In nanoseconds. What an op runs on behalf of a routed call counts for that call."""

    def __init__(self) -> None:
        self.ops: Counter[str] = Counter()
        self.calls: Counter[CallRecord] = Counter()
        #: Without the calls that an accelerated call made, whose saving is part of its own.
        self.counts: Counter[CallRecord] = Counter()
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
            if span in calls and owner is span:
                self.counts[calls[span]] += 1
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
        if span.name != NUMBER_SCOPE:  # the router's own op, inside the one that was called
            stack.append(span)


class Stopwatch:
    """Profiles the main thread from the start of CUDA, until the program profiles itself."""

    def __init__(self) -> None:
        self.times = Times()
        #: Why the times stop short of the program's end.
        self.interruption: str | None = None
        self._window: profiler.Window | None = None
        self._marks, self._has_ended = 0, False

    @contextmanager
    def running(self) -> Iterator[None]:
        os.register_at_fork(after_in_child=self._abandon)
        if torch.cuda.is_initialized():
            self._settle()
        else:
            cuda.when_started(self._settle)
        try:
            with profiler.before_each_start(partial(self._end, "the program has its own profiler")):
                yield
        finally:
            self._end(None)

    def mark(self, call: CallRecord) -> None:
        """Call this inside the op."""
        if self._window:
            profiler.leave_mark(self.times.mark_of(call))
            self._marks += 1
            if self._marks >= MOST_CALLS:
                self._end(f"they cover at most {MOST_CALLS} routed calls")
        elif torch.cuda.is_initialized():  # by another thread
            self._settle()

    def _end(self, why: str | None) -> None:
        if not self._has_ended:
            self._has_ended, self.interruption = True, why
        self._settle()

    def _settle(self) -> None:
        """Open the window or close it, if this is a place where that is safe."""
        if threading.current_thread() is not threading.main_thread() or modes.in_backward_pass():
            return
        try:
            if not self._has_ended:
                if not profiler.is_running() and torch.cuda.is_available():
                    self._window = profiler.Window()
            elif self._window and not torch.cuda.is_current_stream_capturing():
                window, self._window = self._window, None
                self.times.add(window.close())
        except Exception as error:  # which is no reason to stop the program
            reraise_interrupt(error)
            self._has_ended, self.interruption = True, f"the profiler failed: {error}"
            warn_once(f"the report lacks some times, because {self.interruption}")

    def _abandon(self) -> None:
        if self._window:
            profiler.stop_recording()
        self._window, self._has_ended, self.times = None, True, Times()
