"""`kthvalue`, `median`, `quantile` and their `nan` forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import Axis, is_run, rows_innermost
from native_core.kit.integers import ceil_div
from native_core.kit.plan import Context, Decline, Launch, Plan, Reference, View, contiguous_strides
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import LEVELS, table
from native_cutedsl.sorting.layout import Lines
from native_cutedsl.sorting.spec import WARP
from native_ops_sort.plan.rounding import longest_in_float32
from native_ops_sort.spec import (
    DOWN,
    HALFWAY,
    LINEAR,
    NAN_WINS,
    NANS_ARE_SKIPPED,
    NEAREST,
    NETWORK_SIZES,
    UP,
    Goal,
    NarrowingSpec,
    NetworkSpec,
    Parts,
    PassesSpec,
    Wanted,
    ranks_in,
)
from native_ops_sort.tiling import choose_part, choose_team, team_bytes
from native_ops_sort.worth import no_gain_on_selection, unfit

_INTERPOLATIONS: dict[str, tuple[Goal, int]] = {
    "lower": ("quantile", DOWN),
    "higher": ("quantile", UP),
    "nearest": ("quantile", NEAREST),
    "midpoint": ("between", HALFWAY),
    "linear": ("between", LINEAR),
}


class Question(NamedTuple):
    goal: Goal
    wanted: Wanted
    q: View | float = 0.0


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
    return NANS_ARE_SKIPPED if at.op.startswith("nan") else NAN_WINS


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
    _add_launch(steps, x, None if dim is None else dim % rank, asked, (values, indices), places)
    return steps.plan()


def _add_launch(
    steps: Steps,
    x: View,
    dim: int | None,
    asked: Question,
    outputs: Sequence[Reference | None],
    places: Sequence[int],
) -> None:
    """`places` are the outputs' strides, with one for each of the input's dims."""
    device = steps.device
    if dim is None:
        source = steps.source(x, is_run(x.shape, x.strides))
        lines = Lines(x.dtype, Axis(x.numel, (1, 0)), ())
    else:
        lines = Lines.of(x, dim, x.strides, places)
        walks = lines.row.stride == 1 or choose_team(lines, device) is not None
        source = steps.source(x, walks and len(lines.batch) <= LEVELS, rows_innermost(x.shape, dim))
        lines = Lines.of(x, dim, source.strides, places)

    goal, wanted, q = asked
    arguments = [source.reference, *outputs, *((q, 0.0) if isinstance(q, View) else (None, q))]
    n, (rows, levels) = lines.row.size, lines.records()
    if n <= NETWORK_SIZES[-1]:
        size = next(size for size in NETWORK_SIZES if n <= size)
        sizes = table(rows, wanted, *levels)
        name, launch = "network", Launch(NetworkSpec(x.dtype, goal, size), [*arguments, sizes])
    elif team := choose_team(lines, device):
        sizes = table(lines.layout(team[0], WARP * team[1], 0, team_bytes(lines)), wanted)
        name, launch = "narrowing", Launch(NarrowingSpec(x.dtype, goal), [*arguments, sizes])
    else:
        spec, size = PassesSpec(x.dtype, goal, device.can_overlap), choose_part(lines, device)
        count = ceil_div(n, size)
        pitch = spec.passes * spec.pass_bytes + 4 * spec.last_bins * count
        scratch = steps.scratch([lines.rows * wanted.queries * ranks_in(goal) * pitch], "uint8")
        sizes = table(rows, wanted, Parts(count, size, pitch), *levels)
        name, launch = "passes", Launch(spec, [*arguments, scratch, sizes])
    steps.launches.append(launch)
    steps.names.append(name)
