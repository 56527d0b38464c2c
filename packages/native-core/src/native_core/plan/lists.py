"""Lists of hundreds of tensors, for an op with `long_lists`.

A recording that knew each tensor would take a tenth of a second, and hold for that list alone. So a
plan sees only a summary of each list, and a launch gets the addresses. `gate/lists.h` is the twin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from native_core.plan.types import View

if TYPE_CHECKING:
    from torch import Tensor


class TensorList(NamedTuple):
    """What a plan gets for a list of tensors. An empty list is an empty tuple."""

    first: View
    length: int
    elements: int
    """Of all its tensors together."""
    fewest: int
    """The elements of its smallest tensor."""
    is_uniform: int
    """1 if each tensor is one run of memory in any order, of the first one's dtype and device."""
    is_like_first_list: int
    """1 if its tensors have the shapes and strides of those in the call's first list."""


@dataclass(frozen=True)
class Addresses:
    """As a launch's argument: the address of 64-bit items on the host. They start with the elements
    before each tensor of the first list, and then its total. The address of each tensor of each
    list follows. Only a plan's last launch may write to these tensors."""


def summarise(tensors: Sequence[Tensor], first_list: Sequence[Tensor]) -> tuple[int, ...]:
    """The numbers of a `TensorList`."""
    from native_core.torch_private.tensors import address, is_dense  # which import torch

    kind, sizes = (tensors[0].dtype, tensors[0].device), [tensor.numel() for tensor in tensors]
    is_uniform = all(
        (t.dtype, t.device) == kind and is_dense(t) and address(t) % t.itemsize == 0
        for t in tensors
    )
    is_alike = len(tensors) == len(first_list) and all(map(_are_alike, tensors, first_list))
    return len(tensors), sum(sizes), min(sizes), int(is_uniform), int(is_alike)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return all(n == 1 or p == q for n, p, q in zip(a.shape, a.stride(), b.stride(), strict=True))


def address_table(lists: Sequence[Sequence[Tensor]]) -> list[int]:
    """The items that `Addresses` stands for."""
    from native_core.torch_private.tensors import address

    before = accumulate((tensor.numel() for tensor in lists[0]), initial=0)
    return [*before, *(address(tensor) for tensors in lists for tensor in tensors)]
