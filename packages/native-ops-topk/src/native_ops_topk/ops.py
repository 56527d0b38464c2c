"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

DTYPES = "float32", "bfloat16", "float16", "int32", "int16", "int8", "uint8"

OPS = [
    Op(
        "topk",
        plan={
            "cutedsl": "native_ops_topk.cuda.plan:topk",
            "flydsl": "native_ops_topk.rocm.plan:topk",
        },
        overloads=("default", "values"),
        dtypes=DTYPES,
        copies_from=1 << 18,  # on less, aten is done before the host has launched two copies
        supersedes=True,
        check="native_ops_topk.reference:check_override",
    )
]


def register() -> None:
    table.register(OPS)
