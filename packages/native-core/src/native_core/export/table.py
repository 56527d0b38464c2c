"""Opting an exported program in to our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from native_core.routing.startup import active_registry

if TYPE_CHECKING:
    from native_core.torch_private.aliases import OperatorBase


def native_decomp_table(overrides_only: bool = False) -> dict[OperatorBase, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that keeps our kernels reachable.

    It holds torch's default decompositions, unless `overrides_only`, and one entry per overload
    that has an enabled override. That entry turns a matching call into a `_native_ops` op, and
    treats any other call as the default table would.
    """
    registry = active_registry()
    from native_core.export.decompositions import build_table

    return build_table(registry, overrides_only)
