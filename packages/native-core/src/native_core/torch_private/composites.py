"""Which calls an override of an implicit composite may see. `gate/composite.h` is its twin.

It lies in the composite's own slot. A kernel at the backend's key would keep tracers from taking
the op apart, and one at the autograd key would miss inference mode. But that slot gets the calls of
every device, and gets them before autograd and tracers have.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import DispatchKey, DispatchKeySet
from torch.autograd.forward_ad import unpack_dual


def is_plain(keyset: DispatchKeySet, key: str) -> bool:
    """Whether a call is for this backend, and only autograd and autocast see who serves it."""
    # That key is excluded inside `__torch_dispatch__`.
    is_inside = torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.PythonTLSSnapshot)
    return keyset.raw_repr() in _plain_keysets(key) and not is_inside


@cache
def _plain_keysets(key: str) -> tuple[int, int]:
    own = DispatchKeySet(getattr(DispatchKey, key))
    return own.raw_repr(), own.add(getattr(DispatchKey, f"Autograd{key}")).raw_repr()


def autocast_is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def has_tangent(tensors: Sequence[torch.Tensor]) -> bool:
    return any(unpack_dual(tensor).tangent is not None for tensor in tensors)
