"""The conformance suite, on each kernel and each kind of window, and gradients through PyTorch's
samples."""

from functools import partial

import pytest
import torch

import native_core
from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_core.torch_private.testing import opinfos
from native_ops_image.ops import OPS

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SMALLER = "y = like(*x.shape[:2], *(n - 2 for n in x.shape[2:]))"
MAXIMA = """
y = like(*x.shape[:2], *(2 * n for n in x.shape[2:]))
_, i = aten.max_pool2d_with_indices(y, 3, 2, 1)
"""
GRID = "p = like(len(x), 9, 11, 2) / 2"
SAMPLED = "y = like(*x.shape[:2], 3, 4); p = like(len(x), *x.shape[2:], 2) / 2"
FILTERS = "w = like(4, 1, 3, 3); b = like(4); one = [1, 1]; rest = False, [0, 0], 4, [True] * 3"
POOLS = [f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)]
FUNCTIONS = ["interpolate", "pad", "grid_sample", *POOLS, *(f"adaptive_{name}" for name in POOLS)]


def sample(name, dtype, call, setup="", shape=(2, 8, 10, 12), is_last=False):
    return Workload(name, shape, dtype, call, setup=setup, channels_last=is_last)


class TestImages(Conformance):
    ops, device = OPS, DEVICE
    samples = [
        sample("nearest", "bfloat16", "F.interpolate(x, scale_factor=2)"),
        sample("bilinear", "float16", "F.interpolate(x, 23, mode='bilinear')", is_last=True),
        sample("bicubic", "float32", "F.interpolate(x, scale_factor=1.5, mode='bicubic')"),
        sample(
            "trilinear gradient",
            "float32",
            "aten.upsample_trilinear3d_backward(x, x.shape[2:], [*x.shape[:2], 3, 2, 5], True)",
            shape=(1, 2, 6, 7, 8),
        ),
        sample("mean", "float32", "F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)"),
        sample("adaptive gradient", "float16", "aten._adaptive_avg_pool2d_backward(x, y)", SMALLER),
        sample("maximum", "bfloat16", "aten.max_pool2d_with_indices(x, 3, 2, 1)", is_last=True),
        sample(
            "gradient of maxima",
            "float32",
            "aten.max_pool2d_with_indices_backward(x, y, 3, 2, 1, 1, False, i)",
            MAXIMA,
        ),
        sample("reflect", "float32", "aten.reflection_pad2d(x, [1, 2, 3, -1])"),
        sample("edges", "bfloat16", "aten.replication_pad2d_backward(x, y, [1] * 4)", SMALLER),
        sample("points", "float32", "aten.grid_sampler_2d(x, p, 0, 2, False)", GRID, is_last=True),
        sample(
            "corners",
            "float32",
            "aten.grid_sampler_2d_backward(x, y, p, 0, 1, True, [True, True])",
            SAMPLED,
        ),
    ]
    errors = [
        sample("", "float32", call, "p = like(2, 3, 3, 2); i = x.long()", shape=(2, 4, 6, 6))
        for call in (
            "aten.upsample_nearest2d(x, [0, 5])",
            "aten.upsample_nearest2d(x[0], [5, 5])",
            "aten.upsample_bilinear2d(x[:0], [5, 5], False)",
            "aten.upsample_bilinear2d(x[:, :0], [5, 5], False)",
            "aten.upsample_bilinear2d(x, [5], False)",
            "aten.upsample_bilinear2d_backward(x, [5, 5], [2, 4, 3, 3], False)",
            "aten.upsample_bilinear2d_backward(x, [6, 6], [2, 3, 3, 3], False)",
            "aten.upsample_nearest2d_backward(x, [6, 6], [2, 4, 0, 3])",
            "F.avg_pool2d(x, 7)",
            "F.avg_pool2d(x, 0)",
            "F.avg_pool2d(x, 2, 0)",
            "F.avg_pool2d(x, 2, 2, 2)",
            "F.avg_pool2d(x, 2, divisor_override=0)",
            "F.avg_pool3d(x, 5, 1, 2)",
            "aten.avg_pool2d(x, [2, 2, 2])",
            "aten.avg_pool2d(x[0, 0], [2, 2])",
            "aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None)",
            "F.max_pool2d(x, 2, dilation=0)",
            "F.max_pool2d(x, 2, padding=-1)",
            "aten.max_pool2d_with_indices_backward(x, x, [1], [1], [0], [1], False, i[..., :5])",
            "aten.max_pool2d_with_indices_backward(x, x.half(), [1], [1], [0], [1], False, i)",
            "aten._adaptive_avg_pool2d(x, [2])",
            "aten._adaptive_avg_pool2d(x, [0, 2])",
            "aten.adaptive_max_pool2d(x[..., :0], [2, 2])",
            "aten.reflection_pad2d(x, [6, 0, 0, 0])",
            "aten.reflection_pad2d(x, [1, 1])",
            "aten.replication_pad2d(x, [-3, -3, -3, -3])",
            "aten.reflection_pad2d_backward(x, x, [1, 1, 1, 1])",
            "aten.grid_sampler_2d(x, p[:1], 0, 0, False)",
            "aten.grid_sampler_2d(x, p[..., :1], 0, 0, False)",
            "aten.grid_sampler_2d(x, p.double(), 0, 0, False)",
            "aten.grid_sampler_2d(x[..., :0], p, 0, 0, False)",
        )
    ]
    opinfo = [f"nn.functional.{name}" for name in FUNCTIONS]


