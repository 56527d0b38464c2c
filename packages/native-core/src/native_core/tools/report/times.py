"""A program's GPU time, by op and by routed call, from torch's profiler."""

from __future__ import annotations

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.routing.arguments import NUMBER_SCOPE
from native_core.routing.ledger import CallRecord
from native_core.tools.report import host
from native_core.torch_private import cuda, modes, profiler
from native_core.torch_private.profiler import OpCall, Span, Trace

OUTSIDE = "(outside any op)"
MARK = "native-ops call "

# A trace takes memory, and time to read, for every op. So it ends after so many routed calls.
MOST_CALLS = 50_000
# Swaps come in runs, one for each parameter, and the profiler is slow to start.
CALLS_AFTER_SWAP = 200


@dataclass
class Usage:
    """Of an op with one set of arguments."""

    count: int = 0
    gpu: int = 0
    whole: int = 0
    """With the ops inside it, which do part of the work that its floor stands for."""
    transfer: int = 0


class Times:
    """In nanoseconds. What an op runs on behalf of a routed call counts for that call."""

    def __init__(self) -> None:
        self.ops: Counter[str] = Counter()
        self.calls: Counter[CallRecord] = Counter()
        #: Without the calls that an accelerated call made, whose saving is part of its own.
        self.counts: Counter[CallRecord] = Counter()
        self.marks: dict[CallRecord, str] = {}
        self.usages: dict[str, dict[OpCall, Usage]] = defaultdict(lambda: defaultdict(Usage))
        self.busy: host.Busy | None = None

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
        owned, whole, transfer = Counter[Span](), Counter[Span](), Counter[Span]()
        for span, stack in _with_ancestors(spans):
            routed = [s for s in (*stack, span) if s in calls] if span.gpu or span in calls else []
            ours = next((s for s in routed if calls[s].kernel), None)
            owner = ours or (routed[-1] if routed else span)
            if span in calls and owner is span:
                self.counts[calls[span]] += 1
            if span.gpu:
                owned[owner] += span.gpu
                for outer in (*stack, span):
                    whole[outer] += span.gpu
                    transfer[outer] += span.transfer
        firsts = set()
        for owner, gpu in owned.items():
            op = owner.name.removeprefix("aten::")
            self.ops[op] += gpu
            if owner in calls:
                self.calls[calls[owner]] += gpu
            if owner.call:
                usage = self.usages[op][owner.call]
                if not usage.count:
                    firsts.add(owner)
                usage.count += 1
                usage.gpu += gpu
                usage.whole += whole[owner]
                usage.transfer += transfer[owner]
        if unowned := trace.gpu - owned.total():
            self.ops[OUTSIDE] += unowned
        if 2 * trace.gpu > self.ops.total():  # of several windows, the one with most of the work
            self.busy = host.busy(trace.kernels, spans, slowed=firsts | calls.keys())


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
        self._calls_to_skip = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        os.register_at_fork(after_in_child=self._abandon)
        if torch.cuda.is_initialized():
            self._settle()
        else:
            cuda.when_started(self._settle)
        try:
            give_way = partial(self._end, "the program has its own profiler")
            with profiler.before_each_start(give_way), profiler.before_each_swap(self._pause):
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
            self._calls_to_skip = max(self._calls_to_skip - 1, 0)
            self._settle()

    def _pause(self) -> None:
        if self._window or self._calls_to_skip:
            self._calls_to_skip = CALLS_AFTER_SWAP
            self._settle()

    def _end(self, why: str | None) -> None:
        if not self._has_ended:
            self._has_ended, self.interruption = True, self.interruption or why
        self._settle()

    def _settle(self) -> None:
        """Open the window or close it, if this is a place where that is safe."""
        if threading.current_thread() is not threading.main_thread() or modes.in_backward_pass():
            return
        try:
            if not self._has_ended and not self._calls_to_skip:
                if not profiler.is_running() and torch.cuda.is_available():
                    self._window, self.interruption = profiler.Window(record_shapes=True), None
            elif self._window and not torch.cuda.is_current_stream_capturing():
                window, self._window = self._window, None
                trace = window.close()
                self.times.add(trace)
                if not self._has_ended:  # an op that is open now must not end in the next window
                    self._has_ended = trace.ends_inside_op
                    self.interruption = "the program swaps tensors"
        except Exception as error:  # which is no reason to stop the program
            reraise_interrupt(error)
            self._has_ended, self.interruption = True, f"the profiler failed: {error}"
            warn_once(f"the report lacks some times, because {self.interruption}")

    def _abandon(self) -> None:
        if self._window:
            profiler.stop_recording()
        self._window, self._has_ended, self.times = None, True, Times()
