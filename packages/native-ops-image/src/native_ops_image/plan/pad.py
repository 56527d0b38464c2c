"""Padding that reflects the input, or repeats its edge."""

from __future__ import annotations

from collections.abc import Sequence

from native_core.kit.plan import Context, Decline, Plan, View
from native_ops_image.plan import windows
from native_ops_image.plan.resample import backward, forward, spatial_shape
from native_ops_image.plan.windows import Dim
from native_ops_image.spec import REFLECT, REPLICATE


def pad(at: Context, x: View, padding: Sequence[int]) -> Plan | Decline:
    return forward(at, x, _dims(at, x, padding), False)


def pad_backward(at: Context, grad: View, x: View, padding: Sequence[int]) -> Plan | Decline:
    dims = _dims(at, x, padding) if x.dtype == grad.dtype else []
    return backward(at, grad, x.shape, dims, False)


def _dims(at: Context, x: View, padding: Sequence[int]) -> list[Dim | None]:
    """`padding` has a pair for each dim, from the last to the first."""
    sizes, kind = spatial_shape(at, x), REFLECT if at.op.startswith("reflection") else REPLICATE
    if len(padding) != 2 * len(sizes):
        return []
    pairs = zip(sizes, padding[-2::-2], padding[::-2], strict=True)
    return [windows.padded(kind, *numbers) for numbers in pairs]
