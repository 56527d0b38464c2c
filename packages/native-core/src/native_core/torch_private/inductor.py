"""Dynamo and Inductor. Only the compile backend imports this, since they take seconds to load."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource, Source
from torch._inductor import config, lowering
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

Decompositions = dict[OpOverload, Callable[..., Any]]

outside_the_trace = _disable_current_modes


class Inductor:
    """With the `mode` and `options` of `torch.compile`."""

    def __init__(self, mode: str | None, options: dict[str, Any] | None) -> None:
        self._stock = torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]

    def decompositions(self) -> Decompositions:
        with config.patch(self._stock.config):  # some options change the table
            return dict(select_decomp_table())

    def compile(self, graph: torch.fx.GraphModule, inputs: list[Any], table: Decompositions) -> Any:
        return compile_fx(graph, inputs, _compile_traced, self._stock.config, table)

    def reset(self) -> None:
        """Drop the CUDA graphs that it has recorded."""
        self._stock.reset()  # type: ignore[no-untyped-call]


def _compile_traced(*args: Any, get_decomp_fn: Any = None, **kwargs: Any) -> Any:
    """Newer torch passes the table on to this stage, and would cache nothing, since it cannot make
    a key of it. The graph is traced by now, so torch's own table serves."""
    return compile_fx_inner(*args, **kwargs)


def has_lowering(op: OpOverload) -> bool:
    return op in lowering.lowerings


def lower_to_call(stand_in: OpOverload, op: OpOverload) -> None:
    """Where a graph has `stand_in`, the generated code calls `op` itself."""
    lowering.needs_realized_inputs.add(stand_in)
    call = lowering.fallback_handler(op, add_to_fallback_set=False)  # type: ignore[no-untyped-call]
    lowering.register_lowering(stand_in, type_promotion_kind=None)(call)


def recompile_if_changed(function: Callable[[], str]) -> None:
    """Guard the frame that is being compiled on what a module's function returns now."""
    package, *path = *function.__module__.split("."), function.__name__
    root: Source = ImportSource(package)
    result = CallFunctionNoArgsSource(reduce(AttrSource, path, root))
    install_guard(result.make_guard(GuardBuilder.EQUALS_MATCH))


def example_of(value: Any) -> Any:
    """A symbolic number's value in the traced call, which adds no guard. None if it depends on
    data. Anything else is returned as it is."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
