"""The result that top-k promises, and the check of a result against it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first k of a stable sort, on the CPU: CUDA's sort misplaces a NaN with its sign set."""
    x = x.detach().cpu()
    indices = x.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return _bits(x).gather(dim, indices).view(x.dtype), indices.contiguous()


def assert_exact(
    result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    """Raise AssertionError unless `result` is `stable_topk`, in any order if not `sorted`."""
    values, indices = result
    x = x.detach()
    if (values.dtype, indices.dtype) != (x.dtype, torch.int64):
        raise AssertionError(f"the outputs are {values.dtype} and {indices.dtype}")
    # Sorting on the device is far quicker, and is right once NaNs and zeros are canonical.
    keys = torch.where(x.isnan(), torch.nan, x + 0) if x.is_floating_point() else x
    expected = keys.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    if sorted:
        _assert_equal("indices", indices, expected)
    else:
        _assert_equal("indices", indices.sort(dim).values, expected.sort(dim).values)
    _assert_equal("values", _bits(values), _bits(x).gather(dim, indices))


def check_override(result: Any, reference: Any, /, *args: Any, **out: Tensor) -> None:
    """For NATIVE_OPS_CHECK=1. aten is no reference here, because it leaves ties open."""
    assert_exact(result, *args)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_SAME_WIDTH_INTEGER[tensor.itemsize])


def _assert_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} have shape {actual.shape}, not {expected.shape}")
    wrong = (actual != expected).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} {what} differ from a stable sort's, "
            f"first at {at}: {actual[at].item()}, not {expected[at].item()}"
        )
