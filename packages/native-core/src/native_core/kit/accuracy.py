"""Parts of an op's `check`: our result beside aten's, the truth in float64, or a stable sort."""

from __future__ import annotations

import torch
from torch import Tensor


def assert_same_layout(ours: Tensor, theirs: Tensor) -> None:
    found, wanted = ((t.dtype, tuple(t.shape), t.stride()) for t in (ours, theirs))
    if found != wanted:
        raise AssertionError(f"dtype, shape and strides are {found}, not {wanted}")


def assert_same_kind(ours: Tensor, theirs: Tensor, truth: Tensor) -> None:
    """NaNs and infinities are aten's. Where aten overflows on the way, the truth is right too."""
    rounded = truth.to(ours.dtype)
    right = equal_or_nan(ours, theirs) | equal_or_nan(ours, rounded)
    right |= ours.isfinite() & truth.isfinite()
    if not right.all():
        raise AssertionError(f"{int((~right).sum())} results differ in NaN or infinity")


def ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring numbers of `dtype` near each finite, float64 `size`."""
    limits = torch.finfo(dtype)
    return limits.eps * (size.clamp(min=limits.tiny).frexp().exponent - 1).double().exp2()


def stable_order(x: Tensor, dim: int, descending: bool = False) -> Tensor:
    """The indices of a stable sort on the CPU. On a GPU, that takes canonical NaNs and zeros."""
    keys = x.detach()
    if x.is_floating_point():
        keys = torch.where(keys.isnan(), torch.nan, keys + 0)
    elif x.dtype == torch.bool:
        keys = bits_of(keys)
    return keys.sort(dim=dim, descending=descending, stable=True).indices


def assert_elements(values: Tensor, indices: Tensor, x: Tensor, dim: int, expected: Tensor) -> None:
    """`indices` are the `expected` ones along `dim`, and `values` bit copies of those elements."""
    if (values.dtype, indices.dtype) != (x.dtype, torch.int64):
        raise AssertionError(f"the outputs are {values.dtype} and {indices.dtype}")
    assert_equal("indices", indices, expected)
    assert_equal("values", bits_of(values), bits_of(x).gather(dim, indices))


def assert_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} have shape {actual.shape}, not {expected.shape}")
    wrong = (actual != expected).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} {what} differ from a stable sort's, "
            f"first at {at}: {actual[at].item()}, not {expected[at].item()}"
        )


def bits_of(tensor: Tensor) -> Tensor:
    """Any byte but zero is the same true `bool`, since `copy_` does not keep them apart."""
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return (bits != 0).char() if tensor.dtype == torch.bool else bits


def equal_or_nan(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())