class TestConvolutions(Conformance):
    ops, device = OPS, DEVICE
    samples = [
        sample(
            "depthwise",
            "bfloat16",
            "aten._conv_depthwise2d(x, w, [3, 3], b, [2, 2], [1, 1], [1, 1])",
            "w = like(x.shape[1], 1, 3, 3); b = like(len(w))",
        ),
        sample(
            "depthwise on cuDNN",
            "float16",
            "aten.cudnn_convolution(x, w, [2, 2], [1, 1], [1, 1], len(w), False, False, True)",
            "w = like(x.shape[1], 1, 5, 5)",
        ),
        sample(
            "depthwise gradients",
            "float32",
            "aten.convolution_backward(g, x, w, [len(w)], *n, False, [0], len(w), [True] * 3)",
            "w = like(x.shape[1], 1, 5, 5); g = like(*x.shape); n = [1], [2], [1]",
        ),
        sample(
            "stem's gradients",
            "float16",
            "aten.convolution_backward(g, x, w, [16], [1], [1], [1], False, [0], 1, mask)",
            "x = x[:, :3]; w = like(16, 3, 3, 3); mask = False, True, True; "
            "g = like(len(x), *x.shape[2:], 16).movedim(-1, 1)",
        ),
        *(
            sample(
                f"stem {is_last}",
                "bfloat16",
                "aten.cudnn_convolution(x, w, [3, 3], [2, 2], [1, 1], 1, False, False, True)",
                "x = x[:, :3]; w = like(72, 3, 7, 7)",
                is_last=is_last,
            )
            for is_last in (False, True)
        ),
    ]
    errors = [
        sample("", "bfloat16", call, FILTERS, shape=(2, 4, 6, 6))
        for call in (
            "aten._conv_depthwise2d(x, w[:3], [3, 3], None, one, one, one)",
            "aten._conv_depthwise2d(x, w, [3, 3], b[:3], one, one, one)",
            "aten._conv_depthwise2d(x, w, [3, 3], b.float(), one, one, one)",
            "aten._conv_depthwise2d(x, w.half(), [3, 3], None, one, one, one)",
            "aten._conv_depthwise2d(x[0], w, [3, 3], None, one, one, one)",
            "aten._conv_depthwise2d(x[:0], w, [3, 3], None, one, one, one)",
            "aten.cudnn_convolution(x, w, one, one, one, 1, False, False, True)",
            "aten.cudnn_convolution(x, x.half(), one, one, one, 1, False, False, True)",
            "aten.cudnn_convolution(x, x, [-1, 0], one, one, 1, False, False, True)",
            "aten.convolution_backward(x.half(), x, w, None, one, one, one, *rest)",
            "aten.convolution_backward(x[:1], x, w, None, one, one, one, *rest)",
            "aten.convolution_backward(x, x, w, None, [0, 0], one, one, *rest)",
            "aten.convolution_backward(x, x, w, None, one, [1, 1, 1], one, *rest)",
            "aten.convolution_backward(x, x, w[:3], None, one, one, one, *rest)",
        )
    ]
    opinfo = ["nn.functional.conv2d"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_of_pytorchs_samples(force, name):
    """Against the CPU. A pool has thousands of samples, of which some are enough."""

    def outcome(info, sample, device):
        def moved(value):
            if not torch.is_tensor(value):
                return value
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)

        x, args = torch.utils._pytree.tree_map(moved, (sample.input, sample.args))
        result, *_ = torch.utils._pytree.tree_leaves(info.op(x, *args, **sample.kwargs))
        inputs = [leaf for leaf in (x, *args) if torch.is_tensor(leaf) and leaf.requires_grad]
        weights = torch.arange(result.numel()).cos().view(result.shape).to(result)
        return [t.detach().cpu() for t in (result, *torch.autograd.grad(result, inputs, weights))]

    cases = [
        (info, sample)
        for info in opinfos()
        if info.name == f"nn.functional.{name}"
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True)
        if sample.input.numel() > 0
    ]
    cases = cases[:: len(cases) // 150 * 2 + 1]
    expected = [outcome(*case, "cpu") for case in cases]
    calls = [partial(outcome, *case, DEVICE) for case in cases]
    records = [record for call in calls for record in native_core.explain(call)]
    assert any(record.kernel and "backward" in record.op for record in records)
    for _ in range(2):  # the gate replays the second
        torch.testing.assert_close([call() for call in calls], expected, atol=1e-4, rtol=1e-4)


def test_double_backward(force):
    def second_derivative(x):
        x = x.requires_grad_()
        y = torch.nn.functional.interpolate(x, scale_factor=3, mode="bilinear").sin()
        y = torch.nn.functional.avg_pool2d(torch.nn.functional.pad(y, [2] * 4, "reflect"), 3, 2)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x, results = torch.randn(2, 3, 5, 6), []
    records = native_core.explain(
        lambda: results.append(second_derivative(x.to(DEVICE, copy=True)))
    )
    assert sum(bool(record.kernel) for record in records if "backward" in record.op) >= 6
    torch.testing.assert_close(
        results[0].cpu(), second_derivative(x.double()).float(), atol=1e-4, rtol=1e-4
    )
