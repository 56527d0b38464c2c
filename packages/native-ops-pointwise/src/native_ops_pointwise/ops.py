"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

DTYPES = "float32", "bfloat16", "float16", "float64"

SMALLEST = 1 << 21
"""Elements of a result. On fewer, we would save the GPU less time than we cost the host."""
SMALLEST_FOLLOWER = SMALLEST // 16
"""Attention's keys are up to this many times smaller than its queries, and get the same ops."""

_ARITHMETIC = "add", "sub", "mul", "div"
_ACTIVATIONS = "silu", "silu_backward", "gelu", "gelu_backward"
# Each op's plan, whose module is its family too, and its overloads.
_OPS = {
    "copy_": ("copies:copy", ("default",)),
    "cat": ("copies:cat", ("default", "out")),
    **dict.fromkeys(_ARITHMETIC, ("arithmetic:arithmetic", ("Tensor", "out"))),
    **{f"{name}_": ("arithmetic:arithmetic", ("Tensor",)) for name in _ARITHMETIC},
    "neg": ("arithmetic:negate", ("default",)),
    **dict.fromkeys(_ACTIVATIONS, ("arithmetic:activate", ("default",))),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), ("masks:compare", ("Tensor",))),
    **dict.fromkeys(("masked_fill", "masked_fill_"), ("masks:fill", ("Scalar",))),
    "where": ("masks:where", ("self",)),
}

# Other public functions that reach an op, whose names switch it too.
_FUNCTIONS = {
    "copy": ("Tensor.contiguous", "Tensor.to", "torch.clone", "torch.reshape"),
    "cat": ("torch.concat", "torch.concatenate", "torch.stack"),
    "sub": ("torch.subtract",),
    "mul": ("torch.multiply",),
    "div": ("torch.divide", "torch.true_divide"),
    "neg": ("torch.negative",),
    **{name: (f"F.{name.removesuffix('_backward')}",) for name in _ACTIVATIONS},
    "lt": ("torch.less",),
    "le": ("torch.less_equal",),
    "gt": ("torch.greater",),
    "ge": ("torch.greater_equal",),
    "ne": ("torch.not_equal",),
}

# `native-ops warm` covers the workloads, and these layouts of a square: aligned, odd, of many dims,
# transposed, and beside another dtype.
_COPIES = (
    "x[:, 1:].clone()",
    "x.view(4, 8, 8, 8, 8, 8, 32).permute(0, 2, 1, 4, 3, 5, 6).contiguous()",
    "x.t().bfloat16().contiguous()",
    "x[1:].t().contiguous()",
    "x[:, 1:].t().contiguous()",
)
_OPERANDS = (
    "x, x[0]",
    "x[:, 4:], x[0, 4:]",
    "x[:, 1:], x[0, 1:]",
    "x.view(-1, 32, 2048)[..., 1:], x[:32, 1:]",
    "x.view(-1, 8, 4, 2048)[..., 1:], x[:8, None, 1:]",
    "x.view(2, -1, 8, 4, 4, 2)[:, :, :1, :, :1].clone(), x.view(2, -1, 8, 4, 4, 2)",
    "x, x[0].float()",
    "x, x.t()",
    "x, x.new_empty(2048, 2049)[:, 1:].t()",
    "x.new_empty(2049, 2049)[1:], x.new_empty(2049, 2048).t()",
)
# Four channels-last feature maps: alike, and of odd sizes.
_JOINS = (
    "torch.cat([x.view(4, 64, 64, 256).movedim(3, 1)] * 4, 1)",
    "torch.cat([x.new_empty(2, 8, 32, n).movedim(3, 1) for n in (4096, 1024, 255, 63)], 1)",
)
_SCALED = "x[:, 8:], 0.5", "x[:, 4:], 0.5", "x[:, 1:], 0.5"
_CALLS = {
    "copy_": _COPIES,
    "cat": _JOINS,
    "add": [f"torch.add({pair})" for pair in _OPERANDS],
    "mul": [f"torch.mul({pair})" for pair in (*_OPERANDS, *_SCALED)],
    "div": [f"torch.div({pair})" for pair in _OPERANDS[:3]],
    "where": [
        "torch.where(x[0] > 0, x, x)",
        "torch.where(x[0, 1:] > 0, x[:, 1:], x[0, 0])",
        "x.masked_fill(x[0] > 0, 0)",
        "x < x[0]",
    ],
    "silu_backward": ["aten.silu_backward(x[:, 8:], x[:, 8:])"],
}

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_pointwise.plan.{plan}"},
        overloads=overloads,
        dtypes=(*DTYPES, "bool") if name.startswith(("where", "masked")) else DTYPES,
        check="native_ops_pointwise.check:same_bits",
        warm=[((2048, 2048), call) for call in _CALLS.get(name, ())],
        variants={"cutedsl": "native_ops_pointwise.variants:variants"},
        screens_below=SMALLEST,
        screens_downcasts=name == "copy_",  # autocast makes many, and aten has a kernel for them
        follows_from=SMALLEST_FOLLOWER,
        takes_numbers=name in ("mul", "mul_"),
        aliases=(
            *_FUNCTIONS.get(name.rstrip("_"), ()),
            plan.partition(":")[0],
            "pointwise",
            "native-ops-pointwise",
        ),
    )
    for name, (plan, overloads) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
