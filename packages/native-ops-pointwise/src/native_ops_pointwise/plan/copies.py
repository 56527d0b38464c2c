"""`copy_` and `cat`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from native_core.kit.axes import is_run
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Allocate, Context, Decline, Output, Plan, View
from native_ops_pointwise import tiling
from native_ops_pointwise.plan.launches import (
    CONTIGUOUS,
    MISMATCH,
    copying,
    elementwise,
    name_of,
    out_of_range,
    unlisted,
    unsupported,
)
from native_ops_pointwise.plan.outputs import (
    broadcast_shape,
    cat_strides,
    promoted,
)
from native_ops_pointwise.spec import (
    MAX_INPUTS,
    MAX_PARTS,
)
from native_ops_pointwise.tiling import Operand
from native_ops_pointwise.worth import (
    has_short_rows,
    no_gain_on_fused_cat,
    no_gain_on_part,
    no_gain_on_parts,
)


def copy(at: Context, target: View, source: View, non_blocking: bool = False) -> Plan | Decline:
    if reason := unsupported([target, source]):
        return reason
    if broadcast_shape(target, source) != target.shape:
        return MISMATCH
    return elementwise(at, copying([source], target.dtype), [source], target)


def cat(at: Context, tensors: Sequence[View], dim: int = 0) -> Plan | Decline:
    if len(tensors) > MAX_PARTS:
        return Decline("there are too many tensors")
    if reason := unsupported(tensors):
        return reason
    shaped = [view for view in tensors if view.shape != (0,)]  # which fits beside any shape
    rank = len(shaped[0].shape) if shaped else 0
    if not -rank <= dim < rank:
        return Decline("the dim is out of range, or there is none")
    dim %= rank
    before, after = shaped[0].shape[:dim], shaped[0].shape[dim + 1 :]
    if any(
        (len(view.shape), view.shape[:dim], view.shape[dim + 1 :]) != (rank, before, after)
        for view in shaped
    ):
        return MISMATCH
    views = [view for view in shaped if view.shape[dim] != 0]
    starts = [0, *accumulate(view.shape[dim] for view in views)]
    shape, dtype = (*before, starts[-1], *after), promoted([v.dtype for v in tensors])
    if reason := out_of_range(at, shape):
        return reason
    strides = cat_strides(tensors, shape)
    run = strides[dim] * shape[dim] // len(views)  # what a part gives the result at a time
    if all(view.dtype == dtype and is_run(view.shape, view.strides) for view in tensors):
        if not has_short_rows(run * ITEMSIZE[dtype], len(views)):
            return CONTIGUOUS

    operands, result = [Operand(v, v.strides, v.align) for v in views], Operand(Output(0), strides)
    outputs = [Allocate(shape, dtype, strides)]
    if len(views) > 1 and (len(views) <= MAX_INPUTS or _are_alike(views, shape, dtype)):
        if fused := tiling.fused_cat(copying(views, dtype), shape, dim, starts, operands, result):
            repeats = any(stride == 0 for stride in views[0].strides)
            if not at.force and (reason := no_gain_on_fused_cat(fused.spec, run, repeats)):
                return reason
            return unlisted([fused]) or Plan(name_of([fused]), outputs, [fused])
    if not at.force and (reason := no_gain_on_parts(len(views), prod(shape))):
        return reason
    launches = []
    for view, operand, start in zip(views, operands, starts, strict=False):
        part = result._replace(start=start * strides[dim])
        axes = tiling.axes_of(view.shape, [operand, part])
        if reason := tiling.too_deep(axes):
            return reason
        launches.append(tiling.launch(copying([view], dtype), axes, [operand, part], 1.0))
        if not at.force and (reason := no_gain_on_part(launches[-1].spec, len(views), prod(shape))):
            return reason
    return unlisted(launches) or Plan(name_of(launches), outputs, launches)


def _are_alike(views: Sequence[View], shape: Sequence[int], dtype: str) -> bool:
    """Whether a `cat`'s parts could be one tensor of the result's shape, but for their starts."""
    same = all((view.dtype, view.strides) == (dtype, views[0].strides) for view in views)
    return same and not unsupported([views[0]._replace(shape=tuple(shape))])
