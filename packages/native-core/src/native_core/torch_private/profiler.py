"""Torch's profiler, without the Python objects that make a long trace take minutes to read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Span(NamedTuple):
    """An op or a label, on the host. Times are in nanoseconds."""

    name: str
    thread: int
    start: int
    end: int
    gpu: int = 0
    """Of the kernels that it launched itself."""


class Kernel(NamedTuple):
    stream: tuple[int, int]
    start: int
    end: int
    owner: int
    """The number of the op that launched it, or 0."""


class Trace(NamedTuple):
    spans: list[Span]
    gpu: int
    """Of all kernels, those of no span included."""


class Window:
    """Profiles the thread that opens it, and that thread's backward passes.

    A span that begins in one window and ends in another writes to freed memory. So this records
    only ops, and not a program's `record_function` blocks, which may last for its whole run.
    """

    def __init__(self) -> None:
        profile = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True)
        setup = profile.config(), profile.kineto_activities
        torch.autograd._prepare_profiler(*setup)
        enable: Any = torch.autograd._enable_profiler  # whose stub lacks the scopes
        enable(*setup, {torch._C._profiler.RecordScope.FUNCTION})

    def close(self) -> Trace:
        torch.cuda.synchronize()
        events = torch.autograd._disable_profiler().events()
        on_host = [e for e in events if e.device_type() == torch.autograd.DeviceType.CPU]
        on_gpu = [e for e in events if e.device_type() != torch.autograd.DeviceType.CPU]
        launched = busy_times(
            Kernel(
                (e.device_index(), e.device_resource_id()),
                e.start_ns(),
                e.end_ns(),
                e.linked_correlation_id(),
            )
            for e in on_gpu
            if not e.is_user_annotation()
        )
        total = launched.total()
        spans = [
            Span(e.name(), e.start_thread_id(), e.start_ns(), e.end_ns(), launched.pop(number, 0))
            for e in on_host
            # CUDA's own calls are here too, and are numbered apart from the ops.
            if (number := e.correlation_id()) and not e.linked_correlation_id()
            if not e.name().startswith(("cuda", "cuLaunch"))
        ]
        return Trace(spans, total)


def busy_times(kernels: Iterable[Kernel]) -> Counter[int]:
    """By owner. A kernel that starts early, to wait for the one before it, counts from its end."""
    times, ends = Counter[int](), dict[tuple[int, int], int]()
    for stream, start, end, owner in sorted(kernels):
        start = max(start, ends.get(stream, 0))
        ends[stream] = max(start, end)
        times[owner] += ends[stream] - start
    return times


def leave_mark(name: str) -> None:
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def is_running() -> bool:
    return torch.autograd._profiler_enabled()


def stop_recording() -> None:
    """In a forked child, which may not touch the GPU to close its parent's window."""
    torch.autograd._enable_record_function(False)


@contextmanager
def before_each_start(warn: Callable[[], None]) -> Iterator[None]:
    """A process can have one profiler at a time, so ours must know when the program's starts."""
    module: Any = torch.autograd.profiler
    prepare = module._prepare_profiler

    def warned(*args: Any, **kwargs: Any) -> Any:
        warn()
        return prepare(*args, **kwargs)

    module._prepare_profiler = warned
    try:
        yield
    finally:
        module._prepare_profiler = prepare
