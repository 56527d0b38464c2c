"""The table of ops. `import torch` loads this module."""

from collections.abc import Sequence

from native_core.kit import table
from native_core.kit.table import Op

# `native-ops warm` covers the workloads, and these: classes and experts, attention weights,
# vocabularies, classes for each pixel, hidden states, and the feature maps of a UNet, of a VAE and
# of a sound wave.
_LOGITS = [(64, length) for length in (8, 10, 100, 197, 512, 4096, 4097, 32000, 50257, 151936)]
_LOGITS_AND_PIXELS = [*_LOGITS, (8, 21, 256 * 256)]
_STATES = (8192, 128), (8192, 4096)
_MAPS = (2, 320, 64, 64), (16, 1280, 8, 8), (16, 256, 14, 14), (1, 128, 512, 512), (8, 32, 31999)

_LAYER = "x, x, x.shape[1:], x.float()[:, :1].clone(), x.float()[:, :1].clone(), x[0], x[0]"
_RMS = "x, x, x.shape[1:], x.float()[:, :1].clone(), x[0]"
_GROUP = "x, x, *[x.new_empty(len(x), 32)] * 2, x.new_empty(x.shape[1]), *x.flatten(2).shape, 32"

_OPS: dict[str, tuple[str, Sequence[tuple[int, ...]], list[str]]] = {
    "_softmax": ("softmax:forward", _LOGITS, ["x.softmax(1)", "x.softmax(1, torch.float32)"]),
    "_log_softmax": (
        "softmax:forward",
        _LOGITS,
        ["x.log_softmax(1)", "x.log_softmax(1, torch.float32)"],
    ),
    "_softmax_backward_data": ("softmax:backward", _LOGITS, ["OP(x, x, 1, x.dtype)"]),
    "_log_softmax_backward_data": (
        "softmax:backward",
        _LOGITS_AND_PIXELS,
        ["OP(x, x, 1, x.dtype)"],
    ),
    "native_layer_norm": ("layer:layer", _STATES, ["F.layer_norm(x, x.shape[1:])"]),
    "native_layer_norm_backward": (
        "layer:layer_backward",
        _STATES,
        [f"OP({_LAYER}, [True] * 3)", f"OP({_LAYER}, [True, False, False])"],
    ),
    "_fused_rms_norm": ("layer:rms", _STATES, ["F.rms_norm(x, x.shape[1:])"]),
    "_fused_rms_norm_backward": (
        "layer:rms_backward",
        _STATES,
        [f"OP({_RMS}, [True, True])", f"OP({_RMS}, [True, False])"],
    ),
    "native_group_norm": ("group:forward", _MAPS, ["F.group_norm(x, 32)"]),
    "native_group_norm_backward": ("group:backward", _MAPS, [f"OP({_GROUP}, [True] * 3)"]),
}
_KEEPS = {
    "_softmax": "keeps_softmax",
    "_log_softmax": "keeps_softmax",
    "native_group_norm": "keeps_group_norm",
    "native_group_norm_backward": "keeps_group_norm",
}

# Feature maps whose channels fit a block, a cluster and neither, aligned or not, and channels-last.
_FEATURES = [
    *((batch, 8, side, side) for batch in (2, 128, 2048) for side in (35, 42, 56)),
    (4096, 256),
    (4097, 255),
]
_ONES = "x.new_ones(x.shape[1], dtype=torch.float32)"
_BATCH_CALLS = {
    "native_batch_norm": f"OP(x, None, None, {_ONES}, {_ONES}, MODE, 0.1, 1e-5)",
    "native_batch_norm_backward": f"OP(x, x, *[{_ONES}] * 5, MODE, 1e-5, [True, MODE, MODE])",
}
_MODULES = [
    "F.instance_norm",
    *(f"nn.{kind}Norm{dims}d" for kind in ("Batch", "Instance") for dims in (1, 2, 3)),
]
_BATCH_PLANS = {
    "native_batch_norm": "forward",
    "native_batch_norm_backward": "backward",
    "cudnn_batch_norm": "forward",
    "cudnn_batch_norm_backward": "cudnn_backward",
    "batch_norm_stats": "statistics",
    "batch_norm_elemt": "elementwise",
    "batch_norm_backward_reduce": "backward_sums",
    "batch_norm_backward_elemt": "backward_elementwise",
}


def _aliases(name: str) -> tuple[str, ...]:
    """A backward op is switched with its forward op, by the name of their public function."""
    function = name.removeprefix("_fused").removeprefix("native").lstrip("_").partition("_back")[0]
    losses = ("F.cross_entropy", "nn.CrossEntropyLoss") if function == "log_softmax" else ()
    family = ("softmax",) if "softmax" in name else ("norm", "norms")
    return f"F.{function}", *losses, *family, "native-ops-norm"


OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_norm.plan.{plan}"},
        overloads=("default", "out") if "softmax" in name else ("default",),
        dtypes=("float32", "bfloat16", "float16"),
        copies_from=0,  # where an `out=` tensor lies may not decide whose bits a row gets
        check=f"native_ops_norm.check:{name.lstrip('_')}",
        warm=[(shape, call.replace("OP", f"aten.{name}")) for shape in shapes for call in calls],
        variants={"cutedsl": "native_ops_norm.variants:variants"},
        invariant=True,
        needs_gate=True,
        keeps={"cutedsl": f"native_ops_norm.worth:{_KEEPS[name]}"} if name in _KEEPS else {},
        aliases=_aliases(name),
    )
    for name, (plan, shapes, calls) in _OPS.items()
]
OPS += [
    Op(
        name,
        plan={"cutedsl": f"native_ops_norm.plan.batch:{plan}"},
        dtypes=("float32", "bfloat16", "float16"),
        writes=("running_mean", "running_var") if plan == "forward" else (),
        check=f"native_ops_norm.check:{name}",
        warm=[
            (shape, _BATCH_CALLS[name].replace("OP", f"aten.{name}").replace("MODE", mode))
            for shape in _FEATURES * (name in _BATCH_CALLS)
            for mode in ("True", "False")
        ],
        variants={"cutedsl": "native_ops_norm.variants:batch_variants"},
        needs_gate=True,
        aliases=(
            *(["nn.SyncBatchNorm"] if name.startswith("batch") else _MODULES),
            *("F.batch_norm", "batchnorm", "norm", "norms", "native-ops-norm"),
        ),
    )
    for name, plan in _BATCH_PLANS.items()
]


def register() -> None:
    table.register(OPS)
