"""Timing one call on the GPU. `call` takes one tensor."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import torch

Call = Callable[[torch.Tensor], Any]

# Inputs rotate through four times an H100's L2 cache, so that a call reads from memory.
ROTATION_BYTES = 200_000_000
MAX_COPIES = 16
# A replay costs a few microseconds of its own, which a graph this long makes negligible.
GRAPH_US = 1_500
# Each measurement takes about this long.
BUDGET_US = 20_000
EAGER_LOOPS = 5


def rotating_inputs(x: torch.Tensor) -> list[torch.Tensor]:
    """`x` and copies of it that have the same strides and alignment."""
    copies = min(MAX_COPIES, math.ceil(ROTATION_BYTES / max(x.nbytes, 1)))
    layout = x.storage_offset(), x.shape, x.stride()
    clones = (x.new_empty(0).set_(x.untyped_storage().clone(), *layout) for _ in range(copies - 1))
    return [x, *clones]


def device_time_us(call: Call, x: torch.Tensor) -> float:
    """GPU time per call: the median over replays of a CUDA graph of many calls."""
    with torch.cuda.device(x.device):
        inputs = rotating_inputs(x)
        estimate = _warm_up(call, inputs)
        rounds = math.ceil(max(GRAPH_US / estimate, 2) / len(inputs))
        calls = rounds * len(inputs)
        graph = _capture(call, inputs * rounds)

        replays = min(max(round(BUDGET_US / (estimate * calls)), 5), 15)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        # Replays queue up behind an untimed one, so the GPU never waits for the host.
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1e3 / calls


def eager_time_us(call: Call, x: torch.Tensor) -> float:
    """Wall-clock time per call, host included: the median over a few synchronised loops."""
    with torch.cuda.device(x.device):
        inputs = rotating_inputs(x)
        calls = max(round(BUDGET_US / EAGER_LOOPS / _warm_up(call, inputs)), 3)
        return statistics.median(_loop_us(call, inputs, calls) for _ in range(EAGER_LOOPS))


def _warm_up(call: Call, inputs: Sequence[torch.Tensor]) -> float:
    """Get compilation and first allocations out of the way, and estimate the time per call."""
    call(inputs[0])
    return _loop_us(call, inputs, max(len(inputs), 2))


def _loop_us(call: Call, inputs: Sequence[torch.Tensor], calls: int) -> float:
    batch = list(islice(cycle(inputs), calls))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for x in batch:
        call(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _capture(call: Call, inputs: Sequence[torch.Tensor]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream, which `graph` does not do after a failed capture.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for x in inputs:
            call(x)
    return graph
