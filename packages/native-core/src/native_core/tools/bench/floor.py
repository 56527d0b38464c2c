"""The least time that a call could take: one launch, one read and one write."""

from math import prod
from typing import Any

import torch

from native_core.torch_private.aliases import tree_leaves

LAUNCH_US = 2.0
# The share of the memory bus that a streaming read reaches: 3.2 of an H100's 3.35 TB/s.
REACHABLE = 0.955


def bandwidth_tb_s(memory_clock_khz: int, bus_bits: int) -> float:
    peak = 2 * memory_clock_khz * 1e3 * bus_bits / 8  # two transfers a cycle
    return float(f"{REACHABLE * peak / 1e12:.2g}")


def floor_us(inputs: Any, result: Any, tb_s: float) -> float:
    """Each is a tensor, or any nest of lists, tuples and dicts with tensors in it."""
    return LAUNCH_US + bytes_in((inputs, result)) / (tb_s * 1e6)


def bytes_in(nest: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
    return sum(t.itemsize * _distinct_elements(t) for t in tensors if t.numel())


def _distinct_elements(tensor: torch.Tensor) -> int:
    """A broadcast dim repeats the same memory, as do windows that overlap. It counts once."""
    dims = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    return min(prod(n for n, _ in dims), 1 + sum((n - 1) * step for n, step in dims))
