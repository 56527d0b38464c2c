"""Looking into torch's dispatcher, and putting a Python kernel in one of its slots."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache
from itertools import count
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

import torch

from native_core.base.interrupts import reraise_interrupt
from native_core.base.target import Target

if TYPE_CHECKING:
    from native_core.torch_private.aliases import OpOverload

# A router there would be entered again by the fake kernels and decompositions that it relies on.
_FORBIDDEN_KEYS = ("Meta", "Composite")
COMPOSITE = "CompositeImplicitAutograd"

_ROUTERS, _serial_numbers = "_native_ops_routers", count()


class Registration(Protocol):
    def reset(self) -> None:
        """Take the kernel out of its slot."""


def require_op(lib: str, op: str) -> None:
    try:
        known = torch._C._dispatch_has_kernel(f"{lib}::{op.removesuffix('.default')}")
    except RuntimeError as error:  # not even a well-formed name
        reraise_interrupt(error)
        known = False
    if not known:
        raise ValueError(f"unknown operator {lib}::{op}; name one overload, such as add.Tensor")


def find_op(lib: str, op: str) -> OpOverload:
    require_op(lib, op)
    packet, _, overload = op.partition(".")
    return getattr(getattr(getattr(torch.ops, lib), packet), overload or "default")


def checked_target(lib: str, op: str, key: str, composite: bool = False) -> Target:
    """The slot that these names mean. Raises ValueError if it cannot be overridden."""
    if key.startswith(_FORBIDDEN_KEYS) or not key or torch._C._parse_dispatch_key(key) is None:
        raise ValueError(f"cannot override at dispatch key {key!r}; use one such as CPU or CUDA")
    require_op(lib, op)
    target = Target(lib, op.removesuffix(".default"), key)
    if is_decomposed(target) and not composite:
        raise ValueError(
            f"{target.qualified} gets its gradient from the operators it calls, and would lose it "
            "under an override; override those operators instead"
        )
    return target


def is_decomposed(target: Target) -> bool:
    """Whether the op has no kernel in this slot, and is made of other ops above autograd."""
    return has_own_kernel(target, COMPOSITE) and not has_own_kernel(target, target.key)


def came_decomposed(target: Target) -> bool:
    """As `is_decomposed`, whatever has been put in the slot since."""
    return has_own_kernel(target, COMPOSITE) and count_overrides(target) == len(_kernels(target))


def key_of_device(kind: str) -> str:
    return torch._C._dispatch_key_for_device(kind)


def has_own_kernel(target: Target, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(target.qualified, key)


def is_callable(target: Target) -> bool:
    """False where this build of torch has nothing to fall back to, as for CUDA in a CPU build."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(target.qualified, target.key)


def count_overrides(target: Target) -> int:
    """How many kernels, ours included, have been laid over the one that the op came with."""
    kernels = _kernels(target)
    # An aten op with only a composite kernel has none of its own in the slot.
    native = kernels and (target.lib != "aten" or "/ATen/" in kernels[-1].replace("\\", "/"))
    return len(kernels) - bool(native)


def _kernels(target: Target) -> list[str]:
    """A line about each kernel in the slot, newest first."""
    heads = (f"{target.key}: ", f"{target.key} (inactive): ", f"{target.key}[alias]")
    dump = torch._C._dispatch_dump(target.qualified).splitlines()
    return [line for line in dump if line.startswith(heads)]


def install(target: Target, kernel: Callable[..., Any]) -> Registration:
    """Put `kernel(keyset, *args, **kwargs)` on top of the slot, until the result is `reset`.

    `torch.library.Library` would also claim the slot, so that a later override (torch's own, or a
    batch-invariant mode) would raise instead of lying on top of ours.
    """
    library = torch._C._dispatch_library("IMPL", target.lib, "", __file__, 0)
    with overriding_quietly():
        library.impl(target.op, target.key, kernel, True)  # type: ignore
    return library


def install_apart(target: Target, kernel: Callable[..., Any]) -> tuple[Registration, str]:
    """Make `kernel` that of a new op with the target's signature. Also returns that op's name.

    Under a dispatch mode, or for a subclass with `__torch_dispatch__`, torch does not call the
    Python kernel that it has in hand, but the one that was registered last for that op and key.
    No other library registers for this op, so that is always `kernel`.
    """
    name = f"{target.lib}__{target.op.replace('.', '__')}__{next(_serial_numbers)}"
    packet, _, overload = target.qualified.partition(".")
    schema = str(torch._C._get_schema(packet, overload))
    library: Any = torch._C._dispatch_library("FRAGMENT", _ROUTERS, "", __file__, 0)
    library.define(name + schema[schema.index("(") :])
    library.impl(name, target.key, kernel, True)
    return library, f"{_ROUTERS}::{name}"


@contextmanager
def overriding_quietly() -> Iterator[None]:
    """A block in which laying one kernel over another gives no warning, from Python or from C++."""
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)
    try:
        _spend_override_warning()
        yield
    finally:
        torch.set_warn_always(always)


@cache
def _spend_override_warning() -> None:
    """Torch warns of the first override in a process, so make one now, of an op that is not there.

    A router may not be that first one, since a composite op's slot is empty. The warning would then
    come with whatever lies on top of it: the gate, from C++ and past any filter, or a stranger.
    """
    library: Any = torch._C._dispatch_library("IMPL", "_native_ops", "", __file__, 0)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            library.impl("overridden", "CPU", print, False)
    library.reset()


def current_kernel(target: Target) -> Any:
    """`torch.library.get_kernel`, less its slow look-up of the key, which start-up would repeat."""
    find = torch._C._dispatch_get_computed_kernel_for_dispatch_key
    return find(target.qualified, getattr(torch.DispatchKey, target.key))


def address_of_kernel(kernel: object) -> int | None:
    """Of the C++ object behind `current_kernel`'s result: pybind11 keeps it after the header."""
    return c_void_p.from_address(id(kernel) + object.__basicsize__).value


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing `function`, and what it calls, when an eager op enters it."""
    _skip_frames_of(function.__code__)


@cache
def _skip_frames_of(code: CodeType) -> None:
    skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
    strategy = torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(code, strategy)
