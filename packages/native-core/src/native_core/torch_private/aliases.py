"""Classes and functions that need no wrapper. Import this only once the probe has passed."""

from torch._guards import detect_fake_mode
from torch._ops import OperatorBase, OpOverload
from torch._ops import _OpNamespace as OpNamespace
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "OpNamespace",
    "OpOverload",
    "OperatorBase",
    "detect_fake_mode",
    "tree_leaves",
    "tree_map_only",
]
