"""`bincount`. The size of its result depends on the data, so it waits for the GPU, as aten does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from native_core.kit.plan import Body, Context, Decline, View
from native_ops_index import worth
from native_ops_index.plan.indexing import UNSUITED

if TYPE_CHECKING:
    from torch import Tensor


def bincount(at: Context, x: View, weights: View | None, least_length: int) -> Body | Decline:
    if len(x.shape) != 1 or x.numel == 0 or least_length < 0:
        return UNSUITED
    if weights:
        if weights.shape != x.shape or weights.dtype.startswith("complex"):
            return UNSUITED
        if not (at.force or at.deterministic):  # where aten raises
            return worth.ATOMICS
    elif x.numel < (2 if at.force else worth.FEWEST_COUNTED):
        return worth.SMALL
    return Body("index_add", _count)


def _count(x: Tensor, weights: Tensor | None, least_length: int) -> Tensor:
    import torch  # which the compiler's own process does without

    bounds = x.new_empty(2)
    torch.aminmax(x, out=bounds.unbind())
    if weights is None:
        weights = x.new_ones(1, dtype=torch.int64).expand(x.shape)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    indices = x if x.itemsize >= 4 else x.int()
    lowest, highest = bounds.tolist()  # as late as can be, since the GPU then stands idle
    if lowest < 0:
        return x.new_full([1], lowest).bincount()  # too small for us, so aten raises its error
    return weights.new_zeros(max(highest + 1, least_length)).index_add_(0, indices, weights)
