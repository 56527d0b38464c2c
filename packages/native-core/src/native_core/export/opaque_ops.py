"""The `_native_ops` namespace: stand-ins that no decomposition or compiler looks into.

`_native_ops::aten__topk__default` calls `aten::topk` when it runs, so the router plans again on
the real tensors and falls back as usual. The name alone says how to define the op, which happens
on first use. A saved program therefore loads wherever native-core is, whatever else is installed.
"""

import threading
from typing import Any

import torch

from native_core.base.interrupts import reraise_interrupt
from native_core.torch_private import dispatcher
from native_core.torch_private.aliases import OpNamespace, OpOverload

NAMESPACE = "_native_ops"


def opaque_twin(op: OpOverload) -> OpOverload:
    packet, _, overload = op.name().partition(".")
    name = f"{packet.replace('::', '__')}__{overload or 'default'}"
    twin: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return twin


def install_namespace() -> None:
    setattr(torch.ops, NAMESPACE, _DefinedOnDemand())


class _DefinedOnDemand(OpNamespace):
    # Packets take their module's name from here, and FX prints it in generated code.
    __module__ = OpNamespace.__module__

    def __init__(self) -> None:
        super().__init__(NAMESPACE)
        self._lock = threading.RLock()
        self._libraries: dict[str, torch.library.Library] = {}

    def __getattr__(self, name: str) -> Any:
        lib, _, rest = name.partition("__")
        packet, _, overload = rest.rpartition("__")
        if lib and packet and overload:
            with self._lock:
                if name not in self._libraries:
                    try:
                        op = dispatcher.find_op(lib, f"{packet}.{overload}")
                    except ValueError as error:
                        reraise_interrupt(error)
                        raise AttributeError(f"{NAMESPACE}::{name}: {error}") from None
                    self._libraries[name] = library = torch.library.Library(NAMESPACE, "FRAGMENT")
                    _define(library, name, op)
        return super().__getattr__(name)


def _define(library: torch.library.Library, name: str, op: OpOverload) -> None:
    from native_core.torch_private import modes  # `import torch` need not wait for these
    from native_core.torch_private.schema import schema_of

    def forward(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def differentiable(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if modes.needs_gradient(args, kwargs):
            return op(*args, **kwargs)  # which records the original op's derivative
        return modes.call_below_autograd(opaque_twin(op), keyset, *args, **kwargs)

    dispatcher.hide_from_dynamo(forward)
    dispatcher.hide_from_dynamo(differentiable)
    schema = schema_of(op.name()).text
    library.define(name + schema[schema.index("(") :], tags=[torch.Tag.needs_exact_strides])
    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(name, differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(f"{NAMESPACE}::{name}", forward, lib=library)
