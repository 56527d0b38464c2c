"""The gradients of `embedding` and `embedding_bag`: scattered sums into a table of zeros."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from native_core.kit.plan import Context, Decline, Output, Plan, View, Zero, contiguous_strides
from native_core.kit.steps import Source, Steps
from native_ops_index import worth
from native_ops_index.plan.bags import MAX, MEAN, SUM, has_one_for_each
from native_ops_index.plan.indexing import UNSUITED, Indexing, by_elements, by_subscripts
from native_ops_index.plan.sums import Bagging, Scatter, add_sorted
from native_ops_index.spec import MAX_COUNT, Kind


def embedding_backward(
    at: Context, grad: View, indices: View, rows: int, padding: int, scale_by_frequency: bool
) -> Plan | Decline:
    if not grad.shape or grad.shape[:-1] != indices.shape:
        return UNSUITED
    kind: Kind = "mean" if scale_by_frequency else "sum"
    if not (at.force or scale_by_frequency) and indices.numel < worth.FEWEST_EMBEDDED:
        return worth.SMALL
    return _sum_into_zeros(at, grad, rows, partial(_by_rows, indices), padding, kind)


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
    if scale_by_frequency:
        return Decline("`scale_grad_by_freq` is not supported")
    if mode == MAX and not weights and len(grad.shape) == 2 and largest.shape == grad.shape:
        if not (at.force or at.deterministic):  # where aten raises
            return worth.ATOMICS
        # `largest` has the row that each result came from, or -1 for an empty bag.
        return _sum_into_zeros(at, grad, rows, lambda table: by_elements(table, 0, largest), -1)
    if mode not in (SUM, MEAN):
        return UNSUITED
    if len(grad.shape) != 2 or len(bag_sizes.shape) != 1 or bag_sizes.shape[0] < grad.shape[0]:
        return UNSUITED
    is_plain = all(v.strides == (1,) and v.dtype == indices.dtype for v in (bag_numbers, bag_sizes))
    if not is_plain or bag_numbers.shape != indices.shape or grad.numel == 0:
        return UNSUITED
    if weights and (mode != SUM or not has_one_for_each(weights, indices, grad.dtype)):
        return UNSUITED
    if indices.numel < 2:  # the indices' axis, which has the stride between bags, would vanish
        return worth.SMALL
    bags = Bagging(bag_numbers, bag_sizes if mode == MEAN else None, weights)
    return _sum_into_zeros(at, grad, rows, partial(_by_rows, indices), padding, "sum", bags)


def _by_rows(indices: View, table: View) -> Indexing | None:
    indexing = by_subscripts(table, [indices])
    return indexing and indexing._replace(wraps=False)


def _sum_into_zeros(
    at: Context,
    grad: View,
    rows: int,
    index_into: Callable[[View], Indexing | None],
    padding: int,
    kind: Kind = "sum",
    bags: Bagging | None = None,
) -> Plan | Decline:
    shape = rows, grad.shape[-1]
    strides = contiguous_strides(shape)
    if not 0 < rows <= MAX_COUNT or not (indexing := index_into(View(shape, strides, grad.dtype))):
        return UNSUITED
    table, dense = Source(Output(0), strides), Source(grad, grad.strides, grad.align)
    job = Scatter(indexing, kind, grad.dtype, table, dense, False, padding=padding, bags=bags)
    steps = Steps(at.device)
    steps.launches.append(Zero(steps.output(shape, grad.dtype)))
    return add_sorted(steps, job) or steps.plan()
