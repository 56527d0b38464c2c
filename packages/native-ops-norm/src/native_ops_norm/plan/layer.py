"""`native_layer_norm`, `_fused_rms_norm` and their backward ops."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import is_run
from native_core.kit.plan import Context, Decline, Plan, Reference, View
from native_core.kit.steps import Steps
from native_ops_norm.plan import gradients, rows
from native_ops_norm.plan.layout import lay_out, transposed
from native_ops_norm.plan.operands import Norm, dense, width_for
from native_ops_norm.spec import Recipe
from native_ops_norm.tiling import can_transpose_gradients, rows_tiling, sees_whole_rows
from native_ops_norm.worth import no_gain_on_parameters, out_of_range

Shape = tuple[int, ...]

FLOAT32_EPS = 2.0**-23


def layer(
    at: Context, x: View, shape: Shape, weight: View | None, bias: View | None, eps: float
) -> Plan | Decline:
    return _forward(at, Recipe("layer", False, x.dtype, x.dtype), x, shape, weight, bias, eps)


def rms(
    at: Context, x: View, shape: Shape, weight: View | None, eps: float | None
) -> Plan | Decline:
    recipe = Recipe("rms", False, x.dtype, x.dtype)
    return _forward(at, recipe, x, shape, weight, None, FLOAT32_EPS if eps is None else eps)


def layer_backward(
    at: Context,
    grad: View,
    x: View,
    shape: Shape,
    mean: View,
    rstd: View,
    weight: View | None,
    bias: View | None,
    mask: Sequence[bool],
) -> Plan | Decline:
    recipe = Recipe("layer", True, x.dtype, x.dtype)
    return _backward(at, recipe, grad, x, shape, mean, rstd, (weight, bias), mask)


def rms_backward(
    at: Context,
    grad: View,
    x: View,
    shape: Shape,
    rstd: View,
    weight: View | None,
    mask: Sequence[bool],
) -> Plan | Decline:
    recipe = Recipe("rms", True, x.dtype, x.dtype)
    return _backward(at, recipe, grad, x, shape, None, rstd, (weight,), mask)


def _unsupported(x: View, shape: Shape, parameters: Sequence[View | None]) -> Decline | None:
    dim = len(x.shape) - len(shape)
    if not shape or dim < 0 or x.shape[dim:] != shape:
        return Decline("the normalised shape is not the end of the input's")
    if any(view and (view.shape, view.dtype) != (shape, x.dtype) for view in parameters):
        return Decline("the weight or the bias has another shape or dtype")
    return out_of_range(prod(x.shape[:dim]), prod(shape))


def _forward(
    at: Context,
    recipe: Recipe,
    x: View,
    shape: Shape,
    weight: View | None,
    bias: View | None,
    eps: float,
) -> Plan | Decline:
    if reason := _unsupported(x, shape, (weight, bias)):
        return reason
    dim, steps = len(x.shape) - len(shape), Steps(at.device)
    result, kept = steps.output(x.shape, x.dtype), (*x.shape[:dim], *[1] * len(shape))
    mean = steps.output(kept, "float32") if recipe.kind == "layer" else None
    rstd, width = steps.output(kept, "float32"), _width(at, recipe, prod(shape), (weight, bias))
    norm = Norm(dense(steps, weight, width), dense(steps, bias, width), mean, rstd, eps)
    rows.add_rows_of(steps, recipe, [x], dim, width, result, norm)
    return steps.plan()


def _backward(
    at: Context,
    recipe: Recipe,
    grad: View,
    x: View,
    shape: Shape,
    mean: View | None,
    rstd: View,
    parameters: Sequence[View | None],
    mask: Sequence[bool],
) -> Plan | Decline:
    if reason := _unsupported(x, shape, parameters):
        return reason
    dim = len(x.shape) - len(shape)
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        return Decline("the gradient and the input differ in shape or dtype")
    for saved in filter(None, (mean, rstd)):
        fits = saved.dtype == "float32" and saved.numel == prod(x.shape[:dim])
        if not (fits and is_run(saved.shape, saved.strides)):
            return Decline("the statistics are not as the forward op gives them")
    if not any(mask) or any(w and not view for w, view in zip(mask[1:], parameters, strict=True)):
        return Decline("the mask asks for nothing, or for the gradient of an absent tensor")
    count, length = prod(x.shape[:dim]), prod(shape)
    width = _width(at, recipe, length, parameters[:1])
    gradient_width = width if width == recipe.full_width else 1
    if not (mask[0] or at.force) and (
        reason := no_gain_on_parameters(count, length, gradient_width)
    ):
        return reason

    steps = Steps(at.device)
    result: Reference | None = steps.output_if(mask[0], x.shape, x.dtype)
    totals = [steps.output_if(wanted, shape, x.dtype) for wanted in mask[1:]]
    norm = Norm(dense(steps, parameters[0], width), None, mean, rstd)
    # The two kernels round the input's gradient differently, so the mask has no say in the choice.
    is_fused = sees_whole_rows(length, gradient_width)
    if not (is_fused or any(totals)):
        rows.add_rows_of(steps, recipe, [grad, x], dim, width, result, norm)
        return steps.plan()
    transposes = result and can_transpose_gradients(recipe, gradient_width, length)
    layout = transposed([grad, x], dim, 2) if transposes else None
    layout = layout or lay_out(steps, [grad, x], dim, 1, [gradient_width, gradient_width])
    if result and not is_fused:
        tiling = rows_tiling(recipe, width, length, at.device)
        rows.add_rows(steps, recipe, layout, tiling, result, norm)
        result = None
    gradients.add_gradients(steps, recipe, layout, gradient_width, norm, result, totals)
    return steps.plan()


def _width(at: Context, recipe: Recipe, length: int, parameters: Sequence[View | None]) -> int:
    """The load width. A weight that is not aligned, as a slice of a flat parameter may be, narrows
    it for every batch alike, and changes aten's results too. The batch-invariant mode copies such a
    weight instead."""
    read_in_place = (view for view in parameters if view and is_run(view.shape, view.strides))
    aligns = [] if at.invariant else [view.align // view.itemsize for view in read_in_place]
    return width_for(recipe, length, *aligns)
