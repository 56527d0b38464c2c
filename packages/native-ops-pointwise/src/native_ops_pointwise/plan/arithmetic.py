"""Sums, products, quotients, negation and activations."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from native_core.kit.axes import dense_strides
from native_core.kit.plan import Allocate, Context, Decline, Plan, View
from native_ops_pointwise.plan.launches import (
    EXACT,
    MISMATCH,
    elementwise,
    new_result,
    unsupported,
)
from native_ops_pointwise.plan.outputs import (
    broadcast_shape,
    common_dtype,
    elementwise_strides,
)
from native_ops_pointwise.spec import (
    Recipe,
)


def arithmetic(at: Context, a: View, b: Any, *, alpha: Any = 1) -> Plan | Decline:
    if at.op.startswith("mul") and isinstance(b, float | int) and not isinstance(b, bool):
        return _scale(at, a, b)
    if reason := unsupported([a, b]):
        return reason
    limit = 3e38 if isinstance(alpha, float) else EXACT
    if isinstance(alpha, bool | complex) or not (alpha <= limit and alpha >= -limit):
        return Decline("alpha is not a number that float32 can hold")
    shape, in_place = broadcast_shape(a, b), at.op.endswith("_")
    if shape is None or (in_place and shape != a.shape):
        return MISMATCH
    name, common = at.op.rstrip("_"), common_dtype(a, b)
    kind = "add" if name == "sub" else name
    recipe = Recipe(kind, (a.dtype, b.dtype), common, a.dtype if in_place else common)
    target = a if in_place else Allocate(shape, common, elementwise_strides([a, b], shape))
    # An integer 0 is negated before it becomes a float, and so has no sign.
    return elementwise(at, recipe, [a, b], target, (alpha * -1 if name == "sub" else alpha) * 1.0)


def _scale(at: Context, a: View, factor: float) -> Plan | Decline:
    if reason := unsupported([a]):
        return reason
    if isinstance(factor, int) and not -EXACT <= factor <= EXACT:
        return Decline("the factor would be rounded twice")
    strides = dense_strides(a.shape, a.strides)
    target = a if at.op.endswith("_") else Allocate(a.shape, a.dtype, strides)
    return elementwise(at, Recipe("mul", (a.dtype,), a.dtype, a.dtype), [a], target, factor * 1.0)


def negate(at: Context, x: View) -> Plan | Decline:
    return unsupported([x]) or new_result(
        at, Recipe("mul", (x.dtype,), x.dtype, x.dtype), [x], -1.0
    )


def activate(at: Context, *views: View, approximate: str = "none") -> Plan | Decline:
    """A gradient gets the incoming one, and then the input."""
    if reason := unsupported(views):
        return reason
    if approximate not in ("none", "tanh"):
        return Decline("there is no such approximation")
    if "gelu" in at.op and approximate == "none" and not shares_our_erf():
        return Decline("this build of torch has another erf than our kernels, and so other bits")
    kind, dtype = "tanh_" * (approximate == "tanh") + at.op, views[0].dtype
    return new_result(at, Recipe(kind, tuple(view.dtype for view in views), dtype, dtype), views)


def shares_our_erf() -> bool:
    """CuTeDSL's `erf` is that of CUDA 13.2. Up to CUDA 13.0 it is another polynomial."""
    import torch  # which the compiler's own process does without

    return Version(torch.version.cuda or "0") >= Version("13.2")
