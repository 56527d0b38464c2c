"""Timing one call on the GPU. `call` takes `x`, and if it is a `partial`, has other inputs too."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

import torch

from native_core.tools.bench.floor import bytes_in
from native_core.torch_private.aliases import tree_map_only
from native_core.torch_private.tensors import storage_id

Call = Callable[[torch.Tensor], Any]
Ready = Callable[[], Any]  # a call with all its inputs

# Inputs rotate through four times an H100's L2 cache, so that a call reads from memory.
ROTATION_BYTES = 200_000_000
MAX_COPIES = 16
# A replay costs a few microseconds of its own, which a graph this long makes negligible.
GRAPH_US = 1_500
# Each measurement takes about this long.
BUDGET_US = 20_000
EAGER_LOOPS = 5
# The host is under a hundredth of a call this slow, so a plain loop times it as well as a graph.
SLOW_US = 20_000
# For up to 5 ms for each gigabyte given back to the driver, a memory-bound kernel is 16% slower.
SETTLE_SECONDS_PER_GB = 0.01


def rotating_inputs(inputs: Any) -> list[Any]:
    """A nest of tensors, and copies with the same strides, alignment and sharing of storage."""
    copies = min(MAX_COPIES, math.ceil(ROTATION_BYTES / max(bytes_in(inputs), 1)))
    clones = (tree_map_only(torch.Tensor, partial(_clone, {}), inputs) for _ in range(copies - 1))
    return [inputs, *clones]


def _clone(storages: dict[int, torch.UntypedStorage], x: torch.Tensor) -> torch.Tensor:
    if storage_id(x) not in storages:
        storages[storage_id(x)] = x.untyped_storage().clone()
    return x.new_empty(0).set_(storages[storage_id(x)], x.storage_offset(), x.shape, x.stride())


def _rotating_calls(call: Call, x: torch.Tensor) -> list[Ready]:
    inputs = rotating_inputs((x, call.keywords if isinstance(call, partial) else {}))
    return [partial(call, first, **others) for first, others in inputs]


def device_time_us(call: Call, x: torch.Tensor) -> float:
    """GPU time per call: the median over replays of a CUDA graph of many calls."""
    with torch.cuda.device(x.device):
        inputs = _rotating_calls(call, x)
        estimate = _warm_up(inputs)
        if estimate > SLOW_US:
            return _loop_us(inputs, 2)
        rounds = math.ceil(max(GRAPH_US / estimate, 2) / len(inputs))
        calls = rounds * len(inputs)
        graph = _capture(inputs * rounds)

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
        inputs = _rotating_calls(call, x)
        calls = max(round(BUDGET_US / EAGER_LOOPS / _warm_up(inputs)), 3)
        return statistics.median(_loop_us(inputs, calls) for _ in range(EAGER_LOOPS))


def _warm_up(inputs: Sequence[Ready]) -> float:
    """Get compilation and first allocations out of the way, and estimate the time per call."""
    inputs[0]()
    return _loop_us(inputs, max(len(inputs), 2))


def _loop_us(inputs: Sequence[Ready], calls: int) -> float:
    batch = list(islice(cycle(inputs), calls))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in batch:
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _capture(inputs: Sequence[Ready]) -> torch.cuda.CUDAGraph:
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()  # as a capture would
    time.sleep((held - torch.cuda.memory_reserved()) / 1e9 * SETTLE_SECONDS_PER_GB)
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream, which `graph` does not do after a failed capture.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for call in inputs:
            call()
    return graph
