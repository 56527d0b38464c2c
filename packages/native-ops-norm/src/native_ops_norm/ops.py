"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

# `native-ops warm` covers the workloads, and these: classes and experts, attention weights,
# vocabularies, hidden states, and the feature maps of a UNet and of a VAE.
_LOGITS = [(64, length) for length in (8, 10, 100, 197, 512, 4096, 4097, 32000, 50257, 151936)]
_STATES = (8192, 128), (8192, 4096)
_MAPS = (2, 320, 64, 64), (16, 1280, 8, 8), (16, 256, 14, 14), (1, 128, 512, 512)

_LAYER = "x, x, x.shape[1:], x.float()[:, :1].clone(), x.float()[:, :1].clone(), x[0], x[0]"
_RMS = "x, x, x.shape[1:], x.float()[:, :1].clone(), x[0]"
_GROUP = "x, x, *[x.new_empty(len(x), 32)] * 2, x.new_empty(x.shape[1]), *x.flatten(2).shape, 32"

_OPS = {
    "_softmax": ("softmax:forward", _LOGITS, ["x.softmax(1)", "x.softmax(1, torch.float32)"]),
    "_log_softmax": (
        "softmax:forward",
        _LOGITS,
        ["x.log_softmax(1)", "x.log_softmax(1, torch.float32)"],
    ),
    "_softmax_backward_data": ("softmax:backward", _LOGITS, ["OP(x, x, 1, x.dtype)"]),
    "_log_softmax_backward_data": ("softmax:backward", _LOGITS, ["OP(x, x, 1, x.dtype)"]),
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
        aliases=_aliases(name),
    )
    for name, (plan, shapes, calls) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
