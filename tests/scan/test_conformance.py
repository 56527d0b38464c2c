"""The conformance suite, on each kernel and each op, and gradients through PyTorch's samples."""

from functools import partial

import pytest
import torch

import native_core
from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_core.torch_private.testing import opinfos
from native_ops_scan.ops import OPS

pytestmark = pytest.mark.gpu

NAMES = ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"]


class TestScans(Conformance):
    ops = OPS
    samples = [
        Workload("along", (70, 1024), "float32", "x.cumsum(1)"),
        Workload("along a chain", (3, 40_000), "bfloat16", "x.cumsum(-1)"),
        Workload("across a chain", (3001, 64), "int64", "x.cumsum(0)", high=9),
        Workload("single", (301, 13), "float32", "x.cumprod(1)"),
        Workload("logarithms", (2001, 10), "float32", "x.logcumsumexp(0)"),
        Workload("peaks", (2, 30_001), "float16", "x.cummax(1)"),
        Workload("troughs", (40, 3, 64), "int32", "x.cummin(0)"),
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "x.cumsum(2)",
            "x.cumsum(-3)",
            "x[:, :0].cumsum(1)",
            "x[:, :1].cumprod(1)",
            "x[0, 0].cumsum(0)",
            "x.cfloat().cumsum(0)",
            "x.cumsum(0, dtype=torch.bool)",
            "x.cumsum(0, dtype=torch.int32)",
            "x.cumsum(0, dtype=torch.complex64)",
            "x.cumsum_(0, dtype=torch.float64)",
            "x.bool().cumsum_(0)",
            "x[:1].expand(4, 6).cumsum_(0)",
            "torch.cumsum(x.int(), 0, out=x.int())",
            "x.int().logcumsumexp(0)",
            "x[0, 0].cummax(0)",
            "x[:0].cummin(1)",
            "x.cummax(2)",
            "torch.cummax(x, 0, out=(x.clone(), x.int()))",
        )
    ]
    opinfo = NAMES


@pytest.mark.parametrize("name", NAMES)
def test_gradients(force, name):
    def gradient(info, sample):
        result = info.op(sample.input, *sample.args, **sample.kwargs)
        values = result[0] if isinstance(result, tuple) else result
        weights = torch.arange(values.numel(), device="cuda").cos().view(values.shape)
        return torch.autograd.grad(values, sample.input, weights.to(values.dtype))

    (info,) = (info for info in opinfos() if info.name == name)
    samples = info.sample_inputs("cuda", torch.float64, requires_grad=True)
    calls = [partial(gradient, info, sample) for sample in samples]
    with native_core.disabled():
        expected = [call() for call in calls]
    assert any(record.kernel for call in calls for record in native_core.explain(call))
    for _ in range(2):  # the gate replays the second
        torch.testing.assert_close([call() for call in calls], expected)
