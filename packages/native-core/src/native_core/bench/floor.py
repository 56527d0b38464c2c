"""The least time that a call could take: one launch, one read and one write."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

LAUNCH_US = 2.0
# The share of the memory bus that a streaming read reaches: 3.2 of an H100's 3.35 TB/s.
REACHABLE = 0.955


def bandwidth_tb_s(memory_clock_khz: int, bus_bits: int) -> float:
    peak = 2 * memory_clock_khz * 1e3 * bus_bits / 8  # two transfers a cycle
    return float(f"{REACHABLE * peak / 1e12:.2g}")


def floor_us(x: torch.Tensor, result: Any, tb_s: float) -> float:
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return LAUNCH_US + sum(tensor.nbytes for tensor in (x, *outputs)) / (tb_s * 1e6)
