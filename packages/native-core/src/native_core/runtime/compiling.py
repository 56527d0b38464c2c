"""What every backend does about a kernel that is not in its cache."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

from native_core.base.errors import KernelMissing
from native_core.base.interrupts import suppress_faults
from native_core.base.settings import CompilePolicy, settings
from native_core.base.warn import warn_once

#: The names of the blocks below that this call is in.
_blocks = ContextVar("blocks", default=frozenset[str]())


@contextmanager
def _within(block: str) -> Iterator[None]:
    earlier = _blocks.get()
    try:
        _blocks.set(earlier | {block})
        yield
    finally:
        _blocks.set(earlier)


#: The calls in this block have nothing to fall back to, so they wait for their kernels.
no_fallback = partial(_within, "no fallback")
#: In this block, even a kernel whose spec says `is_optional` follows NATIVE_OPS_COMPILE.
wait_for_optional = partial(_within, "wait for optional")
#: aten's bits will not do for the calls in this block, so none compiles in the background.
no_background = partial(_within, "no background")


def is_optional(spec: object) -> bool:
    """Whether aten gives the same bits, so that no call should wait for this kernel."""
    must_wait = is_required() or "wait for optional" in _blocks.get()
    return getattr(spec, "is_optional", False) and not must_wait


def is_required() -> bool:
    return "no fallback" in _blocks.get()


def policy() -> CompilePolicy:
    """NATIVE_OPS_COMPILE, as it applies to this call."""
    if settings.compile == "background" and "no background" in _blocks.get():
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
