"""NATIVE_OPS_CHECK: a gather must have aten's bits, and a sum is compared with one in float64.

aten's own sums are no reference. They change from run to run, and saturate in half types.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from native_core.kit.accuracy import assert_same_layout, bits_of, equal_or_nan, ulp
from native_ops_index.plan.bags import MAX

Reference = Callable[..., Any]
Recompute = Callable[[Callable[[Tensor], Tensor]], Tensor]
"""The call again, with a function applied to each tensor of values."""


def gather(result: Tensor, reference: Reference, *args: Any, **kwargs: Any) -> None:
    expected = reference(*args, **kwargs)
    if "out" not in kwargs:
        assert_same_layout(result, expected)
    _assert_none("differ from aten's", bits_of(result) != bits_of(expected))


index_select = index = roll = flip = gather


def index_add(
    result: Tensor,
    reference: Reference,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    **options: Any,
) -> None:
    scaled = source.double() * options.get("alpha", 1) if x.is_floating_point() else source
    _assert_accurate(result, lambda each: each(x).index_add(dim, index, each(scaled)))


def scatter_add(
    result: Tensor,
    reference: Reference,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    **_: Any,
) -> None:
    _assert_accurate(result, lambda each: each(x).scatter_add(dim, index, each(source)))


def scatter_reduce(
    result: Tensor,
    reference: Reference,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
    **_: Any,
) -> None:
    def again(each: Callable[[Tensor], Tensor]) -> Tensor:
        return each(x).scatter_reduce(dim, index, each(source), reduce, include_self=include_self)

    if reduce in ("amax", "amin"):
        return _assert_none("differ from aten's", ~equal_or_nan(result, again(torch.clone)))
    _assert_accurate(result, again)


def scatter(
    result: Tensor, reference: Reference, x: Tensor, dim: int, index: Tensor, source: Any, **_: Any
) -> None:
    if isinstance(source, Tensor):
        source = source[tuple(map(slice, index.shape))]
    else:
        source = x.new_full([], source)
    _assert_written(result, x, source, _numbered(x).gather(dim, _wrapped(index, x.shape[dim])))


def index_copy(
    result: Tensor,
    reference: Reference,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    **_: Any,
) -> None:
    _assert_written(
        result, x, source, _numbered(x).index_select(dim, _wrapped(index, x.shape[dim]))
    )


def index_put(
    result: Tensor,
    reference: Reference,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> None:
    aten = torch.ops.aten
    if accumulate:
        _assert_accurate(result, lambda each: aten.index_put(each(x), indices, each(values), True))
    else:
        _assert_written(result, x, values, aten.index(_numbered(x), indices))


def embedding_backward(result: Tensor, reference: Reference, grad: Tensor, *args: Any) -> None:
    _assert_accurate(result, lambda each: reference(each(grad), *args))


def embedding_bag(result: Sequence[Tensor], reference: Reference, x: Tensor, *args: Any) -> None:
    expected = reference(x, *args)
    for ours, theirs in zip(result, expected, strict=True):
        assert_same_layout(ours, theirs)
    bags = len(expected[0])  # aten leaves the size after the last offset unwritten
    _assert_none("are in another bag", result[1] != expected[1])
    _assert_none("have another size", result[2][:bags] != expected[2][:bags])
    again = partial(_with_floats, reference, (x, *args))
    _assert_accurate(result[0], lambda each: again(each)[0], like=expected[0])


def bag_backward(result: Tensor, reference: Reference, *args: Any) -> None:
    grad, _, _, _, largest, _, _, mode, *_ = args

    def of_maxima(each: Callable[[Tensor], Tensor]) -> Tensor:
        """aten's own raises in deterministic mode."""
        terms = each(grad).where(largest >= 0, 0)
        return terms.new_zeros(result.shape).scatter_add(0, largest.clamp(min=0), terms)

    _assert_accurate(result, of_maxima if mode == MAX else partial(_with_floats, reference, args))


def bincount(result: Tensor, reference: Reference, x: Tensor, *args: Any) -> None:
    """On the CPU, since aten's weighted count raises in deterministic mode."""
    on_cpu: list[Any] = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in (x, *args)]
    assert_same_layout(result, torch.bincount(*on_cpu))
    _assert_accurate(result.cpu(), partial(_with_floats, torch.bincount, on_cpu))


def _with_floats(function: Reference, args: Sequence[Any], each: Callable[[Tensor], Tensor]) -> Any:
    return function(
        *(each(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
    )


def _assert_accurate(result: Tensor, again: Recompute, like: Tensor | None = None) -> None:
    """Each element is within a rounding of its own, plus a few of the accumulator's on the sum of
    its terms' sizes. It may also be twice as far off as that of `like`."""
    if not result.is_floating_point():
        return _assert_none("differ from aten's", result != again(torch.clone))
    truth, magnitude = again(Tensor.double), again(lambda values: values.double().abs())
    accumulator = torch.finfo(torch.promote_types(result.dtype, torch.float32))
    # Float64 has no wider reference, so the error allowed there is mostly that of aten's sum.
    roundings = 1000 if result.dtype == torch.float64 else 4
    allowed = (
        ulp(truth.abs().nan_to_num(0, 0), result.dtype) + roundings * accumulator.eps * magnitude
    )
    if like is not None:
        allowed += 2 * (like - truth).abs().nan_to_num(0, 0)
    is_close = ((result - truth).abs() <= allowed) & truth.isfinite()
    may_overflow = magnitude.isfinite() & (magnitude > accumulator.max)  # depending on the order
    is_right = is_close | equal_or_nan(result, truth.to(result.dtype)) | may_overflow
    _assert_none("are too far from float64's", ~is_right)


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _wrapped(index: Tensor, size: int) -> Tensor:
    return index.where(index >= 0, index + size)


def _assert_written(result: Tensor, x: Tensor, values: Tensor, places: Tensor) -> None:
    """`places` has the number of the element that each value goes to. Of several values for one
    element any may win, but in deterministic mode it must be the last."""
    ours, before = bits_of(result).flatten(), bits_of(x).flatten()
    values, places = bits_of(values).expand(places.shape).flatten(), places.flatten()
    order, nobody = _numbered(places), torch.full_like(before, -1, dtype=torch.int64)
    last = nobody.scatter_reduce(0, places, order, "amax")
    winner = nobody.scatter_reduce(0, places, order.where(ours[places] == values, -1), "amax")
    is_right = winner == last if torch.are_deterministic_algorithms_enabled() else winner >= 0
    is_right = is_right.where(last >= 0, ours == before)
    _assert_none("are not what was written", ~is_right.view(x.shape))


def _assert_none(fault: str, wrong: Tensor) -> None:
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{int(wrong.sum())} results {fault}, first at {first}")
