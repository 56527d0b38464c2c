"""How aten rounds a quantile's rank, which depends on the version of torch."""

import torch

from native_ops_sort.spec import EXACT_IN_FLOAT32

ATEN_USES_FLOAT64 = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)
"""Whether aten computes every row's ranks in float64 (pytorch/pytorch#187574). Older versions use
float32, and refuse longer rows."""


def longest_in_float32() -> int:
    """A longer row's ranks are found in float64."""
    return 0 if ATEN_USES_FLOAT64 else EXACT_IN_FLOAT32
