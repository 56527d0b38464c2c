"""`kthvalue`, `median`, `quantile` and their `nan` forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from native_core.kit.axes import Axis, is_run, rows_innermost
from native_core.kit.plan import Context, Decline, Launch, Plan, Reference, View, contiguous_strides
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import LEVELS, table
from native_cutedsl.sorting.layout import RowLayout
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
    BracketSpec,
    Mode,
    NarrowingSpec,
    NetworkSpec,
    Request,
    ranks_in,
)
from native_ops_sort.tiling import choose_bracket, choose_team, team_bytes
from native_ops_sort.worth import no_gain_on_selection, unsupported

_INTERPOLATIONS: dict[str, tuple[Mode, int]] = {
    "lower": ("quantile", DOWN),
    "higher": ("quantile", UP),
    "nearest": ("quantile", NEAREST),
    "midpoint": ("between", HALFWAY),
    "linear": ("between", LINEAR),
}


class Selection(NamedTuple):
    mode: Mode
    request: Request
    q: View | float = 0.0


def kthvalue(at: Context, x: View, k: int, dim: int = -1, keepdim: bool = False) -> Plan | Decline:
    if reason := unsupported(x.shape, dim):
        return reason
    if not 1 <= k <= x.shape[dim]:
        return Decline("k is out of range")
    return _plan(at, x, dim, keepdim, Selection("element", Request(k - 1)))


def median(at: Context, x: View, dim: int | None = None, keepdim: bool = False) -> Plan | Decline:
    return _plan(at, x, dim, keepdim, Selection("element", Request(nans=_nans(at))))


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
    mode, way = _INTERPOLATIONS[interpolation]
    request = Request(nans=_nans(at), interpolation=way, longest_in_float32=longest_in_float32())
    if not isinstance(q, View):
        if not 0 <= q <= 1:
            return Decline("q is out of range")
    elif len(q.shape) > 1 or q.dtype != x.dtype or q.numel == 0:
        return Decline("q is not a number or a vector of the input's dtype")
    elif q.shape:
        request = request._replace(queries=q.shape[0], stride=q.strides[0] * q.itemsize)
    return _plan(at, x, dim, keepdim, Selection(mode, request, q))


def _nans(at: Context) -> int:
    return NANS_ARE_SKIPPED if at.op.startswith("nan") else NAN_WINS


def _plan(
    at: Context, x: View, dim: int | None, keepdim: bool, selection: Selection
) -> Plan | Decline:
    queries, rank = selection.request.queries, len(x.shape)
    if (
        reason := unsupported([x.numel], 0, queries)
        if dim is None
        else unsupported(x.shape, dim, queries)
    ):
        return reason
    length, searches = x.numel if dim is None else x.shape[dim], queries * ranks_in(selection.mode)
    if not at.force and (reason := no_gain_on_selection(length, searches)):
        return reason
    reduced = range(rank) if dim is None else [dim % rank]
    kept = [1 if d in reduced else size for d, size in enumerate(x.shape)]
    shape = [size for d, size in enumerate(kept) if keepdim or d not in reduced]

    steps = Steps(at.device)
    if isinstance(selection.q, View) and selection.q.shape:  # its dim comes first, but is innermost
        strides = 1, *contiguous_strides([*shape, queries])[:-1]
        values = steps.output([queries, *shape], x.dtype, strides=strides, align=1)
    else:
        values = steps.output(shape, x.dtype, align=1)
    has_indices = selection.mode == "element" and dim is not None
    indices = steps.output(shape, "int64", align=1) if has_indices else None
    out_strides = contiguous_strides([*kept, queries])[:-1]
    _add_launch(
        steps, x, None if dim is None else dim % rank, selection, (values, indices), out_strides
    )
    return steps.plan()


def _add_launch(
    steps: Steps,
    x: View,
    dim: int | None,
    selection: Selection,
    outputs: Sequence[Reference | None],
    out_strides: Sequence[int],
) -> None:
    """`out_strides` are the outputs' strides, with one for each of the input's dims."""
    device = steps.device
    if dim is None:
        source = steps.source(x, is_run(x.shape, x.strides))
        layout = RowLayout(x.dtype, Axis(x.numel, (1, 0)), ())
    else:
        layout = RowLayout.of(x, dim, x.strides, out_strides)
        walks = layout.row.stride == 1 or choose_team(layout, device) is not None
        source = steps.source(
            x, walks and len(layout.batch) <= LEVELS, rows_innermost(x.shape, dim)
        )
        layout = RowLayout.of(x, dim, source.strides, out_strides)

    mode, request, q = selection
    arguments = [source.reference, *outputs, *((q, 0.0) if isinstance(q, View) else (None, q))]
    n, (rows, levels) = layout.row.size, layout.records()
    if n <= NETWORK_SIZES[-1]:
        size = next(size for size in NETWORK_SIZES if n <= size)
        sizes = table(rows, request, *levels)
        name, launch = "network", Launch(NetworkSpec(x.dtype, mode, size), [*arguments, sizes])
    elif team := choose_team(layout, device):
        sizes = table(layout.team_table(team[0], WARP * team[1], 0, team_bytes(layout)), request)
        name, launch = "narrowing", Launch(NarrowingSpec(x.dtype, mode), [*arguments, sizes])
    else:
        spec = BracketSpec(x.dtype, mode, device.can_overlap)
        grid = choose_bracket(layout, request.queries, device)
        scratch = steps.scratch([grid.rows * grid.queries * grid.stride], "uint8")
        sizes = table(rows, request, grid, *levels)
        name, launch = "bracket", Launch(spec, [*arguments, scratch, sizes])
    steps.launches.append(launch)
    steps.names.append(name)
