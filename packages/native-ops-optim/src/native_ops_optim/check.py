"""The promise on results, as a test. NATIVE_OPS_CHECK=1 and `native-ops bench` apply it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import assert_same_kind, assert_same_layout, bits_of, ulp


def same_updates(ours: Sequence[Any], aten: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """`ours` is the arguments as we left them. They have aten's bits, but for NaNs' payloads."""
    aten(*args, **kwargs)
    lists = [pair for pair in zip(ours, args, strict=True) if isinstance(pair[0], list)]
    for position, (found, expected) in enumerate(lists):
        for number, (a, b) in enumerate(zip(found, expected, strict=True)):
            if wrong := int(((bits_of(a) != bits_of(b)) & ~(a.isnan() & b.isnan())).sum()):
                raise AssertionError(
                    f"{wrong} elements differ from aten's, in tensor {number} of list {position}"
                )


def adam(ours: Sequence[Any], aten: Callable[..., None], *lists: Any, **options: Any) -> None:
    """With weight decay, aten's own bits depend on alignment. Our error is then at most twice its
    error, plus 4 ulp of each tensor's largest element."""
    if not options["weight_decay"]:
        return same_updates(ours, aten, *lists, **options)
    *updated, counts = lists
    truths = [[tensor.double() for tensor in own] for own in updated]
    aten(*truths, counts, **options)
    aten(*lists, **options)
    for found, theirs, truth in zip(
        *map(chain.from_iterable, (ours, updated, truths)), strict=False
    ):
        if not found.numel():
            continue
        assert_same_kind(found, theirs, truth)
        error, atens, size = (
            t.where(theirs.isfinite(), 0).abs().nan_to_num(0, 0).max()
            for t in (found - truth, theirs - truth, truth)
        )
        if (error > 2 * atens + 4 * ulp(size, found.dtype)).any():
            raise AssertionError(f"an error is {error.item():.3g}, and aten's {atens.item():.3g}")


def norms(
    results: Sequence[Tensor], aten: Callable[..., Any], tensors: list[Tensor], *rest: Any
) -> None:
    references = aten(tensors, *rest)
    for result, reference in zip(results, references, strict=True):
        assert_same_layout(result, reference)
    ours, theirs = torch.stack(list(results)), torch.stack(references)
    truth = torch.stack([tensor.double().square().sum().sqrt() for tensor in tensors])
    assert_same_kind(ours, theirs, truth)
    allowed = 2 * (theirs - truth).abs() + 4 * ulp(truth.nan_to_num(), ours.dtype)
    if (wrong := ours.isfinite() & ((ours - truth).abs() > allowed)).any():
        number = int(wrong.nonzero()[0])
        raise AssertionError(f"norm {number} is {ours[number].item()}, not {truth[number].item()}")
