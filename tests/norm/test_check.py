"""The check passes a right result and catches a wrong one. Here aten's CPU kernels give both."""

from math import nan

import pytest
import torch

from native_ops_norm import check as checks

aten = torch.ops.aten
X, G = torch.randn(2, 6, 8, 40, generator=torch.Generator().manual_seed(0))
W = torch.linspace(1, 2, 40)
_, MEAN, RSTD = aten.native_layer_norm(X, [40], W, W, 1e-5)
_, GROUP_MEAN, GROUP_RSTD = aten.native_group_norm(X, None, None, 6, 8, 40, 2, 1e-5)
BATCH = X, W[:8], W[:8], None, None, True, 0.1, 1e-5
_, *SAVED = aten.native_batch_norm(*BATCH)
BATCH_BACKWARD = G, X, W[:8], None, None, *SAVED, True, 1e-5

CALLS = {
    "_softmax": (X, 2, False),
    "_log_softmax": (X, 1, False),
    "_softmax_backward_data": (G, X.softmax(2), 2, X.dtype),
    "_log_softmax_backward_data": (G, X.log_softmax(0), 0, X.dtype),
    "native_layer_norm": (X, [40], W, None, 1e-5),
    "native_layer_norm_backward": (G, X, [40], MEAN, RSTD, W, W, [True] * 3),
    "_fused_rms_norm": (X, [40], W, None),
    "native_group_norm": (X, W[:8], W[:8], 6, 8, 40, 2, 1e-5),
    "native_group_norm_backward": (G, X, GROUP_MEAN, GROUP_RSTD, W[:8], 6, 8, 40, 2, [True] * 3),
    "native_batch_norm": BATCH,
    "native_batch_norm_backward": (*BATCH_BACKWARD, [True] * 3),
}


def changed(result, change):
    result = result.clone()
    result.view(-1)[3] = change(result.view(-1)[3])
    return result


@pytest.mark.parametrize("name", CALLS)
def test_each_result_is_checked(name):
    op, check = getattr(aten, name), getattr(checks, name.lstrip("_"))
    right = op(*CALLS[name])
    check(right, op, *CALLS[name])
    results = [right] if torch.is_tensor(right) else list(right)
    for position, result in enumerate(results):
        faults = (
            changed(result, lambda v: v + 1e-4),
            changed(result, lambda v: nan),
            result.double(),
        )
        for fault in faults:
            wrong = [*results[:position], fault, *results[position + 1 :]]
            with pytest.raises(AssertionError):
                check(wrong[0] if torch.is_tensor(right) else wrong, op, *CALLS[name])


@pytest.mark.parametrize("absent", [None, torch.empty(0)])
@pytest.mark.parametrize("position", range(3))
def test_a_batch_norms_gradient_may_be_absent_only_if_unwanted(position, absent):
    op, check = aten.native_batch_norm_backward, checks.native_batch_norm_backward
    results = list(op(*BATCH_BACKWARD, [True] * 3))
    results[position] = absent
    check(results, op, *BATCH_BACKWARD, [k != position for k in range(3)])
    with pytest.raises(AssertionError, match=f"result {position} was asked for"):
        check(results, op, *BATCH_BACKWARD, [True] * 3)


def test_a_small_probability_is_held_to_its_own_size():
    x = torch.tensor([[0.0, -60.0]])
    with pytest.raises(AssertionError, match="is allowed"):
        checks.softmax(x.softmax(1) * torch.tensor([1, 1.001]), aten._softmax, x, 1, False)


def test_a_row_is_held_to_its_own_size():
    arguments = X * torch.logspace(-6, 0, 8)[:, None], X.softmax(2), 2, X.dtype
    wrong = changed(aten._softmax_backward_data(*arguments), lambda v: v + 1e-9)
    with pytest.raises(AssertionError, match="is allowed"):
        checks.softmax_backward_data(wrong, aten._softmax_backward_data, *arguments)
