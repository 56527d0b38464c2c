"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway.

Norms are taken at any size, or a tensor's would have aten's bits in one list and ours in another.
"""

from __future__ import annotations

from native_core.kit.integers import greatest
from native_core.kit.lists import TensorList
from native_core.kit.plan import Decline

_SMALL = Decline("too small to gain")


def no_gain_from_adam(weights: TensorList) -> Decline | None:
    """aten gives a block 65,536 elements, so it is slow even on a small model."""
    return _SMALL if weights.elements < 1 << 16 else None


def no_gain_from_scaling(tensors: TensorList) -> Decline | None:
    """Each tensor costs the host a little more than in aten, which its elements must repay."""
    return _SMALL if tensors.elements < greatest(1 << 24, tensors.length << 17) else None
