"""`sort`, and so `argsort` and `msort`. It is always stable."""

from __future__ import annotations

from native_core.kit.axes import strides_like
from native_core.kit.plan import Context, Decline, Plan, View
from native_core.kit.steps import Steps
from native_cutedsl.sorting.plan import Results, add_sort
from native_ops_sort.worth import unsupported


def sort(
    at: Context, x: View, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Plan | Decline:
    if stable is None:
        return Decline("whether the sort is stable is not said")
    if reason := unsupported(x.shape, dim):
        return reason
    steps, strides = Steps(at.device), strides_like(x.shape, x.strides)
    values = steps.output(x.shape, x.dtype, strides=strides, align=1)
    indices = steps.output(x.shape, "int64", strides=strides, align=1)
    dim %= len(x.shape)
    add_sort(steps, x, dim, descending, x.shape[dim], Results(values, indices, strides))
    return steps.plan()
