import math

import pytest
import torch

from native_ops_reductions.check import check_call, check_override

X = torch.linspace(-1, 3, 4 * 6 * 50).view(4, 6, 50)


def row_sums(x):
    return x.sum(-1)


def with_first(result, value):
    result = result.clone()
    result.view(-1)[0] = value
    return result


def test_atens_result_and_the_rounded_exact_one_pass():
    check_call(row_sums, X, row_sums(X))
    check_call(row_sums, X, row_sums(X.double()).float())


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda r: r * (1 + 2e-6), "largest error"),
        (lambda r: with_first(r, math.nan), "NaN or infinity"),
        (lambda r: with_first(r, math.inf), "NaN or infinity"),
        (lambda r: r.double(), "dtype"),
        (lambda r: r[None], "shape"),
        (lambda r: r.t().contiguous().t(), "strides"),
    ],
)
def test_a_spoiled_result_fails(spoil, words):
    with pytest.raises(AssertionError, match=words):
        check_call(row_sums, X, spoil(row_sums(X)))


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_lost_nan_or_infinity_fails(special):
    with pytest.raises(AssertionError, match="NaN or infinity"):
        check_call(row_sums, with_first(X, special), row_sums(X))


def test_float32_arithmetic_on_float64_fails():
    with pytest.raises(AssertionError, match="largest error"):
        check_call(row_sums, X.double(), row_sums(X).double())


def test_a_later_index_of_a_tie_fails():
    x = torch.zeros(2, 3)
    with pytest.raises(AssertionError, match="1 results differ"):
        check_call(lambda x: x.max(1), x, (torch.zeros(2), torch.tensor([0, 1])))


def test_an_override_is_checked_with_its_out_and_dtype_arguments():
    def check(result):
        out = torch.empty(0, dtype=torch.bfloat16)
        check_override(result, torch.ops.aten.sum.IntList_out, X, [2], dtype=out.dtype, out=out)

    right = X.sum(2, dtype=torch.bfloat16)
    check(right)
    with pytest.raises(AssertionError, match="largest error"):
        check(right * 1.05)
