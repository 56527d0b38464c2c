"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway.

Norms are taken at any size, or a tensor's would have aten's bits in one list and ours in another.
"""

from __future__ import annotations

from native_core.kit.lists import TensorList
from native_core.kit.plan import Decline

_FEWEST_UPDATED = 1 << 22
"""Elements. On fewer, uploading the table takes longer than we then save."""


def no_gain_from_updating(tensors: TensorList) -> Decline | None:
    return Decline("too small to gain") if tensors.elements < _FEWEST_UPDATED else None
