"""`_softmax`, `_log_softmax`, their backward ops, and `_safe_softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import rows_innermost
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, Copy, Decline, Plan, Trivial, View
from native_core.kit.steps import Steps
from native_ops_norm.plan import rows
from native_ops_norm.plan.columns import add_columns
from native_ops_norm.plan.layout import packed
from native_ops_norm.plan.operands import Norm, starts_on, width_for
from native_ops_norm.plan.transposing import add_transposing, suits_transposing
from native_ops_norm.spec import Recipe
from native_ops_norm.tiling import SHORT_COLUMN, rows_tiling
from native_ops_norm.worth import no_gain_on_softmax_rows, out_of_range


def forward(at: Context, x: View, dim: int, half_to_float: bool) -> Plan | Decline:
    if half_to_float and x.dtype != "float16":
        return Decline("aten widens only float16")
    return _plan(at, [x], dim, "float32" if half_to_float else x.dtype)


def safe(at: Context, x: View, dim: int, dtype: str | None) -> Plan | Decline:
    """aten makes three more passes, to put zeros in the rows that are all -inf."""
    if dtype not in (None, x.dtype):
        return Decline(Trivial("it changes the dtype"))  # its inner softmax still reaches us
    return _plan(at, [x], dim, x.dtype, is_safe=True)


def backward(at: Context, grad: View, output: View, dim: int, input_dtype: str) -> Plan | Decline:
    if (grad.shape, grad.dtype) != (output.shape, output.dtype):
        return Decline("the gradient and the output differ in shape or dtype")
    if input_dtype != grad.dtype and (grad.dtype, input_dtype) != ("float32", "float16"):
        return Decline("aten narrows only to float16")
    return _plan(at, [grad, output], dim, input_dtype)


def _plan(
    at: Context, views: Sequence[View], dim: int, dtype: str, is_safe: bool = False
) -> Plan | Decline:
    shape = views[0].shape
    if not -len(shape) <= dim < len(shape):
        return Decline(Trivial("the dim is out of range, or there is none"))
    dim %= len(shape)
    length, inner = shape[dim], prod(shape[dim + 1 :])
    count = prod(shape[:dim]) * inner
    if reason := out_of_range(count, length):
        return reason
    recipe = Recipe(
        "log_softmax" if "log" in at.op else "softmax", len(views) > 1, views[0].dtype, dtype
    )
    may_lose = inner == 1 and not (at.force or is_safe)
    if may_lose and (reason := no_gain_on_softmax_rows(recipe, length)):
        return reason

    steps, width, norm = Steps(at.device), width_for(recipe, length), Norm(is_safe=is_safe)
    if not (at.invariant or recipe.backward or is_safe) and suits_transposing(views[0], dim):
        add_transposing(steps, recipe, views[0], dim)
        return steps.plan()
    # The two kernels add in different orders, as aten's do. In the batch-invariant mode a row must
    # give the same bits along any dim, so there the length chooses between them.
    if length <= SHORT_COLUMN if at.invariant else inner > 1:
        add_columns(steps, recipe, views, dim, is_safe)
    elif inner > 1:
        _through_rows(steps, recipe, views, dim, width, norm)
    else:
        result = steps.output(shape, dtype, align=width * ITEMSIZE[dtype])
        rows.add_rows_of(steps, recipe, views, dim, width, result, norm)
    return steps.plan(in_place=True)  # a thread's block has read an element before it is written


def _through_rows(
    steps: Steps, recipe: Recipe, views: Sequence[View], dim: int, width: int, norm: Norm
) -> None:
    """Transpose the inputs, and the result back."""
    shape, length = views[0].shape, views[0].shape[dim]
    strides = rows_innermost(shape, dim)
    sources = [
        steps.source(v, v.strides == strides and starts_on(width, v), strides) for v in views
    ]
    transposed = sources[0].reference
    if isinstance(transposed, View) or recipe.result != recipe.source:
        transposed = steps.scratch(shape, recipe.result, strides)
    layout = packed(sources, views[0].numel // length, length)
    tiling = rows_tiling(recipe, width, length, steps.device)
    rows.add_rows(steps, recipe, layout, tiling, transposed, norm)
    steps.launches.append(Copy(steps.output(shape, recipe.result), transposed))
