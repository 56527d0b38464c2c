"""Quick timings of one call, for scripts that time thousands.

The method is that of `native-ops bench`, with shorter graphs and loops. Nothing is given back to
the driver in between, so nothing has to settle.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, islice, pairwise
from statistics import median
from typing import Any

import torch

from native_core.tools.bench.timing import rotating_inputs

TURN_US = 400
"""A graph or a loop runs for about this long."""
SLOW_US = 2_000
"""The host is under a hundredth of a call this slow, so one plain call gives both of its times."""


class Turns:
    """A `hot` call has the same inputs every time, which then stay in the L2 cache if they fit."""

    def __init__(self, call: partial[Any], x: torch.Tensor, hot: bool = False) -> None:
        inputs = [(x, call.keywords)] if hot else rotating_inputs((x, call.keywords))
        self._calls = cycle([partial(call, first, **others) for first, others in inputs])
        self._copies = len(inputs)
        #: What the call allocated at most in its last turn, its results included.
        self.peak_bytes = 0

    def times_us(self) -> tuple[float, float]:
        """Device time and eager time, for each call."""
        torch.cuda.reset_peak_memory_stats()
        estimate = self._loop_us(1)
        self.peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        if estimate < 100 * SLOW_US:  # the first call may have loaded its kernel
            estimate = self._loop_us(1)
        if estimate > SLOW_US:
            return estimate, estimate
        eager = self._loop_us(self._count(estimate / 3))
        return self._device_us(self._count(eager)), self._loop_us(self._count(eager))

    def _count(self, estimate: float) -> int:
        return math.ceil(max(TURN_US / estimate, 3) / self._copies) * self._copies

    def _run(self, count: int) -> None:
        for call in islice(self._calls, count):
            call()

    def _loop_us(self, count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._run(count)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / count

    def _device_us(self, count: int) -> float:
        graph = _capture(partial(self._run, count), _first_graph().pool())
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for mark in marks:  # the first replay is not timed, and the others queue up behind it
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1e3 / count


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _first_graph() -> torch.cuda.CUDAGraph:
    """It keeps alive the pool of memory that all later graphs share."""
    return _capture(lambda: torch.zeros(1, device="cuda"), None)


def _capture(run: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_stream()):
        graph.capture_begin(pool)
        try:
            run()
        finally:
            graph.capture_end()
    return graph
