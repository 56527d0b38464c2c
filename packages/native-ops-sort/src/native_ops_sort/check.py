"""The promise on results, as a test. NATIVE_OPS_CHECK=1 and `native-ops bench` apply it.

Each op's function takes our result, aten's kernel, and the call's arguments. aten leaves ties open
and misplaces some NaNs, so a stable order is the reference.
"""

from __future__ import annotations

from collections.abc import Callable
from math import nan
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import assert_elements, stable_order
from native_ops_sort.plan.rounding import longest_in_float32

Aten = Callable[..., Any]

_ROUNDING = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def sort(
    result: Any, aten: Aten, x: Tensor, dim: int = -1, descending: bool = False, **options: Any
) -> None:
    values, indices = result
    assert_elements(values, indices, x, dim, stable_order(x, dim, descending))


def kthvalue(
    result: Any, aten: Aten, x: Tensor, k: int, dim: int = -1, keepdim: bool = False, **out: Tensor
) -> None:
    _assert_picked(result, x, dim, keepdim, stable_order(x, dim).narrow(dim, k - 1, 1))


def median(
    result: Any, aten: Aten, x: Tensor, dim: int | None = None, keepdim: bool = False, **out: Tensor
) -> None:
    _assert_middle(result, x, dim, keepdim, skips_nans=False)


def nanmedian(
    result: Any, aten: Aten, x: Tensor, dim: int | None = None, keepdim: bool = False, **out: Tensor
) -> None:
    _assert_middle(result, x, dim, keepdim, skips_nans=True)


def quantile(result: Tensor, aten: Aten, x: Tensor, *args: Any, **options: Any) -> None:
    _assert_same_numbers(result, expected_quantile(x, *args, **options))


def nanquantile(result: Tensor, aten: Aten, x: Tensor, *args: Any, **options: Any) -> None:
    _assert_same_numbers(result, expected_quantile(x, *args, **options, skips_nans=True))


def expected_quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    skips_nans: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """aten's quantile, extended to rows that it refuses, and NaN for a `q` that is out of range."""
    rows = x.flatten() if dim is None else x.movedim(dim, -1)
    ordered, n = rows.gather(-1, stable_order(rows, -1)), rows.shape[-1]
    q = torch.as_tensor(q, dtype=x.dtype, device=x.device)
    valid, nans = (q >= 0) & (q <= 1), rows.isnan().sum(-1, keepdim=True)
    last = (n - 1 - nans * skips_nans).clamp(min=0)
    in_float64 = n > longest_in_float32()
    ranks = q.where(valid, 0).to(torch.float64 if in_float64 else x.dtype) * last
    if interpolation in _ROUNDING:
        values = ordered.gather(-1, _ROUNDING[interpolation](ranks).long())
    else:
        below, above = (ordered.gather(-1, r.long()) for r in (ranks.floor(), ranks.ceil()))
        weights = ranks.frac() if interpolation == "linear" else torch.full_like(ranks, 0.5)
        values = below.lerp(above, weights.to(x.dtype))
    values = values.where(valid & ((nans == 0) | skips_nans), nan).movedim(-1, 0)
    kept = [1] * x.dim() if dim is None else x.select(dim, 0).unsqueeze(dim).shape
    return values.reshape((*q.shape, *(kept if keepdim else rows.shape[:-1])))


def _assert_same_numbers(result: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def _assert_middle(
    result: Any, x: Tensor, dim: int | None, keepdim: bool, skips_nans: bool
) -> None:
    rows, along = (x.flatten(), 0) if dim is None else (x, dim)
    n, numbers = rows.shape[along], (~rows.isnan()).sum(along, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    rank = middle if skips_nans else middle.where(numbers == n, numbers)  # the first NaN's
    index = stable_order(rows, along).gather(along, rank)
    _assert_picked(
        (result, index.squeeze(0)) if dim is None else result, rows, along, keepdim, index
    )


def _assert_picked(result: Any, x: Tensor, dim: int, keepdim: bool, index: Tensor) -> None:
    values, indices = (part if keepdim else part.unsqueeze(dim) for part in result)
    assert_elements(values, indices, x, dim, index)
