"""From a call to its launches. What aten would refuse is declined, and so gets aten's error."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from native_core.kit.axes import dense_strides, is_run
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import ALIGNMENT, Allocate, Context, Decline, Launch, Output, Plan, View
from native_ops_pointwise import tiling
from native_ops_pointwise.ops import DTYPES, SMALLEST_FOLLOWER
from native_ops_pointwise.plan.outputs import (
    broadcast_shape,
    broadcast_strides,
    cat_strides,
    common_dtype,
    elementwise_strides,
    may_overlap_itself,
    promoted,
)
from native_ops_pointwise.spec import MAX_ELEMENTS, MAX_INPUTS, MAX_PARTS, FlatSpec, Recipe
from native_ops_pointwise.tiling import Operand
from native_ops_pointwise.variants import KERNELS
from native_ops_pointwise.worth import (
    no_gain,
    no_gain_on_fused_cat,
    no_gain_on_part,
    no_gain_on_parts,
)

_EXACT = 1 << 53  # a float64 holds every integer up to here
_MISMATCH = Decline("the shapes do not fit together")
_CONTIGUOUS = Decline("aten is at the memory floor on contiguous operands of one dtype")


def copy(at: Context, target: View, source: View, non_blocking: bool = False) -> Plan | Decline:
    if reason := _unsupported([target, source]):
        return reason
    if broadcast_shape(target, source) != target.shape:
        return _MISMATCH
    return _elementwise(at, _copying([source], target.dtype), [source], target)


def arithmetic(at: Context, a: View, b: Any, *, alpha: Any = 1) -> Plan | Decline:
    if at.op.startswith("mul") and isinstance(b, float | int) and not isinstance(b, bool):
        return _scale(at, a, b)
    if reason := _unsupported([a, b]):
        return reason
    limit = 3e38 if isinstance(alpha, float) else _EXACT
    if isinstance(alpha, bool | complex) or not (alpha <= limit and alpha >= -limit):
        return Decline("alpha is not a number that float32 can hold")
    shape, in_place = broadcast_shape(a, b), at.op.endswith("_")
    if shape is None or (in_place and shape != a.shape):
        return _MISMATCH
    name, common = at.op.rstrip("_"), common_dtype(a, b)
    kind: Any = "add" if name == "sub" else name
    recipe = Recipe(kind, (a.dtype, b.dtype), common, a.dtype if in_place else common)
    target = a if in_place else Allocate(shape, common, elementwise_strides(a, b, shape))
    # An integer 0 is negated before it becomes a float, and so has no sign.
    return _elementwise(at, recipe, [a, b], target, (alpha * -1 if name == "sub" else alpha) * 1.0)


def cat(at: Context, tensors: Sequence[View], dim: int = 0) -> Plan | Decline:
    if len(tensors) > MAX_PARTS:
        return Decline("there are too many tensors")
    if reason := _unsupported(tensors):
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
        return _MISMATCH
    views = [view for view in shaped if view.shape[dim] != 0]
    starts = [0, *accumulate(view.shape[dim] for view in views)]
    shape, dtype = (*before, starts[-1], *after), promoted([v.dtype for v in tensors])
    if reason := _out_of_range(at, shape):
        return reason
    if all(view.dtype == dtype and is_run(view.shape, view.strides) for view in tensors):
        return _CONTIGUOUS

    strides = cat_strides(tensors, shape)
    operands, result = [Operand(v, v.strides, v.align) for v in views], Operand(Output(0), strides)
    outputs = [Allocate(shape, dtype, strides)]
    if len(views) > 1 and (len(views) <= MAX_INPUTS or _are_alike(views, shape, dtype)):
        if fused := tiling.fused_cat(_copying(views, dtype), shape, dim, starts, operands, result):
            run = strides[dim] * shape[dim] // len(views)
            repeats = any(stride == 0 for stride in views[0].strides)
            if not at.force and (reason := no_gain_on_fused_cat(fused.spec, run, repeats)):
                return reason
            return _unlisted([fused]) or Plan(_name([fused]), outputs, [fused])
    if not at.force and (reason := no_gain_on_parts(len(views), prod(shape))):
        return reason
    launches = []
    for view, operand, start in zip(views, operands, starts, strict=False):
        part = result._replace(start=start * strides[dim])
        axes = tiling.axes_of(view.shape, [operand, part])
        if reason := tiling.too_deep(axes):
            return reason
        launches.append(tiling.launch(_copying([view], dtype), axes, [operand, part], 1.0))
        if not at.force and (reason := no_gain_on_part(launches[-1].spec, len(views), prod(shape))):
            return reason
    return _unlisted(launches) or Plan(_name(launches), outputs, launches)


def _are_alike(views: Sequence[View], shape: Sequence[int], dtype: str) -> bool:
    """Whether a `cat`'s parts could be one tensor of the result's shape, but for their starts."""
    same = all((view.dtype, view.strides) == (dtype, views[0].strides) for view in views)
    return same and not _unsupported([views[0]._replace(shape=tuple(shape))])


def _scale(at: Context, a: View, factor: float) -> Plan | Decline:
    if reason := _unsupported([a]):
        return reason
    if isinstance(factor, int) and not -_EXACT <= factor <= _EXACT:
        return Decline("the factor would be rounded twice")
    strides = dense_strides(a.shape, a.strides)
    target = a if at.op.endswith("_") else Allocate(a.shape, a.dtype, strides)
    return _elementwise(at, Recipe("mul", (a.dtype,), a.dtype, a.dtype), [a], target, factor * 1.0)


def _elementwise(
    at: Context, recipe: Recipe, views: Sequence[View], target: View | Allocate, alpha: float = 1.0
) -> Plan | Decline:
    if reason := _out_of_range(at, target.shape):
        return reason
    if "float64" in recipe.sources and ITEMSIZE[recipe.result] == 2:
        # Up to 2.15 it rounds to float32 first, and from 2.16 only once.
        return Decline("how aten rounds float64 to a half type depends on its version")
    operands = [Operand(v, broadcast_strides(v, target.shape), v.align) for v in views]
    if isinstance(target, Allocate):
        operands.append(Operand(Output(0), target.strides or (), ALIGNMENT))
    elif may_overlap_itself(target):
        return Decline("an output's elements may share memory")
    else:
        operands.append(Operand(target, target.strides, target.align))
    axes = tiling.axes_of(target.shape, operands)
    if len({*recipe.sources, recipe.result}) == 1 and len(axes) == 1:
        if all(stride == 1 for stride in axes[0].strides):
            return _CONTIGUOUS
    if reason := tiling.too_deep(axes):
        return reason
    launch = tiling.launch(recipe, axes, operands, alpha)
    if not at.force and (reason := no_gain(launch.spec, axes)):
        return reason
    return _unlisted([launch]) or Plan(_name([launch]), [target], [launch], in_place=True)


def _copying(views: Sequence[View], dtype: str) -> Recipe:
    """Without a cast, the kernels of one width serve every type."""
    sources = tuple(view.dtype for view in views)
    if set(sources) == {dtype}:
        dtype = f"int{8 * ITEMSIZE[dtype]}"
        sources = (dtype,) * len(views)
    return Recipe("copy", sources, dtype, dtype)


def _unsupported(views: Sequence[Any]) -> Decline | None:
    if not all(isinstance(view, View) and view.dtype in DTYPES for view in views):
        return Decline("an operand is not a floating-point tensor")
    for view in views:
        if (
            sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
            > MAX_ELEMENTS
        ):
            return Decline("an operand spans too many elements")
    return None


def _out_of_range(at: Context, shape: Sequence[int]) -> Decline | None:
    if prod(shape) > MAX_ELEMENTS:
        return Decline("the result has too many elements")
    smallest = 1 if at.force else SMALLEST_FOLLOWER
    return Decline("too small to gain") if prod(shape) < smallest else None


def _unlisted(launches: Sequence[Launch]) -> Decline | None:
    if all(launch.spec in KERNELS for launch in launches):
        return None
    return Decline("we have no kernel for these dtypes in this layout")


def _name(launches: Sequence[Launch]) -> str:
    specs = [launch.spec for launch in launches]
    names = (
        ("vectors" if spec.width > 1 else "elements") if isinstance(spec, FlatSpec) else "tiles"
        for spec in specs
    )
    return " ".join(dict.fromkeys(names))
