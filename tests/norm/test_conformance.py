"""The conformance suite, on each kernel and each op."""

import pytest

from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_ops_norm.ops import OPS

pytestmark = pytest.mark.gpu

LAYER = "n = x.shape[-1]; w, b = like(n), like(n); g = like(*x.shape); "
# An RMS norm's width and a group norm's groups are no sizes to torch, so they do not grow here.
RMS = "x = like(len(x), 520); w = like(520); g = like(*x.shape); "
GROUP = (
    "x = like(len(x), 12, x.shape[1]); w, b = like(2, 12); g = like(*x.shape); s = *x.shape, 4; "
)
SAVED = "m, r = like(len(x), 1).float(), like(len(x), 1).float().exp()"


def softmax_backward(op, dim, dtype="x.dtype"):
    call = f"aten._{op}_backward_data(x, y, {dim}, {dtype})"
    return {"call": call, "setup": f"y = like(*x.shape).{op}({dim})"}


class TestNorms(Conformance):
    ops = OPS
    samples = [
        Workload("rows", (301, 96), "bfloat16", "x.softmax(1)"),
        Workload("widened", (301, 49), "float16", "aten._softmax(x, 1, True)"),
        Workload("rows+cluster", (5, 20_001), "float32", "x.log_softmax(-1)"),
        Workload("rows+split", (1, 600_000), "float32", "x.softmax(-1)"),
        Workload("columns", (3, 21, 128), "float32", "x.log_softmax(1)"),
        Workload("columns+split", (9001, 6), "float16", "x.softmax(0)"),
        Workload("backward", (70, 1027), "bfloat16", **softmax_backward("softmax", 1)),
        Workload(
            "narrowed", (70, 64), "float32", **softmax_backward("log_softmax", 0, "torch.half")
        ),
        Workload("layer", (70, 768), "float16", "F.layer_norm(x, [n], w, b)", setup=LAYER),
        Workload(
            "layer backward",
            (301, 768),
            "float32",
            "aten.native_layer_norm_backward(g, x, [n], m, r, w, b, [True, False, True])",
            setup=LAYER + SAVED,
        ),
        Workload("rms", (70,), "bfloat16", "F.rms_norm(x, [520], w)", setup=RMS),
        Workload(
            "rms backward",
            (301,),
            "bfloat16",
            "aten._fused_rms_norm_backward(g, x, [520], r, w, [True, True])",
            setup=RMS + SAVED,
        ),
        Workload("group", (3, 4096), "float16", "F.group_norm(x, 4, w, b)", setup=GROUP),
        Workload(
            "group backward",
            (3, 4096),
            "float32",
            "aten.native_group_norm_backward(g, x, m, r, w, *s, [True] * 3)",
            setup=GROUP + "m, r = like(len(x), 4), like(len(x), 4).exp()",
        ),
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "x.softmax(2)",
            "x[:0].softmax(1)",
            "x[:, :0].log_softmax(1)",
            "x[:, :1].softmax(1)",
            "x[0, 0].softmax(0)",
            "x.long().softmax(1)",
            "x.double().softmax(1)",
            "aten._softmax(x, 1, True)",
            "aten._softmax(x.bfloat16(), 1, True)",
            "aten._softmax_backward_data(x, x, 1, torch.bfloat16)",
            "aten._softmax_backward_data(x, x.half(), 1, torch.float32)",
            "aten._softmax_backward_data(x, x[:1], 1, torch.float32)",
            "F.layer_norm(x, [5])",
            "F.layer_norm(x, [])",
            "F.layer_norm(x, [1, 4, 6])",
            "F.layer_norm(x[:0], [6])",
            "F.layer_norm(x, [6], x[0, :5])",
            "F.layer_norm(x, [6], x[:1])",
            "F.layer_norm(x, [6], x[0].half())",
            "F.layer_norm(x.half(), [6], x[0], x[1])",
            "F.layer_norm(x, [6], x[0].cpu())",
            "aten._fused_rms_norm(x, [5], None, None)",
            "aten._fused_rms_norm(x.half(), [6], x[0], None)",
            "aten.native_group_norm(x, None, None, 4, 6, 1, 4, 1e-5)",
            "aten.native_group_norm(x, None, None, 4, 6, 1, 0, 1e-5)",
            "aten.native_group_norm(x, None, None, 4, 6, 2, 2, 1e-5)",
            "aten.native_group_norm(x, x[0, :5], None, 4, 6, 1, 2, 1e-5)",
            "aten.native_group_norm(x.t(), None, None, 6, 4, 1, 2, 1e-5)",
            "F.group_norm(x.half(), 2, x[0], x[1])",
        )
    ]
    opinfo = [
        "softmax",
        "log_softmax",
        "native_layer_norm",
        "nn.functional.layer_norm",
        "nn.functional.rms_norm",
        "nn.functional.group_norm",
    ]
