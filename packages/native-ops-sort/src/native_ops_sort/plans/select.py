"""`kthvalue`, `median`, `quantile` and their `nan` forms."""

from __future__ import annotations

from native_core.kit.plan import Context, Decline, Plan, View, contiguous_strides
from native_core.kit.steps import Steps
from native_ops_sort import spec
from native_ops_sort.plans.tiling import Question, add_selection
from native_ops_sort.plans.worth import no_gain_on_selection, unfit
from native_ops_sort.ranks import longest_in_float32
from native_ops_sort.spec import Goal, Wanted, ranks_in

_INTERPOLATIONS: dict[str, tuple[Goal, int]] = {
    "lower": ("quantile", spec.DOWN),
    "higher": ("quantile", spec.UP),
    "nearest": ("quantile", spec.NEAREST),
    "midpoint": ("between", spec.HALFWAY),
    "linear": ("between", spec.LINEAR),
}


def kthvalue(at: Context, x: View, k: int, dim: int = -1, keepdim: bool = False) -> Plan | Decline:
    if reason := unfit(x.shape, dim):
        return reason
    if not 1 <= k <= x.shape[dim]:
        return Decline("k is out of range")
    return _plan(at, x, dim, keepdim, Question("element", Wanted(k - 1)))


def median(at: Context, x: View, dim: int | None = None, keepdim: bool = False) -> Plan | Decline:
    return _plan(at, x, dim, keepdim, Question("element", Wanted(nans=_nans(at))))


def quantile(
    at: Context,
    x: View,
    q: View | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Plan | Decline:
    if interpolation not in _INTERPOLATIONS:
        return Decline("the interpolation is unknown")
    goal, way = _INTERPOLATIONS[interpolation]
    wanted = Wanted(nans=_nans(at), interpolation=way, longest_in_float32=longest_in_float32())
    if not isinstance(q, View):
        if not 0 <= q <= 1:
            return Decline("q is out of range")
    elif len(q.shape) > 1 or q.dtype != x.dtype or q.numel == 0:
        return Decline("q is not a number or a vector of the input's dtype")
    elif q.shape:
        wanted = wanted._replace(queries=q.shape[0], first=q.strides[0] * q.itemsize)
    return _plan(at, x, dim, keepdim, Question(goal, wanted, q))


def _nans(at: Context) -> int:
    return spec.NANS_ARE_SKIPPED if at.op.startswith("nan") else spec.NAN_WINS


def _plan(at: Context, x: View, dim: int | None, keepdim: bool, asked: Question) -> Plan | Decline:
    queries, rank = asked.wanted.queries, len(x.shape)
    if reason := unfit([x.numel], 0, queries) if dim is None else unfit(x.shape, dim, queries):
        return reason
    length, searches = x.numel if dim is None else x.shape[dim], queries * ranks_in(asked.goal)
    if not at.force and (reason := no_gain_on_selection(length, searches)):
        return reason
    reduced = range(rank) if dim is None else [dim % rank]
    kept = [1 if d in reduced else size for d, size in enumerate(x.shape)]
    shape = [size for d, size in enumerate(kept) if keepdim or d not in reduced]

    steps = Steps(at.device)
    if isinstance(asked.q, View) and asked.q.shape:  # its dim comes first, but is innermost
        strides = 1, *contiguous_strides([*shape, queries])[:-1]
        values = steps.output([queries, *shape], x.dtype, strides=strides, align=1)
    else:
        values = steps.output(shape, x.dtype, align=1)
    has_indices = asked.goal == "element" and dim is not None
    indices = steps.output(shape, "int64", align=1) if has_indices else None
    places = contiguous_strides([*kept, queries])[:-1]
    add_selection(steps, x, None if dim is None else dim % rank, asked, (values, indices), places)
    return steps.plan()
