"""Torch's profiler, without the Python objects that make a long trace take minutes to read."""

from collections.abc import Callable, Iterator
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


class Trace(NamedTuple):
    spans: list[Span]
    gpu: int
    """Of all kernels, those of no span included."""


class Window:
    """Profiles the thread that opens it, and that thread's backward passes."""

    def __init__(self) -> None:
        self._profile = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True)
        self._profile.__enter__()

    def close(self) -> Trace:
        torch.cuda.synchronize()
        events = torch.autograd._disable_profiler().events()
        torch.autograd.profiler._run_on_profiler_stop()
        on_host, launched = [], dict[int, int]()
        for event in events:
            if event.device_type() == torch.autograd.DeviceType.CPU:
                on_host += [event] * (event.linked_correlation_id() == 0)  # not CUDA's own calls
            elif not event.is_user_annotation():
                owner = event.linked_correlation_id()
                launched[owner] = launched.get(owner, 0) + event.duration_ns()
        total = sum(launched.values())
        launched.pop(0, None)
        spans = [
            Span(e.name(), e.start_thread_id(), e.start_ns(), e.end_ns(), launched.pop(number, 0))
            for e in on_host
            if (number := e.correlation_id()) and not e.name().startswith("cu")
        ]
        return Trace(spans, total)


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
