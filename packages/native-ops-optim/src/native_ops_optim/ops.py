"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

_CLIPPING = "torch.nn.utils.clip_grad_norm_", "clipping"

# The plan, the overloads, and further names that switch the op.
_OPS = {
    "_fused_adam_": ("adam", ("default", "tensor_lr"), ("torch.optim.Adam",)),
    "_fused_adamw_": ("adam", ("default", "tensor_lr"), ("torch.optim.AdamW",)),
    "_foreach_norm": ("norms", ("Scalar",), _CLIPPING),
    "_foreach_mul_": ("scale", ("Tensor",), _CLIPPING),
}
_CHECKS = {"_fused_adam_": "adam", "_foreach_norm": "norms"}

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_optim.plan:{plan}"},
        overloads=overloads,
        dtypes=("float32", "bfloat16", "float16"),
        check=f"native_ops_optim.check:{_CHECKS.get(name, 'same_updates')}",
        variants={"cutedsl": "native_ops_optim.variants:variants"},
        long_lists=True,
        aliases=(*names, "optim", "native-ops-optim"),
    )
    for name, (plan, overloads, names) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
