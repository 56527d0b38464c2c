"""The overloads that we take over. This runs during `import torch`, so the rest loads later."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from native_core.plugin import Decline, register_planned_override, settings

if TYPE_CHECKING:
    from torch import Tensor

# Below these sizes in elements, aten finishes in about the time that a launch takes. It slows down
# sooner when it tracks indices or moments, and it launches several kernels for the composites.
_PLAIN, _INDEXED, _MOMENTS, _COMPOSITE = 1 << 20, 1 << 17, 1 << 16, 1 << 15
# The gate cannot replay a call with `out=`. Below this size, aten's one kernel is done in less time
# than Python takes to launch ours. `torch.multinomial` makes such a call for each sampled token.
_WITH_OUT = 1 << 24

# The other overloads, such as `sum()` and `var_mean.correction_out`, call one of these.
OPS = {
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
    "count_nonzero": (_COMPOSITE, ["dim_IntList"]),
    "logsumexp": (_COMPOSITE, ["default", "out"]),
}


def register() -> None:
    for op, (smallest, overloads) in OPS.items():
        for overload in overloads:
            has_out = overload.endswith(("out", "_max", "_min"))
            least = _WITH_OUT if has_out and smallest != _COMPOSITE else smallest
            plan, traceable = _entries(op, least)
            hooks = {"check": _check, "traceable": traceable, "replay": _replay}
            symbol = f"{op}.{overload}"
            register_planned_override("cutedsl", "aten", symbol, "CUDA", plan, _run, **hooks)


def _entries(op: str, smallest: int) -> tuple[Any, Any]:
    planner, too_small = None, Decline("too small to gain", below=smallest)

    def plan(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal planner
        if x.numel() < smallest and not settings.force:
            return too_small
        if planner is None:
            from native_ops_reductions.calls import planner_of

            planner = planner_of(op)
        return planner(x, *args, **kwargs)

    def traceable(x: Tensor, *args: Any, **kwargs: Any) -> bool:
        size = x.numel()  # comparing a symbolic size would add a guard to the user's program
        small = isinstance(size, int) and size < smallest and not settings.force
        return x.is_cuda and not x.is_complex() and not small

    return plan, traceable


def _run(plan: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return plan.run(x, kwargs)


def _replay(plan: Any) -> Any:
    return plan.replay()


def _check(result: Any, reference: Any, /, *args: Any, **kwargs: Any) -> None:
    from native_ops_reductions.check import check_override

    check_override(result, reference, *args, **kwargs)
