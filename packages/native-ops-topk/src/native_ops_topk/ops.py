"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

DTYPES = "float32", "bfloat16", "float16", "int32", "int16", "int8", "uint8"

# `native-ops warm` covers these beside the workloads, from one token or sequence to a long prompt.
_COMMON_CALLS = [
    # DeepSeek's router: the best two of each group, the best groups, and their best experts.
    ((8, 32), "x.topk(2)"),
    ((8,), "x.topk(4, sorted=False)"),
    ((256,), "x.topk(8, sorted=False)"),
    # A router with 64 experts, as in OLMoE.
    ((64,), "x.topk(8)"),
    # Beam search, over the candidates and the finished beams.
    ((12,), "x.topk(4)"),
]

OPS = [
    Op(
        "topk",
        plan={
            "cutedsl": "native_ops_topk.cuda.plan:topk",
            "flydsl": "native_ops_topk.rocm.plan:topk",
        },
        overloads=("default", "values"),
        dtypes=(*DTYPES, "int64"),  # which has no selection of its own, and is sorted
        copies_from=1 << 18,  # on less, aten is done before the host has launched two copies
        supersedes=True,
        invariant=True,
        check="native_ops_topk.check:check_override",
        warm=[
            ((rows, *row), call) for row, call in _COMMON_CALLS for rows in (1, 512, 4096, 65536)
        ],
        variants={"cutedsl": "native_ops_topk.cuda.variants:variants"},
        aliases=("native-ops-topk",),
    )
]


def register() -> None:
    table.register(OPS)
