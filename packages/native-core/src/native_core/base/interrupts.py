"""Telling the program's own exceptions from our faults.

Python runs a signal handler on top of whatever the main thread is doing. So a timeout's exception,
of any type, can come out of any line of ours. Code that catches an exception in order to fall back
calls `reraise_interrupt` first, or uses `suppress_faults`.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import getargvalues, unwrap
from itertools import pairwise
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType


def reraise_interrupt(error: BaseException) -> None:
    """If a signal handler raised `error`, or an exception that it wraps, raise that again."""
    assert error.__traceback__
    # An exception that one of these frames has caught was being handled before we were called.
    callers = {frame for frame, _ in walk_stack(error.__traceback__.tb_frame)}
    callers.remove(error.__traceback__.tb_frame)
    handlers = map(signal.getsignal, range(1, signal.NSIG))
    installed = {_code_of(handler) for handler in handlers if callable(handler)}
    for link in _chain(error):
        frames = [frame for frame, _ in walk_tb(link.__traceback__)]
        if frames and frames[0] not in callers:
            # Two tests, since a handler may delete its arguments, or put the old handler back.
            if any(frame.f_code in installed or _was_signalled(frame) for frame in frames):
                raise link


@contextmanager
def suppress_faults(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, except that what a signal handler raises passes through."""
    try:
        yield
    except kinds as error:
        reraise_interrupt(error)


def _chain(error: BaseException) -> list[BaseException]:
    """The exception, and those that led to it."""
    links = [error]
    for link in links:
        for earlier in link.__cause__, link.__context__:
            if earlier is not None and not any(earlier is known for known in links):
                links.append(earlier)
    return links


def _was_signalled(frame: FrameType) -> bool:
    """Whether it was called as Python calls a handler: with a number, and the frame beneath it."""
    names, starred, _, values = getargvalues(frame)
    rest = values.get(starred or "")
    arguments = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    numbered = (second for first, second in pairwise(arguments) if type(first) is int)
    return frame.f_back is not None and any(argument is frame.f_back for argument in numbered)


def _code_of(handler: Callable[..., object]) -> CodeType | None:
    """Of a function, a method or a callable object, or of a `partial` of one."""
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(unwrap(function), "__code__", None)  # a decorator's code has other users too
