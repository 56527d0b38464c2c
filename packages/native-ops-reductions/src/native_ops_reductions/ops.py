"""The table of ops. `import torch` loads this module."""

from collections.abc import Sequence

from native_core.kit import table
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.table import Op

_PLAN = "native_ops_reductions.plan.reduction:"

# Below these sizes in elements, aten finishes in about the time that a launch takes. It slows down
# sooner when it tracks indices or moments, and it launches several kernels to count.
_PLAIN, _INDEXED, _MOMENTS, _COUNTING = 1 << 20, 1 << 17, 1 << 16, 1 << 15
# aten's `logsumexp` is many launches at any size. On fewer elements, a compile would not pay.
_LOGSUMEXP = 1 << 10

# The other overloads, such as `sum()` and `var_mean.correction_out`, call one of these.
_OVERLOADS = {
    "sum": (_PLAIN, ["dim_IntList", "IntList_out"]),
    "nansum": (_PLAIN, ["default", "out"]),
    "mean": (_PLAIN, ["dim", "out"]),
    "prod": (_PLAIN, ["default", "dim_int", "int_out"]),
    "amax": (_PLAIN, ["default", "out"]),
    "amin": (_PLAIN, ["default", "out"]),
    "aminmax": (_PLAIN, ["default", "out"]),
    "max": (_INDEXED, ["default", "unary_out", "dim", "dim_max"]),
    "min": (_INDEXED, ["default", "unary_out", "dim", "dim_min"]),
    "argmax": (_INDEXED, ["default", "out"]),
    "argmin": (_INDEXED, ["default", "out"]),
    "var": (_MOMENTS, ["correction", "correction_out"]),
    "std": (_MOMENTS, ["correction", "correction_out"]),
    "var_mean": (_MOMENTS, ["correction"]),
    "std_mean": (_MOMENTS, ["correction"]),
    "linalg_vector_norm": (_PLAIN, ["default", "out"]),
    "any": (_PLAIN, ["default", "dim", "dims", "all_out", "out", "dims_out"]),
    "all": (_PLAIN, ["default", "dim", "dims", "all_out", "out", "dims_out"]),
    "count_nonzero": (_COUNTING, ["dim_IntList"]),
    "logsumexp": (_LOGSUMEXP, ["default", "out"]),
}

_WITH_INDICES = "argmax", "argmin", "max", "min"

# The public functions that reach `linalg_vector_norm`, whose names switch it too.
_NORMS = "torch.linalg.vector_norm", "torch.linalg.norm", "torch.norm"

# `native-ops warm` covers these ops on heads, hidden states, a bias gradient, logits at three batch
# sizes, and a whole tensor.
_COMMON_OPS = "sum", "mean", "amax", "argmax", "linalg_vector_norm", "logsumexp"
_COMMON_CALLS = [
    ((1 << 17, 128), 1),
    ((4096, 4096), 1),
    ((4096, 4096), 0),
    ((1, 1 << 17), 1),
    ((32, 1 << 17), 1),
    ((64, 160_000), 1),
    ((1, 1 << 25), 1),
]
# Also the gradients of a narrow layer's bias, of a convolution's and of position embeddings, and
# pooling over patches or tokens.
_MORE_CALLS: dict[str, list[tuple[Sequence[int], object]]] = {
    "sum": [
        ((1 << 15, 512), 0),
        ((128, 768, 49), (0, 2)),
        ((8, 256, 4096), (0, 2)),
        ((128, 200, 64), 0),
    ],
    "mean": [((128, 49, 768), 1), ((32, 200, 768), 1)],
}

# These it covers on the whole of a tensor, of a batch's logits and up: sampling checks its
# probabilities so, and training its gradients.
_WHOLE_CALLS = {
    "max": "x.max()",
    "min": "x.min()",
    "aminmax": "x.aminmax()",
    "any": "x.isnan().any()",
    "all": "x.isfinite().all()",
}
_WHOLE_SIZES = 1 << 17, 1 << 22, 1 << 25


def _common_calls(name: str) -> Sequence[tuple[Sequence[int], str]]:
    if name in _COMMON_OPS:
        function = f"torch.{name.replace('linalg_', 'linalg.')}"
        calls = *_COMMON_CALLS, *_MORE_CALLS.get(name, ())
        lengths = [((16, 160_000), "x.long().sum(1)")] * (name == "sum")  # of a batch's masks
        return [*lengths, *((shape, f"{function}(x, dim={dim})") for shape, dim in calls)]
    whole = [((size,), _WHOLE_CALLS[name]) for size in _WHOLE_SIZES if name in _WHOLE_CALLS]
    if name in ("any", "all"):  # and on a mask's rows and columns
        return [*whole, *((shape, f"x.bool().{name}({dim})") for shape, dim in _COMMON_CALLS)]
    return whole


OPS = [
    Op(
        name,
        plan={"cutedsl": _PLAN + ("norm" if "norm" in name else "reduction")},
        overloads=overloads,
        dtypes=ITEMSIZE,
        smallest=smallest,
        check="native_ops_reductions.check:check_override",
        warm=_common_calls(name),
        variants={"cutedsl": "native_ops_reductions.variants:variants"},
        invariant=True,
        needs_gate=True,
        keeps={"cutedsl": "native_ops_reductions.worth:keeps"} if name in _WITH_INDICES else {},
        aliases=(*(_NORMS if "norm" in name else ()), "reductions", "native-ops-reductions"),
    )
    for name, (smallest, overloads) in _OVERLOADS.items()
]


def register() -> None:
    table.register(OPS)
