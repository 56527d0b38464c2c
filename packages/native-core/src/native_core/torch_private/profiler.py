"""Torch's profiler, without the Python objects that make a long trace take minutes to read."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

_LAST_MARK = "native-ops closes its window"


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    number: int
    """Among the call's distinct tensors: both operands of `x * x` have the same."""


class OpCall(NamedTuple):
    overload: str
    arguments: tuple[Any, ...]
    """Operands, numbers and tuples of either. None stands for a string, a device, and a list of
    optional tensors, of floats, or of over 30 integers."""


@dataclass(eq=False, slots=True)
class Span:
    """An op or a label, on the host. Times are in nanoseconds."""

    name: str
    thread: int
    start: int
    end: int
    gpu: int = 0
    """Of the kernels that it launched itself."""
    transfer: int = 0
    """Of those among them that are transfers."""
    call: OpCall | None = None
    """Only if it launched a kernel, or an op inside it did."""


class Kernel(NamedTuple):
    stream: tuple[int, int]
    start: int
    end: int
    owner: int
    """The number of the op that launched it, or 0."""
    is_transfer: bool = False
    """A copy to or from the host or another GPU."""


class Trace(NamedTuple):
    spans: list[Span]
    gpu: int
    """Of all kernels, those of no span included."""
    kernels: tuple[Kernel, ...] = ()
    ends_inside_op: bool = False


class Window:
    """Profiles the thread that opens it, and that thread's backward passes.

    A span that begins in one window and ends in another writes to freed memory. So this records
    only ops, and not a program's `record_function` blocks, which may last for its whole run.

    With `record_shapes` it holds a weak reference to every operand, until it is closed.
    """

    def __init__(self, record_shapes: bool = False) -> None:
        profile = torch.autograd.profiler.profile(
            use_device="cuda", record_shapes=record_shapes, use_kineto=True
        )
        options: Any = torch._C._profiler._ExperimentalConfig  # whose stub lacks this option
        profile.experimental_config = options(capture_overload_names=True)
        setup = profile.config(), profile.kineto_activities
        torch.autograd._prepare_profiler(*setup)
        enable: Any = torch.autograd._enable_profiler  # whose stub lacks the scopes
        enable(*setup, {torch._C._profiler.RecordScope.FUNCTION})

    def close(self) -> Trace:
        torch.cuda.synchronize()
        leave_mark(_LAST_MARK)
        result = torch.autograd._disable_profiler()
        events = result.events()
        kernels = kernels_among(events)
        launched, transfers = busy_times(kernels), busy_times(k for k in kernels if k.is_transfer)
        # The tree has the strides, and the events have the lists of numbers.
        nodes: list[Any] = result.experimental_event_tree()
        for node in nodes:
            nodes.extend(node.children)
        ops = {node.correlation_id: node for node in nodes if node.tag.name == "TorchOp"}
        launchers = set()
        for number in launched:
            node = ops.get(number)
            while node and node.correlation_id not in launchers:
                launchers.add(node.correlation_id)
                node = node.parent
        spans, distinct = [], dict[OpCall | None, OpCall | None]()
        for event in events:
            number, name = event.correlation_id(), event.name()
            # CUDA's own calls are here too, and their numbers may be those of ops.
            if (node := ops.get(number)) and node.name == name:
                call = _call(node, event) if number in launchers else None
                call = distinct.setdefault(call, call)  # a loop's steps share their memory
                when = event.start_thread_id(), event.start_ns(), event.end_ns()
                spans.append(Span(name, *when, launched[number], transfers[number], call))
        is_inside = any(node.name == _LAST_MARK and node.parent for node in ops.values())
        return Trace(spans, launched.total(), kernels, is_inside)


def kernels_among(events: Iterable[Any]) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(
            (e.device_index(), e.device_resource_id()),
            e.start_ns(),
            e.end_ns(),
            e.linked_correlation_id(),
            e.name().startswith(("Memcpy HtoD", "Memcpy DtoH", "Memcpy PtoP")),
        )
        for e in events
        if e.device_type() != torch.autograd.DeviceType.CPU and not e.is_user_annotation()
    )


def _call(node: Any, event: Any) -> OpCall:
    numbers: dict[int, int] = {}

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return None if value and isinstance(value[0], float) else tuple(map(read, value))
        if hasattr(value, "strides"):
            number = numbers.setdefault(value.impl_ptr, len(numbers))
            return Operand(value.dtype, tuple(value.sizes), tuple(value.strides), number)
        if isinstance(value, float):  # which may change at every step, but sizes only a factory
            return 1.0 if numbers else value
        return value if isinstance(value, int | complex) else None  # a SymInt has no hash

    inputs, lists = node.extra_fields.inputs, dict(enumerate(event.concrete_inputs()))
    values = (lists.get(at) if value is None else value for at, value in enumerate(inputs))
    return OpCall(f"{node.name}.{node.overload_name}".rstrip("."), tuple(map(read, values)))


def busy_times(kernels: Iterable[Kernel]) -> Counter[int]:
    """By owner, such that each moment of a GPU counts once.

    A kernel that starts early, to wait for the one before it in its stream, counts from that one's
    end. Kernels that run at once in several streams share the time equally.
    """
    edges, ends = [], dict[tuple[int, int], int]()
    for stream, start, end, owner, _ in sorted(kernels):
        start = max(start, ends.get(stream, 0))
        ends[stream] = max(start, end)
        edges += [(stream[0], start, 1, owner), (stream[0], ends[stream], -1, owner)]
    # The clock runs n times slower while n kernels run. Each gets its end less its start.
    times, clock, running, before = Counter[int](), 0, 0, 0
    for _, now, step, owner in sorted(edges):
        clock += (now - before) // running if running else 0
        times[owner] -= step * clock
        running, before = running + step, now
    return times


def leave_mark(name: str) -> None:
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def is_running() -> bool:
    return torch.autograd._profiler_enabled()


def stop_recording() -> None:
    """In a forked child, which may not touch the GPU to close its parent's window."""
    torch.autograd._enable_record_function(False)


def before_each_start(warn: Callable[[], None]) -> AbstractContextManager[object]:
    """A process can have one profiler at a time, so ours must know when the program's starts."""
    return _before_each(torch.autograd.profiler, "_prepare_profiler", warn)


def before_each_swap(warn: Callable[[], None]) -> AbstractContextManager[object]:
    """`swap_tensors`, as in `Module.to`, raises for a tensor to which a window refers."""
    return _before_each(torch.utils, "swap_tensors", warn)


def _before_each(
    module: object, name: str, warn: Callable[[], None]
) -> AbstractContextManager[object]:
    function = getattr(module, name)

    @wraps(function)
    def warned(*args: Any, **kwargs: Any) -> Any:
        warn()
        return function(*args, **kwargs)

    return patch.object(module, name, warned)
