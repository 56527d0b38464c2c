"""Whether to take a call, and with which kernel. Pure, and free of the DSL."""

from __future__ import annotations

import math
from typing import Any

from native_core.kit.axes import Axis
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.integers import ceil_div
from native_core.kit.plan import (
    Allocate,
    Context,
    Decline,
    Launch,
    Output,
    Plan,
    Scratch,
    Trivial,
    View,
)
from native_cutedsl.device import Device
from native_ops_reductions.plan.invariant import ordered_tiling
from native_ops_reductions.plan.layout import Layout, coalesce, normalise_dims, output_shape
from native_ops_reductions.plan.recipes import choose_recipe
from native_ops_reductions.plan.sharing import SharedKernel, share
from native_ops_reductions.spec import MAX_LENGTH, MAX_LEVELS, Grid, ReductionSpec, table_of
from native_ops_reductions.tiling import Tiling, choose_tiling
from native_ops_reductions.worth import no_gain, no_gain_on_tiling

Dims = int | tuple[int, ...] | None


def norm(
    at: Context,
    x: View,
    order: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: str | None = None,
) -> Plan | Decline:
    return reduction(at, x, dim, keepdim, dtype=dtype, correction=order)


def reduction(
    at: Context,
    x: View,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: str | None = None,
    correction: Any = None,
) -> Plan | Decline:
    """Every overload takes a subset of these arguments. A norm passes its order as `correction`."""
    op, shape = at.op, x.shape
    if dim == () and op in ("any", "all", "logsumexp"):
        return Decline(f"to {op}, an empty list of dims does not mean all of them")
    if op == "aminmax" and dim is None and keepdim:
        return Decline("whether aten keeps the dims here depends on its version")
    if not isinstance(correction, int | float | None):
        return Decline("the order or correction is not a real number")
    dims = normalise_dims(dim, len(shape))
    if dims is None:
        return Decline(Trivial("a dim is out of range or repeated"))
    count = math.prod(shape[d] for d in dims)
    outputs = math.prod(size for d, size in enumerate(shape) if d not in dims)
    if count < 2 or outputs == 0:
        return Decline(Trivial("there is nothing to reduce"))

    if op in ("max", "min") and dim is not None:
        op += ".dim"
    if op == "logsumexp" and x.dtype not in FLOATS:
        dtype = at.default_dtype
    # `float(correction)` would make the gate record the plan again for each value.
    parameter = 1.0 if correction is None else correction * 1.0
    recipe = choose_recipe(op, x.dtype, dtype, parameter, count, 1 if at.invariant else outputs)
    if isinstance(recipe, Decline):
        return recipe

    ordered = at.invariant and not recipe.is_exact
    layout = coalesce(shape, x.strides, dims, indexed=ordered or recipe.idx is not None)
    if reason := too_deep(layout):
        return reason
    may_decline = not (at.force or ordered)
    if may_decline and (reason := no_gain(recipe, layout)):
        return reason
    shared = share(recipe, count)
    if ordered:
        tiling = ordered_tiling(shared.recipe, layout, x.align)
    else:
        tiling = choose_tiling(shared.recipe, layout, x.align, at.device)
    if may_decline and (reason := no_gain_on_tiling(recipe, layout, tiling, x.align)):
        return reason
    outs = [(output_shape(shape, dims, keepdim), result) for result in recipe.results]
    return assemble(x, shared, layout, tiling, outs, parameter, at.device)


def too_deep(layout: Layout) -> Decline | None:
    if max(len(layout.kept), len(layout.reduced)) > MAX_LEVELS:
        return Decline(f"the dims need more than {MAX_LEVELS} nested loops")
    return None


def assemble(
    x: View,
    shared: SharedKernel,
    layout: Layout,
    tiling: Tiling,
    outs: list[tuple[tuple[int, ...], str]],
    parameter: float,
    device: Device,
) -> Plan | Decline:
    """`outs` has the shape and dtype of each of the op's results."""
    (kept, reduced), recipe, traversal = layout, shared.recipe, tiling.traversal
    if traversal.family != "columns" and not traversal.tile:  # count the innermost axis in loads
        (size, (stride, out_stride)), width = reduced[0], traversal.width
        reduced = (Axis(size // width, (stride * width, out_stride)), *reduced[1:])
    length = math.prod(axis.size for axis in reduced)
    if length > MAX_LENGTH or layout.outputs > MAX_LENGTH:
        return Decline("too many outputs, or too many loads for one")

    is_split = tiling.is_split
    grid = Grid(
        count=layout.count,
        length=length,
        outputs=layout.outputs,
        blocks=ceil_div(layout.outputs, tiling.block_outputs),
        threads=tiling.threads,
        lane_bits=tiling.lanes.bit_length() - 1,
        splits=tiling.splits,
        block_outputs=tiling.block_outputs,
        combine_bits=tiling.combine_lanes.bit_length() - 1,
        plane=(4 if recipe.compensated else 8) * tiling.splits * layout.outputs if is_split else 0,
        flag=int(shared.flag),
    )
    spec = ReductionSpec.of(recipe, traversal, device)
    results = [Output(shared.wanted.index(r)) if r in shared.wanted else None for r in range(2)]
    sizes = table_of(grid, kept, reduced, traversal.levels, ITEMSIZE[recipe.source])
    name = traversal.family + f"+{traversal.finish}" * (is_split or traversal.finish == "cluster")
    return Plan(
        f"ordered {name}" if traversal.tile else name,
        # The one kernel that stores several results at once looks at their address first.
        outputs=[Allocate(shape, dtype, align=1) for shape, dtype in outs],
        launches=[Launch(spec, [x, *results, Scratch(0) if is_split else None, parameter, sizes])],
        scratch=[Allocate([grid.plane * (recipe.fields + 2 * recipe.compensated)], "uint8")]
        if is_split
        else [],
    )
