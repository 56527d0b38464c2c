"""`index_add`, `scatter_add`, `scatter_reduce`, `scatter`, `index_copy` and `x[i] = values`.

Each has an in-place form. The others copy `x` first, into a contiguous result.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from native_core.kit.axes import is_run
from native_core.kit.dtypes import FLOATS
from native_core.kit.plan import (
    ALIGNMENT,
    Allocate,
    Context,
    Copy,
    Decline,
    Output,
    Plan,
    View,
    contiguous_strides,
)
from native_core.kit.steps import Source, Steps
from native_ops_index import worth
from native_ops_index.plan.indexing import (
    UNSUITED,
    Indexing,
    broadcast_strides,
    by_elements,
    by_slices,
    by_subscripts,
    overlaps_itself,
)
from native_ops_index.plan.moves import Move, move_pieces, move_staged
from native_ops_index.plan.sums import Scatter, add_sorted, add_tally
from native_ops_index.spec import Kind

_REDUCTIONS: dict[str, Kind] = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}
_LARGEST_HALF = 65504
_OVERLAP = Decline("the target's elements may share memory")


def index_add(
    at: Context, x: View, dim: int, index: View, source: View, *, alpha: float = 1
) -> Plan | Decline:
    is_float = x.dtype in FLOATS and isinstance(alpha, int | float)
    if not (-_LARGEST_HALF <= alpha <= _LARGEST_HALF if is_float else alpha == 1):
        return Decline("this `alpha` is not supported")
    indexing = by_slices(_target(at, x), dim, index)
    if indexing is None or source.shape != indexing.shape:
        return UNSUITED
    return _scatter(at, x, indexing, source, "sum", scale=alpha * 1.0 if is_float else 1.0)


def index_copy(at: Context, x: View, dim: int, index: View, source: View) -> Plan | Decline:
    indexing = by_slices(_target(at, x), dim, index)
    if indexing is None or source.shape != indexing.shape or index.dtype != "int64":
        return UNSUITED
    return _scatter(at, x, indexing, source, "last")


def scatter_add(at: Context, x: View, dim: int, index: View, source: View) -> Plan | Decline:
    return _by_elements(at, x, dim, index, source, "sum")


def scatter_reduce(
    at: Context,
    x: View,
    dim: int,
    index: View,
    source: View,
    reduce: str,
    *,
    include_self: bool = True,
) -> Plan | Decline:
    if reduce not in _REDUCTIONS:
        return Decline(f"`{reduce}` is not supported")
    return _by_elements(at, x, dim, index, source, _REDUCTIONS[reduce], include_self)


def scatter(at: Context, x: View, dim: int, index: View, source: View | float) -> Plan | Decline:
    if isinstance(source, View):
        return _by_elements(at, x, dim, index, source, "last")
    return _fill(at, x, by_elements(_target(at, x), dim, index), source)


def index_put(
    at: Context,
    x: View,
    indices: Sequence[View | None],
    values: View,
    accumulate: bool,
    unsafe: bool,
) -> Plan | Decline:
    indexing = by_subscripts(x, indices)
    if indexing is None or (strides := broadcast_strides(values, indexing.shape)) is None:
        return UNSUITED
    expanded = values._replace(shape=indexing.shape, strides=strides)
    return _scatter(at, x, indexing, expanded, "sum" if accumulate else "last")


def _by_elements(
    at: Context, x: View, dim: int, index: View, source: View, kind: Kind, include_self: bool = True
) -> Plan | Decline:
    indexing = by_elements(_target(at, x), dim, index)
    if indexing is None or len(source.shape) != len(index.shape):
        return UNSUITED
    if any(wanted > size for wanted, size in zip(index.shape, source.shape, strict=True)):
        return UNSUITED
    return _scatter(at, x, indexing, source, kind, include_self)


def _is_in_place(at: Context) -> bool:
    return at.op.endswith("_")


def _target(at: Context, x: View) -> View:
    """The layout of the tensor that is written."""
    if _is_in_place(at):
        return x
    return x._replace(strides=contiguous_strides(x.shape), align=ALIGNMENT)


def _table(at: Context, x: View) -> Source:
    target = _target(at, x)
    return Source(x if _is_in_place(at) else Output(0), target.strides, target.align)


def _scatter(
    at: Context,
    x: View,
    indexing: Indexing,
    values: View,
    kind: Kind,
    include_self: bool = True,
    scale: float = 1.0,
) -> Plan | Decline:
    is_wanted = at.force or worth.is_slow_in_aten(at, kind)
    if not is_wanted and indexing.numel < worth.FEWEST_MOVED:
        return worth.SMALL
    if values.dtype != x.dtype:
        return UNSUITED
    if overlaps_itself(_target(at, x)):
        return _OVERLAP
    table, dense = _table(at, x), Source(values, values.strides, values.align)
    if kind == "last" and not at.deterministic:
        return _write(at, x, Move(indexing, x.dtype, table, dense, True))
    if at.deterministic and kind not in ("amax", "amin"):
        indexing = indexing._replace(wraps=True)  # aten then calls `index_put`, which allows that

    job = Scatter(indexing, kind, x.dtype, table, dense, include_self, scale)
    is_sorted = kind == "last" or x.dtype in FLOATS
    if not (is_sorted or (kind == "sum" and include_self and x.dtype in ("int32", "int64"))):
        return Decline(f"this reduction of {x.dtype} is not supported")
    no_gain = worth.no_gain_from_sorting if is_sorted else worth.no_gain_from_tally
    if not is_wanted and (reason := no_gain(at, job)):
        return reason
    steps = Steps(at.device)
    if not _is_in_place(at):
        steps.launches.append(Copy(table.reference, x))
    return (add_sorted if is_sorted else add_tally)(steps, job) or _plan(at, x, steps)


def _write(at: Context, x: View, move: Move, fill: Sequence[int] = ()) -> Plan | Decline:
    """Plain writes in no fixed order. Rows that pass through shared memory are copied that way."""
    steps, (index, *_) = Steps(at.device), move.indexing.indices
    rows = math.prod(n for n, step in zip(*move.indexing[:2], strict=True) if step != 0)
    covers_x = is_run(x.shape, x.strides) and rows * index.size == x.numel
    source = Source(x, x.strides, x.align) if covers_x and not _is_in_place(at) else None
    staged = move_staged(move, at.device, source, fill)
    if fill and not staged:
        return worth.AS_QUICK
    if isinstance(launch := staged or move_pieces(move), Decline):
        return launch
    if not at.force and (reason := worth.no_gain_from_move(move, launch.spec)):
        return reason
    if not _is_in_place(at) and not (staged and source):
        steps.launches.append(Copy(move.table.reference, x))
    steps.launches.append(launch)
    steps.names.append("staged" if staged else "pieces")
    return _plan(at, x, steps)


def _fill(at: Context, x: View, indexing: Indexing | None, value: float) -> Plan | Decline:
    """One number at every index, as in making a mask."""
    if indexing is None:
        return UNSUITED
    if not at.force and indexing.numel < worth.FEWEST_MOVED:
        return worth.SMALL
    # The value's bits are worked out here, so the gate needs a recording for each.
    exact = (0, 1, math.inf, -math.inf) if x.dtype in FLOATS else (0, 1)
    if isinstance(value, complex) or value not in exact:
        return Decline("only 0, 1 and infinities are written as numbers")
    if overlaps_itself(_target(at, x)):
        return _OVERLAP
    nothing = Source(x, [0] * len(indexing.shape))
    move = Move(indexing, x.dtype, _table(at, x), nothing, True)
    return _write(at, x, move, _words_of(float(value), x.dtype))


def _words_of(value: float, dtype: str) -> tuple[int, ...]:
    if dtype == "bfloat16":
        content = struct.pack("f", value)[2:]
    elif dtype in FLOATS:
        content = struct.pack({"float16": "e", "float32": "f", "float64": "d"}[dtype], value)
    else:
        content = struct.pack("q", int(value))
    return struct.unpack("ii", content.ljust(8, b"\0"))


def _plan(at: Context, x: View, steps: Steps) -> Plan:
    return steps.plan()._replace(outputs=[x if _is_in_place(at) else Allocate(x.shape, x.dtype)])
