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
    ops = [op for op in OPS if "batch" not in op.name]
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


# The suite wants every input left as it was, so test_batch_norm.py covers running statistics.
BATCH = "w, b, m, r = like(4, x.shape[1]).float().abs(); g = like(*x.shape); "
LAST = "x = x.movedim(-1, 1); " + BATCH + "g = torch.empty_like(x).copy_(g); "
TRAIN, EVAL = "F.batch_norm(x, None, None, w, b, True)", "F.batch_norm(x, m, r, w, b)"
GRADIENTS = "aten.native_batch_norm_backward(g, x, w, m, r, m, r, {}, 1e-5, [True] * 3)"
BATCH_SAMPLES = {
    "planes": ((6, 5, 49), "bfloat16", TRAIN, BATCH),
    "planes+cluster": ((9, 3, 8192), "float32", TRAIN, BATCH),
    "planes+split": ((8, 1, 70_000), "float32", TRAIN, BATCH),
    "pixels": ((4, 5, 7, 24), "float16", TRAIN, LAST),
    "features": ((301, 21), "bfloat16", TRAIN, BATCH),
    "eval": ((6, 5, 49), "float16", EVAL, BATCH),
    "eval pixels": ((4, 5, 7, 24), "bfloat16", EVAL, LAST),
    "instance": ((3, 5, 201), "float32", "F.instance_norm(x)", ""),
    "backward": ((6, 5, 200), "bfloat16", GRADIENTS.format(True), BATCH),
    "backward pixels": ((4, 5, 7, 24), "bfloat16", GRADIENTS.format(True), LAST),
    "backward in eval": ((6, 5, 49), "float32", GRADIENTS.format(False), BATCH),
    "cuDNN's backward": (
        (4, 5, 7, 24),
        "float16",
        "aten.cudnn_batch_norm_backward(x, g, w, None, None, m, r, 1e-5, e)",
        LAST + "e = x.new_empty(0, dtype=torch.uint8)",
    ),
    "stats": ((6, 5, 49), "float16", "torch.batch_norm_stats(x, 1e-5)", ""),
    "elemt": ((4, 5, 7, 24), "float16", "torch.batch_norm_elemt(x, w, b, m, r, 1e-5)", LAST),
    "backward_reduce": (
        (4, 5, 7, 24),
        "float32",
        "torch.batch_norm_backward_reduce(g, x, m, r, w, True, True, True)",
        LAST,
    ),
    "backward_elemt": (
        (6, 5, 49),
        "bfloat16",
        "torch.batch_norm_backward_elemt(g, x, m, r, w, b, m, n)",
        BATCH + "n = (ids(9, 3) + 200).int()",
    ),
}


class TestBatchNorm(Conformance):
    ops = [op for op in OPS if "batch" in op.name]
    samples = [
        Workload(name, shape, dtype, call, setup=setup)
        for name, (shape, dtype, call, setup) in BATCH_SAMPLES.items()
    ]
    errors = [
        Workload("", (4, 6, 8), "float32", call, setup="w = like(6).abs(); n = None")
        for call in (
            "F.batch_norm(x[:1, :, :1], n, n, w, w, True)",
            "F.instance_norm(x[..., :1])",
            "F.batch_norm(x[:0], n, n, w, w, True)",
            "F.batch_norm(x, n, n, w, w)",
            "F.batch_norm(x, w, w, w[:5], w)",
            "F.batch_norm(x, w, w, w.cpu(), w)",
            "F.batch_norm(x, w, w, w.half(), w.half())",
            "F.batch_norm(x.double(), w, w, w, w)",
            "F.batch_norm(x.long(), w, w, w, w)",
            "torch.native_batch_norm(x[:1, :, :1], w, w, w.clone(), w.clone(), True, 0.1, 1e-5)",
            "torch.native_batch_norm(x, w, w, n, n, False, 0.1, 1e-5)",
            "torch.native_batch_norm(x, w, w, n, w, True, 0.1, 1e-5)",
            "torch.cudnn_batch_norm(x, w, n, n, n, True, 0.1, 1e-5)",
            "torch.cudnn_batch_norm(x[..., ::2], w, w, n, n, True, 0.1, 1e-5)",
            "torch.cudnn_batch_norm(x.half(), w.half(), w.half(), n, n, True, 0.1, 1e-5)",
            "aten.native_batch_norm_backward(x.half(), x, w, n, n, w, w, True, 1e-5, [True] * 3)",
            "aten.native_batch_norm_backward(x[:2], x, w, n, n, w, w, True, 1e-5, [True] * 3)",
            "aten.native_batch_norm_backward(x, x, n, n, n, w, w, True, 1e-5, [True] * 3)",
            "torch.batch_norm_stats(x * 0, 0.0)",
        )
    ]
    opinfo = ["nn.functional.batch_norm", "nn.functional.instance_norm", "native_batch_norm"]
