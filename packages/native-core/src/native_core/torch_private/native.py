"""`torch._native`, the registry of Python overrides that torch has from 2.13. It may be absent."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from native_core.base.interrupts import reraise_interrupt
from native_core.base.target import Target

_PRESENT = find_spec("torch._native") is not None
_REGISTRY = "torch._native.registry"
#: Those in which it takes its routers in and out of slots.
MODULES = _REGISTRY, "torch.backends.python_native"


def load() -> bool:
    """Have torch register its overrides now: at start-up, a moment before it would."""
    return _PRESENT and bool(import_module("torch._native"))


def overrides_of(target: Target) -> list[Any]:
    """Torch's own list of its overrides of this slot. Empty until it has loaded its registry."""
    graphs = getattr(sys.modules.get(_REGISTRY), "_graphs", {})
    # The keys end in (op, dispatch key); only some versions put the library first.
    return next((nodes for key, nodes in graphs.items() if key == target[-len(key) :]), [])


def has_router(target: Target) -> bool:
    return any(node.active for node in overrides_of(target))


def accepted_versions(dsl: str) -> list[str]:
    """The versions of a DSL that torch's own kernels insist on, such as "4.8.1" or "0.3.*".

    Empty if they insist on none, or if torch keeps its list in a way that we do not know.
    """
    names = (f"_{dsl.upper()}_{kind}" for kind in ("REQUIRED_VERSIONS", "SUPPORTED_RELEASES"))
    try:
        module = import_module(f"torch._native.{dsl}_utils")
        for waiver in ("check_native_version_skip", "check_native_jit_disabled"):
            if getattr(module, waiver, bool)():
                return []
        listed = next(getattr(module, name) for name in names if hasattr(module, name))
        # An entry is a version, or the tuple that starts each release of a series.
        versions = [".".join(map(str, (*v, "*"))) if type(v) is tuple else str(v) for v in listed]
    except Exception as error:
        reraise_interrupt(error)
        return []
    return versions if all(re.fullmatch(r"\d+(\.\d+)+(\.\*)?", v) for v in versions) else []


@contextmanager
def switched_off() -> Iterator[None]:
    """Switch off all of torch's own overrides, and its ahead-of-time kernels with them."""
    with ExitStack() as stack:
        if _REGISTRY in sys.modules:
            switches = import_module("torch.backends.python_native")
            for name in switches.all_dsls:
                stack.enter_context(getattr(switches, name).disabled())
        yield
