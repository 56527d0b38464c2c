"""The result that top-k promises, and the check of a result against it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from native_core.kit.accuracy import assert_elements, assert_equal, bits_of, stable_order


def stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first k of a stable sort, on the CPU: CUDA's sort misplaces a NaN with its sign set."""
    x = x.detach().cpu()
    indices = x.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return bits_of(x).gather(dim, indices).view(x.dtype), indices.contiguous()


def assert_exact(
    result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    """Raise AssertionError unless `result` is `stable_topk`, in any order if not `sorted`."""
    values, indices = result
    expected = stable_order(x, dim, largest).narrow(dim, 0, k)
    if not sorted:
        assert_equal("indices", indices.sort(dim).values, expected.sort(dim).values)
    assert_elements(values, indices, x, dim, expected if sorted else indices)


def check_override(result: Any, reference: Any, /, *args: Any, **out: Tensor) -> None:
    """For NATIVE_OPS_CHECK=1. aten cannot be the reference, since it breaks ties in no fixed
    way."""
    assert_exact(result, *args)
