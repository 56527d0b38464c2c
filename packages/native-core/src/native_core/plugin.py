"""Everything that a backend or an op package needs from core. Importing it does not import torch.

Entry point groups:

- `native_ops.backends`: a `Backend` instance.
- `native_ops.ops`: a function that registers overrides. It runs during `import torch`, after the
  backends are known, so its module should be light and must not import torch at its top.
- `native_ops.workloads`: a function that returns a list of `Workload`, named after its family.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from native_core.base.errors import Decline, KernelUnavailable
from native_core.base.settings import settings
from native_core.base.warn import NativeOpsWarning, warn_once
from native_core.plan.op import Op
from native_core.routing.override import CondImpl, Override, stand_in
from native_core.routing.startup import active_registry
from native_core.runtime.backend import Backend, Obstacle, torch_platform

if TYPE_CHECKING:
    from native_core.kit.workloads import Workload, load_workloads

__all__ = [
    "Backend",
    "Decline",
    "KernelUnavailable",
    "NativeOpsWarning",
    "Obstacle",
    "Workload",
    "installed_backends",
    "load_workloads",
    "record_compile",
    "register_op_override",
    "register_planned_override",
    "settings",
    "torch_platform",
    "warn_if_no_backend",
    "warn_once",
]


def register_op_override(
    backend: str,
    lib_symbol: str,
    op_symbol: str,
    dispatch_key: str,
    cond: Callable[..., bool],
    impl: Callable[..., Any],
    *,
    try_initialize_runtime: Callable[[], bool] | None = None,
    supersedes: bool = False,
) -> None:
    """From now on, run `impl` for the calls of an op that satisfy `cond`.

    Both take the op's arguments as the dispatcher passes them, with trailing defaults dropped.
    The first override that matches wins; with none, the previous kernel runs.
    `try_initialize_runtime` runs once, before the first real call that matches and never while
    tracing; if it returns False the override declines. With `supersedes`, it also gets the calls
    that torch's own override of the op would take. Raises ValueError for an unknown op and for
    Meta or Composite keys.
    """
    _require_callables(cond=cond, impl=impl)
    pair = CondImpl(cond, impl, try_initialize_runtime)
    slot = backend, lib_symbol, op_symbol, dispatch_key
    register_planned_override(*slot, pair.plan, CondImpl.run, traceable=cond, supersedes=supersedes)


def register_planned_override(
    backend: str,
    lib_symbol: str,
    op_symbol: str,
    dispatch_key: str,
    plan: Callable[..., Any],
    run: Callable[..., Any],
    *,
    check: Callable[..., None] | None = None,
    traceable: Callable[..., bool] | None = None,
    supersedes: bool = False,
) -> None:
    """Like `register_op_override`, with the decision made once and handed to the kernel.

    - `plan(*args, **kwargs)` sees real tensors and returns a `Decline`, or any record with a
      `kernel` name.
    - `run(plan, *args, **kwargs)` returns the op's result, or raises `KernelUnavailable`.
    - `check(result, reference, *args, **kwargs)` runs under NATIVE_OPS_CHECK=1, on clones of the
      arguments taken before the call, and raises AssertionError if the result is wrong.
      `reference(*args, **kwargs)` is the previous kernel. The default is `assert_close` to it.
    - `traceable(*args, **kwargs)` sees fake tensors and tells `native_decomp_table` whether the
      call might be accepted. The default is yes.

    Every call then passes through Python. For an op that the gate replays, see `native_core.kit`.
    """
    _require_callables(plan=plan, run=run)
    if not isinstance(backend, str) or not backend:
        raise TypeError(f"backend must be a name, not {backend!r}")
    override = Override(backend, plan, run, check, traceable, op=Op("", {}, supersedes=supersedes))
    active_registry().add(lib_symbol, op_symbol, dispatch_key, override)


def warn_if_no_backend(
    lib_symbol: str, op_symbol: str, dispatch_key: str, message: Callable[[], str]
) -> None:
    """Make the first call of an op warn with `message()`. For an op package without a backend."""
    active_registry().add(lib_symbol, op_symbol, dispatch_key, stand_in(message))


def installed_backends() -> dict[str, Backend]:
    """The backends found through entry points, usable here or not."""
    return dict(active_registry().backends)


def record_compile(kernel: str, seconds: float) -> None:
    """Add a compilation to `native_core.stats()`."""
    totals = active_registry().ledger.compile_seconds
    totals[kernel] = totals.get(kernel, 0.0) + seconds


def __getattr__(name: str) -> Any:
    if name in ("Workload", "load_workloads"):  # on demand, since `import torch` needs neither
        from native_core.kit import workloads

        return getattr(workloads, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _require_callables(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {function!r}")
