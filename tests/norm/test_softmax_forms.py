"""Softmax over the channels of a channels-last tensor, and attention's `_safe_softmax`."""

import pytest
import torch

from native_core.kit.conformance import Conformance
from native_core.kit.replaying import assert_same_bits, in_both
from native_core.plugin import Workload
from native_ops_norm.ops import OPS

pytestmark = pytest.mark.gpu

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class TestForms(Conformance):
    ops = [op for op in OPS if op.name in ("_safe_softmax", "_log_softmax")]
    samples = [
        Workload("safe", (30, 200), "bfloat16", "aten._safe_softmax(x, -1)"),
        Workload("last", (2, 21, 9, 10), "float32", "x.log_softmax(1)", channels_last=True),
    ]
    errors = [Workload("", (4, 6), "float32", "aten._safe_softmax(x, 2)")]
    opinfo = ["torch.ops.aten._safe_softmax.default"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [2, 3, 8, 21, 64, 150, 256, 313])
def test_channels_last(ours, dtype, channels):
    x = torch.randn(3, 11, 13, channels, device="cuda").mul(5).to(dtype).movedim(-1, 1)
    x[0, 1:, 0], x[0, :, 1], x[0, 0, 2], x[0, -1, 3] = -torch.inf, -torch.inf, torch.nan, torch.inf
    for op in torch.softmax, torch.log_softmax:
        result = ours(op, x, 1)
        assert_same_bits(in_both(lambda: op(x[1:2], 1), kernel="transposing"), result[1:2])  # noqa: B023
        if dtype == torch.float16:
            ours(op, x, 1, torch.float32)


def test_only_rows_that_are_all_masked_give_zeros(ours, route):
    data = torch.randn(max(route.rows, 3), route.length, device="cuda")
    data[0], data[1, 1:], data[2, :-1], data[2, -1] = -torch.inf, -torch.inf, -torch.inf, torch.nan
    x, dim = route.arrange(data)
    result = ours(torch.ops.aten._safe_softmax, x, dim).movedim(dim, -1)
    assert not result[0].any() and result[1, 0] == 1 and result[2].isnan().all()
    assert ours(torch.softmax, x, dim).movedim(dim, -1)[0].isnan().all()
