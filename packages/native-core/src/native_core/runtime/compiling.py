"""What every backend does about a kernel that is not in its cache."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

from native_core.base.errors import KernelMissing
from native_core.base.interrupts import suppress_faults
from native_core.base.settings import CompilePolicy, settings
from native_core.base.warn import warn_once

_required = ContextVar("required", default=False)
_awaited = ContextVar("awaited", default=False)
_patient = ContextVar("patient", default=False)


def required() -> AbstractContextManager[None]:
    """The calls in this block have nothing to fall back to, so they wait for their kernels."""
    return _within(_required)


def awaited() -> AbstractContextManager[None]:
    """In this block, even a kernel whose spec says `is_optional` follows NATIVE_OPS_COMPILE."""
    return _within(_awaited)


def patient() -> AbstractContextManager[None]:
    """aten's bits will not do for the calls in this block, so none compiles in the background."""
    return _within(_patient)


@contextmanager
def _within(block: ContextVar[bool]) -> Iterator[None]:
    earlier = block.get()
    try:
        block.set(True)
        yield
    finally:
        block.set(earlier)


def is_optional(spec: object) -> bool:
    """Whether aten gives the same bits, so that no call should wait for this kernel."""
    return getattr(spec, "is_optional", False) and not (_awaited.get() or is_required())


def is_required() -> bool:
    return _required.get()


def policy() -> CompilePolicy:
    """NATIVE_OPS_COMPILE, as it applies to this call."""
    if settings.compile == "background" and _patient.get():
        return "allow"
    return "allow" if is_required() and settings.compile != "warn" else settings.compile


def permit(spec: object, arch: str) -> None:
    """Call this before compiling. It raises `KernelMissing`, or warns, if the user has asked."""
    if policy() == "never":
        raise KernelMissing("a kernel is not in the cache, and NATIVE_OPS_COMPILE=never")
    if policy() == "warn":
        warn_once(f"compiling {spec} for {arch}")


@cache
def announce_wait() -> None:
    """Explain the first pause. It is no warning, which a filter could hide or make an error."""
    with suppress_faults(AttributeError, OSError, ValueError):  # stderr is absent or closed
        sys.stderr.write(
            "native-ops: compiling a kernel, which takes a few seconds. "
            "`native-ops warm` compiles ahead of time.\n"
        )
        sys.stderr.flush()


@contextmanager
def warnings_as_warnings() -> Iterator[None]:
    """Under `-W error`, a compiler's own deprecation warning would fail a sound kernel."""
    lenient = [rule for rule in warnings.filters if rule[0] != "error"]
    if len(lenient) == len(warnings.filters):  # the filters are every thread's, so leave them be
        yield
        return
    with warnings.catch_warnings():
        warnings.filters = lenient
        yield
