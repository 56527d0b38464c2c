"""See and control which PyTorch calls run on native-ops kernels.

Importing this package does not import torch: torch imports it while starting up.
"""

from importlib.util import find_spec
from typing import Any

from native_core import activation  # noqa: F401  (it completes the start-up)
from native_core.controls import (
    BackendControl,
    batch_invariant,
    deregister_op_overrides,
    disable_dispatch_keys,
    disable_operations,
    disabled,
    enable_dispatch_keys,
    enable_operations,
    get_dsl_operations,
    is_batch_invariant,
    operations_disabled,
    reenable_op_overrides,
    set_batch_invariant,
    set_dsl_order,
)
from native_core.export.table import native_decomp_table
from native_core.observe import explain, stats
from native_core.plugin import register_op_override
from native_core.routing.ledger import CallRecord
from native_core.routing.startup import activate, active_registry

__all__ = [
    "BackendControl",
    "CallRecord",
    "activate",
    "all_dsls",
    "available_dsls",
    "batch_invariant",
    "cutedsl",
    "deregister_op_overrides",
    "disable_dispatch_keys",
    "disable_operations",
    "disabled",
    "enable_dispatch_keys",
    "enable_operations",
    "explain",
    "flydsl",
    "get_dsl_operations",
    "is_batch_invariant",
    "native_decomp_table",
    "operations_disabled",
    "reenable_op_overrides",
    "register_op_override",
    "set_batch_invariant",
    "set_dsl_order",
    "stats",
]

cutedsl = BackendControl("cutedsl")
flydsl = BackendControl("flydsl")

# Computed on each access, by __getattr__.
all_dsls: list[str]
available_dsls: list[str]


def __getattr__(name: str) -> Any:
    if name == "all_dsls":
        return active_registry().backend_names()
    if name == "available_dsls":
        registry = active_registry()
        return [backend for backend in registry.backend_names() if registry.can_run(backend)]
    # `from native_core import tools` asks here first, and must not start torch.
    could_be_backend = not name.startswith("_") and find_spec(f"{__name__}.{name}") is None
    if could_be_backend and name in active_registry().backend_names():
        return BackendControl(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
