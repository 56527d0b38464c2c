"""The table of ops. `import torch` loads this module."""

from collections.abc import Sequence
from functools import cache, partial
from pkgutil import resolve_name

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
    "_safe_softmax": ("softmax:safe", (), []),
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

_CROSS_ENTROPY = "F.cross_entropy", "nn.CrossEntropyLoss"
# Our own ops. `plan/cross_entropy.py` has a function of each name, and says what it computes.
_OPTIONS = "int reduction, SymInt ignore_index, float smoothing"
_SCHEMAS = {
    "class_losses": f"(Tensor log_p, Tensor target, Tensor? weight, Tensor? sums, {_OPTIONS}, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    "logit_gradient": "(Tensor grad, Tensor log_p, Tensor target, Tensor? weight, "
    f"Tensor? weight_sum, Tensor total_weight, {_OPTIONS}) -> Tensor",
    "loss_and_gradient": "(Tensor logits, Tensor target, SymInt ignore_index, ScalarType dtype) "
    "-> (Tensor, Tensor, Tensor)",
    "scale_counted_rows_": "(Tensor(a!) gradient, Tensor factor, Tensor target, "
    "SymInt ignore_index) -> Tensor(a!)",
}
_LOSS_SHAPES = (64, 1000), (8, 21, 64), (8, 21, 65)
_VOCABULARIES = [(64, length) for length in (1000, 32000, 50257)]
_ITEMS = "x, x[:, 0].long(), None, None"
_LOSS_CALLS = {  # in the dtype of the logits, and as under autocast
    name: [
        f"torch.ops.native_ops.{name}({call.format(dtype)})" for dtype in ("x.dtype", "torch.float")
    ]
    for name, call in (
        ("class_losses", _ITEMS + ", 1, 0, 0.0, {}"),
        ("logit_gradient", "g := x.new_ones((), dtype={}), " + _ITEMS + ", g, 1, 0, 0.0"),
        ("loss_and_gradient", "x, x[:, 0].long(), 0, {}"),
        ("scale_counted_rows_", "x, x.new_ones((), dtype={}), x[:, 0].long(), 0"),
    )
}
_LOSS_PLANS = {
    "cross_entropy_loss": "losses:fused",
    "nll_loss2d_forward": "losses:pixel_losses",
    "class_losses": "losses:losses",
    "logit_gradient": "losses:logit_gradient",
    "loss_and_gradient": "mean_loss:loss_and_gradient",
    "scale_counted_rows_": "mean_loss:scale_counted_rows",
}


def _aliases(name: str) -> tuple[str, ...]:
    """A backward op is switched with its forward op, by the name of their public function."""
    stem = name.removeprefix("_fused").removeprefix("_safe").removeprefix("native")
    function = stem.lstrip("_").partition("_back")[0]
    losses = _CROSS_ENTROPY if function == "log_softmax" else ()
    family = ("softmax",) if "softmax" in name else ("norm", "norms")
    timed_as = ("strided",) if function in ("log_softmax", "layer_norm") else ()  # by `bench`
    return f"F.{function}", *losses, *family, *timed_as, "native-ops-norm"


OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_norm.plan.{plan}"},
        overloads=("default", "out") if "softmax" in name and "safe" not in name else ("default",),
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
OPS += [
    Op(
        name,
        plan={"cutedsl": f"native_ops_norm.plan.{plan}"},
        library="native_ops" if name in _SCHEMAS else "aten",
        dtypes=("float32", "bfloat16", "float16"),
        composite=name != "nll_loss2d_forward",
        has_body=name == "cross_entropy_loss",
        check=f"native_ops_norm.check:{name}",
        warm=[
            (shape, call)
            for shape in (_VOCABULARIES if plan.startswith("mean_loss") else _LOSS_SHAPES)
            for call in _LOSS_CALLS.get(name, ())
        ],
        variants={"cutedsl": "native_ops_norm.variants:loss_variants"},
        needs_gate=True,
        aliases=(
            *(("F.nll_loss", "nn.NLLLoss") if "nll" in name else ("F.log_softmax", "softmax")),
            *(*_CROSS_ENTROPY, "loss", "native-ops-norm"),
        ),
    )
    for name, plan in _LOSS_PLANS.items()
]


@cache
def _define_own_ops() -> object:
    """The result keeps them defined."""
    import torch  # which is what loads this module, and so is nearly complete

    library = torch.library.Library("native_ops", "FRAGMENT")
    for name, schema in _SCHEMAS.items():
        library.define(name + schema)
        for key in "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition":
            library.impl(name, partial(_made_of_other_ops, name), key)
    return library


def _made_of_other_ops(name: str, *arguments: object) -> object:
    return resolve_name(f"native_ops_norm.plan.cross_entropy:{name}")(*arguments)


def register() -> None:
    _define_own_ops()
    table.register(OPS)
