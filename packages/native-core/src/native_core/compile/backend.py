"""Inductor, except that a call stays whole where our kernel beats fusing it.

While a graph is traced, such a call becomes its `_native_ops` op, which no pass looks into. The
generated code calls the aten op, so the gate plans on the real tensors and falls back as usual.
"""

from collections.abc import Callable
from typing import Any

import torch

from native_core.compile import keeping
from native_core.export.opaque_ops import opaque_twin
from native_core.torch_private import inductor
from native_core.torch_private.aliases import OpOverload


class CompileBackend:
    def __init__(self) -> None:
        self._used: dict[str, inductor.Inductor] = {}

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        inputs: list[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,  # newer torch passes this label on
    ) -> Any:
        compiler = self._used[repr((mode, options))] = inductor.Inductor(mode, options)
        table = compiler.decompositions()
        for op, candidates in keeping.candidates().items():
            if op in table or inductor.has_lowering(op):  # any other stays whole anyway
                inductor.lower_to_call(opaque_twin(op), op)
                table[op] = _entry(op, candidates, table.get(op))

        # Dynamo's cache in memory has guards. Those on disk do not look at the decompositions.
        inductor.recompile_if_changed(keeping.fingerprint)
        tag = f"{torch.compiler.config.cache_key_tag} native_ops {keeping.fingerprint()}"
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return compiler.compile(graph, inputs, table)

    def reset(self) -> None:
        """For `torch.compiler.reset()`."""
        while self._used:
            self._used.popitem()[1].reset()


def _entry(
    op: OpOverload, candidates: list[keeping.Candidate], default: Callable[..., Any] | None
) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        if keeping.is_kept(op, candidates, args, kwargs):
            return opaque_twin(op)(*args, **kwargs)
        return NotImplemented if default is None else default(*args, **kwargs)

    return decompose


native_ops = CompileBackend()
