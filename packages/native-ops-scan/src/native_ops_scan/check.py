"""NATIVE_OPS_CHECK: each result beside aten's, and beside the same scan in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import equal_or_nan, ulp

Reference = Callable[..., Any]


def cumsum(result: Tensor, reference: Reference, x: Tensor, dim: int, **_: Any) -> None:
    _assert_accurate(torch.cumsum, result, x, dim)


def cumprod(result: Tensor, reference: Reference, x: Tensor, dim: int, **_: Any) -> None:
    _assert_accurate(torch.cumprod, result, x, dim)


def logcumsumexp(result: Tensor, reference: Reference, x: Tensor, dim: int, **_: Any) -> None:
    _assert_accurate(torch.logcumsumexp, result, x, dim)


def cummax(result: Any, reference: Reference, x: Tensor, dim: int, **_: Any) -> None:
    _assert_same(result, [r.movedim(-1, dim) for r in x.movedim(dim, -1).cummax(-1)])


def cummin(result: Any, reference: Reference, x: Tensor, dim: int, **_: Any) -> None:
    _assert_same(result, [r.movedim(-1, dim) for r in x.movedim(dim, -1).cummin(-1)])


def _assert_same(ours: Any, theirs: Any) -> None:
    torch.testing.assert_close(list(ours), theirs, rtol=0, atol=0, equal_nan=True)


def _assert_accurate(scan: Reference, result: Tensor, x: Tensor, dim: int) -> None:
    dtype = result.dtype
    x, ours = x.to(dtype).movedim(dim, -1), result.movedim(dim, -1)
    if not dtype.is_floating_point:
        return _assert_same([ours], [scan(x, -1, dtype=dtype)])

    # In a half type, aten's own result is too far off to bound anything.
    theirs = scan(x.float(), -1).to(dtype) if dtype.itemsize == 2 else scan(x, -1)
    # On a GPU, a run of factors can overflow by itself even in float64.
    truth = scan(x.double().cpu() if scan is torch.cumprod else x.double(), -1).to(x.device)
    rounded = truth.to(dtype)
    agrees = equal_or_nan(ours, rounded) | equal_or_nan(ours, theirs)
    if scan is torch.cumprod:  # once that has overflowed, what follows depends on the order
        overflows = (truth.abs() > torch.finfo(torch.promote_types(dtype, torch.float32)).max) & (
            x.isfinite().cumprod(-1) != 0
        )
        agrees |= overflows.cumsum(-1) - overflows.long() > 0

    largest = truth.abs().where(rounded.isfinite(), 0).amax(-1, keepdim=True)
    if dtype == torch.float64:  # which has no wider reference
        allowed = 1e-11 * largest
    else:
        by_aten = (theirs - truth).abs().nan_to_num(0, 0).amax(-1, keepdim=True)
        allowed = 2 * by_aten + 4 * ulp(largest, dtype)
    if scan is torch.logcumsumexp:  # a result near zero is the difference of terms near 1
        allowed = allowed.clamp(min=4 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps)
    wrong = ~(agrees | ((ours - truth).abs() <= allowed))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} results are too far from float64's, first at {at}, with the "
            f"scanned dim last: {ours[at].item()}, not {truth[at].item()}"
        )
