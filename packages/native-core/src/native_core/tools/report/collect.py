"""Watching a program, and what that found as a JSON document."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from native_core.base.interrupts import suppress_faults
from native_core.routing.ledger import NOT_INVARIANT, CallRecord, Heard
from native_core.routing.registry import Registry
from native_core.tools.report import costliest, savings
from native_core.tools.report.times import Stopwatch
from native_core.torch_private import profiler

# Of the accelerated calls, so many of the costliest shapes are timed against aten.
MOST_COMPARED = 48


class Report:
    def __init__(self, registry: Registry) -> None:
        self.calls: Counter[CallRecord] = Counter()
        self._ledger, self._switches = registry.ledger, registry.switches
        self._stopwatch = Stopwatch()
        self._patterns: dict[CallRecord, savings.Pattern] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._ledger.listening(self._hear), self._stopwatch.running():
            yield

    def _hear(self, call: Heard) -> None:
        self.calls[call.record] += 1
        if call.record.kernel and call.record not in self._patterns:
            with suppress_faults(RuntimeError):  # an override may take tensors with no strides
                self._patterns[call.record] = savings.Pattern.of(call)
        self._stopwatch.mark(call.record)

    @property
    def has_findings(self) -> bool:
        return bool(self.calls or self._stopwatch.times.ops)

    def document(self) -> dict[str, Any]:
        """Call it after `watching`, since it runs the costliest calls again."""
        calls, times = self.calls.most_common(), self._stopwatch.times
        compiles = dict(self._ledger.compile_seconds)
        ours = [call for call, _ in times.calls.most_common() if call in self._patterns]
        compared = [] if profiler.is_running() else ours[:MOST_COMPARED]
        each = savings.measure({call: self._patterns[call] for call in compared}, self._switches)

        def describe(call: CallRecord, count: int) -> dict[str, Any]:
            saved = each[call] * times.counts[call] / 1e6 if call in each else None
            gpu = times.calls[call] / 1e6 if times.ops else None
            return call._asdict() | {"count": count, "gpu_ms": gpu, "saved_ms": saved}

        return {
            "routed": self.calls.total(),
            "accelerated": sum(n for call, n in calls if call.kernel),
            "not_invariant": sum(n for c, n in calls if (c.reason or "").endswith(NOT_INVARIANT)),
            "compile_seconds": compiles,
            "gpu_ms": {op: ns / 1e6 for op, ns in times.ops.most_common()},
            "ops": costliest.describe_ops(times),
            "busy": times.busy._asdict() if times.busy else None,
            "interruption": self._stopwatch.interruption,
            "calls": [describe(*pair) for pair in calls],
        }
