"""NATIVE_OPS_CHECK: a copy or a maximum must have aten's bits, and a sum be near float64's.

aten's own half-precision gradients are no reference, since they saturate. Nor are some of its
channels-last kernels, so values are compared with those for contiguous tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import bits_of, equal_or_nan, ulp
from native_ops_image.spec import STEM_TAPS

Reference = Callable[..., Any]
Results = Tensor | Sequence[Tensor | None]

_ROUNDINGS = 4


def exact(result: Results, reference: Reference, *args: Any) -> None:
    with _atomics_allowed():
        expected = _again(reference, args, torch.clone)
    for ours, theirs in zip(_tensors(result), expected, strict=True):
        _assert_same_shape(ours, theirs)
        is_right = (bits_of(ours) == bits_of(theirs)) | (ours.isnan() & theirs.isnan())
        _assert_all("differ from aten's", is_right)


def accurate(
    result: Results,
    reference: Reference,
    *args: Any,
    truth: Reference | None = None,
    roundings: int = _ROUNDINGS,
) -> None:
    """The error may be twice that of aten in float32, plus a few roundings of the largest sum of
    terms' sizes, plus one of the result's own. `truth` stands in for aten in the values."""
    again = partial(_again, truth or reference, args)
    with _atomics_allowed():
        triples = zip(again(Tensor.double), again(Tensor.float), again(_sizes), strict=True)
    for ours, (wide, single, sizes) in zip(_tensors(result), triples, strict=True):
        _assert_same_shape(ours, wide)
        largest = torch.maximum(_largest(wide), _largest(sizes))
        allowed = 2 * _largest(single - wide) + roundings * ulp(largest, torch.float32)
        allowed = allowed + ulp(wide.abs().nan_to_num(0, 0), ours.dtype)
        is_right = ((ours - wide).abs() <= allowed) | equal_or_nan(ours, single.to(ours.dtype))
        is_right |= ~ours.isfinite() & single.isnan()  # aten may have had infinity times zero
        is_right |= ours.isfinite() & single.isfinite() & ~wide.isfinite()  # a tap of weight 0
        _assert_all("are too far from float64's", is_right)


nearest = nearest_exact = pad = max_pool = adaptive_max_pool = depthwise_convolution = exact
interpolate = avg_pool = adaptive_avg_pool = sample = cudnn_sample = accurate
interpolate_backward = avg_pool_backward = adaptive_avg_pool_backward = accurate
pad_backward = max_pool_backward = adaptive_max_pool_backward = accurate
sample_backward = cudnn_sample_backward = convolution_backward = accurate


def cudnn_convolution(result: Tensor, reference: Reference, *args: Any) -> None:
    """The tensor cores cut a sum short, and do not round it, each time that they add to it."""
    accurate(result, reference, *args, roundings=_ROUNDINGS + args[1][0].numel() // STEM_TAPS)


def _transposes(
    forward: str, result: Tensor, reference: Reference, grad: Tensor, *args: Any
) -> None:
    """aten's gradient rounds in its own way, and on some sizes misses the pixel that was read."""
    size, shape, *factors = args
    factors += [None] * (len(size) - len(factors))

    def transposed(values: Tensor, *_: Any) -> Tensor:
        total = values.double()
        for dim, (outputs, factor) in enumerate(zip(size, factors, strict=True), 2):
            positions = torch.arange(shape[dim], device=grad.device, dtype=torch.float32)
            read = getattr(torch.ops.aten, forward)(positions[None, None], [outputs], factor)
            zeros = total.new_zeros(*total.shape[:dim], shape[dim], *total.shape[dim + 1 :])
            total = zeros.index_add(dim, read.flatten().long(), total)
        return total.to(values.dtype)

    accurate(result, reference, grad, *args, truth=transposed)


nearest_backward = partial(_transposes, "upsample_nearest1d")
nearest_exact_backward = partial(_transposes, "_upsample_nearest_exact1d")


@contextmanager
def _atomics_allowed() -> Iterator[None]:
    """In deterministic mode, many of aten's gradients raise."""
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if is_on:
        torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        if is_on:
            torch.use_deterministic_algorithms(True, warn_only=only_warns)


def _again(reference: Reference, args: Sequence[Any], each: Reference) -> list[Tensor]:
    """On contiguous tensors, with `each` applied to those of floats."""

    def prepared(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.clone(memory_format=torch.contiguous_format)
        return each(value) if value.is_floating_point() else value

    return _tensors(reference(*map(prepared, args)))


def _sizes(values: Tensor) -> Tensor:
    return values.float().abs()


def _largest(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0, 0).max().double()


def _tensors(results: Results) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [t for t in results if t is not None]


def _assert_same_shape(ours: Tensor, theirs: Tensor) -> None:
    """Not the strides: aten may lay out its result for a view otherwise than for our copy of it."""
    if ours.shape != theirs.shape:
        raise AssertionError(f"the shape is {ours.shape}, not {theirs.shape}")


def _assert_all(fault: str, is_right: Tensor) -> None:
    if not is_right.all():
        first = tuple((~is_right).nonzero()[0].tolist())
        raise AssertionError(f"{int((~is_right).sum())} results {fault}, first at {first}")
