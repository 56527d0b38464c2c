"""NATIVE_OPS_CHECK: the result is aten's, bit for bit but for the payloads of NaNs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from native_core.kit.accuracy import bits_of


def same_bits(result: Tensor, reference: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
    assert_same_numbers(result, reference(*args, **kwargs))


def assert_same_numbers(ours: Tensor, theirs: Tensor) -> None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        raise AssertionError(f"{ours.dtype}{ours.shape} is not {theirs.dtype}{theirs.shape}")
    wrong = (bits_of(ours) != bits_of(theirs)) & ~(ours.isnan() & theirs.isnan())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} elements differ from aten's, "
            f"first at {at}: {ours[at].item()}, not {theirs[at].item()}"
        )
