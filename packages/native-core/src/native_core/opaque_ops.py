"""The `_native_ops` namespace: stand-ins that no decomposition or compiler looks into.

`_native_ops::aten__topk__default` calls `aten::topk` when it runs, so the router plans again on
the real tensors and falls back as usual. The name alone says how to define the op, which happens
on first use. A saved program therefore loads wherever native-core is, whatever else is installed.
"""

import threading
from typing import Any

import torch
from torch._ops import OpOverload, _OpNamespace

from native_core import dispatcher

NAMESPACE = "_native_ops"


def opaque_twin(op: OpOverload) -> OpOverload:
    name = f"{op.namespace}__{op.overloadpacket.__name__}__{op._overloadname}"
    twin: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return twin


def install_namespace() -> None:
    setattr(torch.ops, NAMESPACE, _DefinedOnDemand())


class _DefinedOnDemand(_OpNamespace):
    # Packets take their module's name from here, and FX prints it in generated code.
    __module__ = _OpNamespace.__module__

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
                        raise AttributeError(f"{NAMESPACE}::{name}: {error}") from None
                    self._libraries[name] = library = torch.library.Library(NAMESPACE, "FRAGMENT")
                    _define(library, name, op)
        return super().__getattr__(name)


def _define(library: torch.library.Library, name: str, op: OpOverload) -> None:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def differentiable(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
            return op(*args, **kwargs)  # which records the original op's derivative
        with torch._C._AutoDispatchBelowAutograd():
            below = keyset & torch._C._after_autograd_keyset
            return opaque_twin(op).redispatch(below, *args, **kwargs)

    dispatcher.hide_from_dynamo(forward)
    dispatcher.hide_from_dynamo(differentiable)
    schema = str(op._schema)
    library.define(name + schema[schema.index("(") :])
    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(name, differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(f"{NAMESPACE}::{name}", forward, lib=library)
