"""`where`, `masked_fill`, and the comparisons that make masks."""

from __future__ import annotations

import math
from typing import Any

from native_core.kit.plan import (
    Allocate,
    Context,
    Decline,
    Plan,
    View,
    contiguous_strides,
)
from native_ops_pointwise.plan.launches import (
    EXACT,
    MISMATCH,
    elementwise,
    new_result,
    unsupported,
)
from native_ops_pointwise.plan.outputs import (
    broadcast_shape,
    elementwise_strides,
)
from native_ops_pointwise.spec import (
    IF_EQUAL,
    IF_LESS,
    NEGATED,
    Recipe,
)

# Whether the operands change places, and what is then true.
_COMPARISONS = {
    "lt": (False, IF_LESS),
    "le": (False, IF_LESS | IF_EQUAL),
    "gt": (True, IF_LESS),
    "ge": (True, IF_LESS | IF_EQUAL),
    "eq": (False, IF_EQUAL),
    "ne": (False, IF_EQUAL | NEGATED),
}
_LARGEST = {"float32": 2.0**128 - 2.0**104, "bfloat16": 2.0**128 - 2.0**120, "float16": 65504.0}


def compare(at: Context, a: View, b: View) -> Plan | Decline:
    if reason := unsupported([a, b]):
        return reason
    if (shape := broadcast_shape(a, b)) is None:
        return MISMATCH
    target = Allocate(shape, "bool", elementwise_strides([a, b], shape))
    is_swapped, bits = _COMPARISONS[at.op]
    views = [b, a] if is_swapped else [a, b]
    recipe = Recipe("compare", (views[0].dtype, views[1].dtype), a.dtype, "bool")
    return elementwise(at, recipe, views, target, float(bits))


def where(at: Context, mask: View, a: View, b: View) -> Plan | Decline:
    if reason := unsupported([a, b], mask):
        return reason
    return new_result(
        at, Recipe("where", ("bool", a.dtype, b.dtype), a.dtype, a.dtype), [mask, a, b]
    )


def fill(at: Context, x: View, mask: View, value: Any) -> Plan | Decline:
    if reason := unsupported([x], mask):
        return reason
    if not _fits(value, x.dtype):
        return Decline("the value overflows, or how aten rounds it depends on its version")
    shape, in_place = broadcast_shape(x, mask), at.op.endswith("_")
    if shape is None or (in_place and shape != x.shape):
        return MISMATCH
    target = x if in_place else Allocate(shape, x.dtype, contiguous_strides(shape))
    recipe = Recipe("where", ("bool", x.dtype), x.dtype, x.dtype)
    return elementwise(at, recipe, [mask, x], target, value * 1.0, is_two_passes=not in_place)


def _fits(value: Any, dtype: str) -> bool:
    """Torch 2.16 rounds it to a half type once, and earlier versions through float32. Those agree
    if float32 holds it exactly."""
    if isinstance(value, complex) or (isinstance(value, int) and abs(value) > EXACT):
        return False
    size = abs(value * 1.0)
    if size == 0 or size == math.inf:
        return True
    if not 2.0**-126 <= size <= _LARGEST.get(dtype, 0.0):
        return False
    scaled = size * (2.0**29 + 1)  # Veltkamp's way to keep a float64's first 24 bits
    return dtype == "float32" or bool(scaled - (scaled - size) == size)
