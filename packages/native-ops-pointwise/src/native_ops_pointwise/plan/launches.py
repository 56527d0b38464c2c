"""From a recipe and its operands to a plan: what the ops of this package share."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import ALIGNMENT, Allocate, Context, Decline, Launch, Output, Plan, View
from native_ops_pointwise import tiling
from native_ops_pointwise.ops import DTYPES, SMALLEST_FOLLOWER
from native_ops_pointwise.plan.outputs import (
    broadcast_shape,
    broadcast_strides,
    elementwise_strides,
    may_overlap_itself,
)
from native_ops_pointwise.spec import (
    MAX_ELEMENTS,
    FlatSpec,
    Recipe,
)
from native_ops_pointwise.tiling import Operand
from native_ops_pointwise.variants import KERNELS
from native_ops_pointwise.worth import (
    no_gain,
)

EXACT = 1 << 53  # a float64 holds every integer up to here
MISMATCH = Decline("the shapes do not fit together")
CONTIGUOUS = Decline("aten is at the memory floor on contiguous operands of one dtype")


def new_result(
    at: Context, recipe: Recipe, views: Sequence[View], alpha: float = 1.0
) -> Plan | Decline:
    """For an op whose operands broadcast, and whose result is laid out as they are."""
    if (shape := broadcast_shape(*views)) is None:
        return MISMATCH
    target = Allocate(shape, recipe.result, elementwise_strides(views, shape))
    return elementwise(at, recipe, views, target, alpha)


def elementwise(
    at: Context,
    recipe: Recipe,
    views: Sequence[View],
    target: View | Allocate,
    alpha: float = 1.0,
    is_two_passes: bool = False,
) -> Plan | Decline:
    """An op that `is_two_passes` in aten gains on contiguous operands too."""
    if reason := out_of_range(at, target.shape):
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
    if (
        len({*recipe.sources, recipe.result} - {"bool"}) == 1
        and len(axes) == 1
        and not is_two_passes
    ):
        if all(stride == 1 for stride in axes[0].strides):
            return CONTIGUOUS
    if reason := tiling.too_deep(axes) or tiling.lacks_tiles(recipe, axes):
        return reason
    launch = tiling.launch(recipe, axes, operands, alpha)
    if not at.force and (reason := no_gain(launch.spec, axes)):
        return reason
    return unlisted([launch]) or Plan(name_of([launch]), [target], [launch], in_place=True)


def copying(views: Sequence[View], dtype: str) -> Recipe:
    """Without a cast, the kernels of one width serve every type."""
    sources = tuple(view.dtype for view in views)
    if set(sources) == {dtype}:
        dtype = f"int{8 * ITEMSIZE[dtype]}"
        sources = (dtype,) * len(views)
    return Recipe("copy", sources, dtype, dtype)


def unsupported(views: Sequence[Any], mask: View | None = None) -> Decline | None:
    if not all(isinstance(view, View) and view.dtype in DTYPES for view in views):
        return Decline("an operand is not a floating-point tensor")
    if mask and mask.dtype != "bool":
        return Decline("the mask is not boolean")
    for view in filter(None, [*views, mask]):
        if (
            sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
            > MAX_ELEMENTS
        ):
            return Decline("an operand spans too many elements")
    return None


def out_of_range(at: Context, shape: Sequence[int]) -> Decline | None:
    if prod(shape) > MAX_ELEMENTS:
        return Decline("the result has too many elements")
    smallest = 1 if at.force else SMALLEST_FOLLOWER
    return Decline("too small to gain") if prod(shape) < smallest else None


def unlisted(launches: Sequence[Launch]) -> Decline | None:
    if all(launch.spec in KERNELS for launch in launches):
        return None
    return Decline("we have no kernel for these dtypes in this layout")


def name_of(launches: Sequence[Launch]) -> str:
    specs = [launch.spec for launch in launches]
    names = (
        ("vectors" if spec.width > 1 else "elements") if isinstance(spec, FlatSpec) else "tiles"
        for spec in specs
    )
    return " ".join(dict.fromkeys(names))
