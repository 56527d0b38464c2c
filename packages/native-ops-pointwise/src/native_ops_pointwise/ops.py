"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

DTYPES = "float32", "bfloat16", "float16", "float64"

SMALLEST = 1 << 20
"""Elements of a result. On fewer, aten's kernel ends in about the time that a launch takes."""

_ARITHMETIC = "add", "sub", "mul", "div"
_OPS = {
    "copy_": ("copy", ("default",)),
    "cat": ("cat", ("default", "out")),
    **dict.fromkeys(_ARITHMETIC, ("arithmetic", ("Tensor", "out"))),
    **{f"{name}_": ("arithmetic", ("Tensor",)) for name in _ARITHMETIC},
}

# `native-ops warm` covers the workloads, and these.
_CALLS = {
    "copy_": ["x[:, 1:].clone()", "x.t().bfloat16().contiguous()"],
    **{name: [f"x.{name}(x[0])", f"x.{name}(x.t())"] for name in _ARITHMETIC},
}

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_pointwise.plan:{plan}"},
        overloads=overloads,
        dtypes=DTYPES,
        check="native_ops_pointwise.reference:same_bits",
        warm=[((2048, 2048), call) for call in _CALLS.get(name, ())],
        screens_below=SMALLEST,
    )
    for name, (plan, overloads) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
