"""The check passes a right result and catches a wrong one. Here aten's CPU kernels give both."""

from math import nan

import pytest
import torch

from native_ops_sort import check as checks

X = torch.tensor([[2.0, 1.0, 2.0, -0.0, 0.0], [nan, 5.0, -nan, 3.0, 4.0]])


@pytest.mark.parametrize(
    "name, arguments, indices",
    [
        ("sort", (1, True), [[0, 2, 1, 3, 4], [0, 2, 1, 4, 3]]),
        ("kthvalue", (2, 1, True), [[4], [4]]),
        ("median", (1, True), [[1], [0]]),
        ("nanmedian", (1, True), [[1], [4]]),
    ],
)
def test_only_a_stable_sorts_elements_pass(name, arguments, indices):
    check, indices = getattr(checks, name), torch.tensor(indices)
    check((X.gather(1, indices), indices), None, X, *arguments)
    others = (indices + 2) % 5
    for wrong in (X.gather(1, others), others), (-X.gather(1, indices), indices):
        with pytest.raises(AssertionError, match="differ from a stable sort's"):
            check(wrong, None, X, *arguments)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
def test_quantiles_are_atens(name, interpolation):
    x, check = torch.randn(3, 4, 101), getattr(checks, name)
    x[0, 0, :5] = x[1, 1] = nan
    for arguments in (
        (0.29,),
        (torch.rand(5), 2),
        (torch.rand(()), 1, True),
        (torch.rand(2), None, True),
    ):
        right = getattr(x, name)(*arguments, interpolation=interpolation)
        check(right, None, x, *arguments, interpolation=interpolation)
        wrong = right.nextafter(right + 1).nan_to_num()
        with pytest.raises(AssertionError):
            check(wrong, None, x, *arguments, interpolation=interpolation)
