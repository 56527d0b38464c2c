"""The gradients of `embedding` and `embedding_bag`: scattered sums into a table of zeros."""

from __future__ import annotations

from native_core.kit.plan import Context, Decline, Output, Plan, View, Zero, contiguous_strides
from native_core.kit.steps import Source, Steps
from native_ops_index import worth
from native_ops_index.plan.bags import MEAN, SUM, has_one_for_each
from native_ops_index.plan.indexing import UNSUITED, by_subscripts
from native_ops_index.plan.sums import Bags, Scatter, add_sorted
from native_ops_index.spec import MAX_COUNT, Kind


def embedding_backward(
    at: Context, grad: View, indices: View, rows: int, padding: int, scale_by_frequency: bool
) -> Plan | Decline:
    if not grad.shape or grad.shape[:-1] != indices.shape:
        return UNSUITED
    return _sum_into_zeros(
        at, grad, indices, rows, padding, "mean" if scale_by_frequency else "sum"
    )


def bag_backward(
    at: Context,
    grad: View,
    indices: View,
    bag_numbers: View,
    bag_sizes: View,
    largest: View,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    weights: View | None,
    padding: int,
) -> Plan | Decline:
    if mode not in (SUM, MEAN) or scale_by_frequency:
        return Decline("the mode `max` and `scale_grad_by_freq` are not supported")
    if len(grad.shape) != 2 or len(bag_sizes.shape) != 1 or bag_sizes.shape[0] < grad.shape[0]:
        return UNSUITED
    is_plain = all(v.strides == (1,) and v.dtype == indices.dtype for v in (bag_numbers, bag_sizes))
    if not is_plain or bag_numbers.shape != indices.shape or grad.numel == 0:
        return UNSUITED
    if weights and (mode != SUM or not has_one_for_each(weights, indices, grad.dtype)):
        return UNSUITED
    bags = Bags(bag_numbers, bag_sizes if mode == MEAN else None, weights)
    return _sum_into_zeros(at, grad, indices, rows, padding, "sum", bags)


def _sum_into_zeros(
    at: Context,
    grad: View,
    indices: View,
    rows: int,
    padding: int,
    kind: Kind,
    bags: Bags | None = None,
) -> Plan | Decline:
    shape = rows, grad.shape[-1]
    strides = contiguous_strides(shape)
    if not 0 < rows <= MAX_COUNT:
        return UNSUITED
    if (indexing := by_subscripts(View(shape, strides, grad.dtype), [indices])) is None:
        return UNSUITED
    table, dense = Source(Output(0), strides), Source(grad, grad.strides, grad.align)
    job = Scatter(
        indexing._replace(wraps=False), kind, grad.dtype, table, dense, False, 1.0, padding, bags
    )
    if not at.force and (reason := worth.no_gain_for_embedding(job)):
        return reason
    steps = Steps(at.device)
    steps.launches.append(Zero(steps.output(shape, grad.dtype)))
    return add_sorted(steps, job) or steps.plan()
