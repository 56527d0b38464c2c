"""The check that NATIVE_OPS_CHECK and the benchmark apply to a top-k."""

import pytest
import torch

from native_ops_topk.check import assert_exact, stable_topk


def test_the_check_agrees_with_a_stable_sort(sample, distributions):
    for name in distributions:
        for largest in (True, False):
            x = sample(name, (5, 300), torch.bfloat16)
            assert_exact(stable_topk(x, 40, -1, largest), x, 40, -1, largest)


@pytest.mark.parametrize(
    "values, indices, sorted",
    [([1.0, 0.0], [0, 2], False), ([1.0, 0.0], [0, 1], True), ([-0.0, 1.0], [1, 0], True)],
    ids=["the later tie", "another zero", "out of order"],
)
def test_the_check_rejects(values, indices, sorted):
    x, result = torch.tensor([1.0, -0.0, 0.0]), (torch.tensor(values), torch.tensor(indices))
    with pytest.raises(AssertionError, match="differ"):
        assert_exact(result, x, 2, sorted=sorted)
