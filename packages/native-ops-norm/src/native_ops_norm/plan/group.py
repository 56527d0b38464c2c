"""`native_group_norm` and its backward op. A row is one group of one sample."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from native_core.kit.axes import is_run
from native_core.kit.formats import is_channels_last, suggested_strides, suggests_channels_last
from native_core.kit.plan import Context, Decline, Plan, Reference, View, contiguous_strides
from native_core.kit.steps import Steps
from native_ops_norm.plan import rows
from native_ops_norm.plan.channels import Normalisation, add_channel_launches
from native_ops_norm.plan.gradients import add_totals
from native_ops_norm.plan.layout import packed
from native_ops_norm.plan.operands import Norm, dense, unsupported_mask, width_for
from native_ops_norm.spec import MAX_CHANNELS, MAX_PLANE, BatchSettings, PerChannel, Recipe
from native_ops_norm.tiling import in_waves, rows_tiling
from native_ops_norm.worth import (
    no_gain_on_group_gradient,
    no_gain_on_group_parameters,
    out_of_range,
)

KEEPS_CHANNELS_LAST = torch.__version__ >= "2.15"
"""Whether aten's results keep that layout. Earlier, such an input is an error or is copied."""


class Sizes(NamedTuple):
    samples: int
    channels: int
    area: int
    """Elements in a channel."""
    groups: int

    @property
    def length(self) -> int:
        return self.channels // self.groups * self.area


def forward(
    at: Context,
    x: View,
    weight: View | None,
    bias: View | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Plan | Decline:
    sizes = Sizes(samples, channels, area, groups)
    if reason := _unsupported(at, x, (weight, bias), sizes):
        return reason
    steps = Steps(at.device)
    result = steps.output(x.shape, x.dtype, strides=suggested_strides(x))
    mean, rstd = (steps.output((samples, groups), x.dtype) for _ in range(2))
    norm = Norm(dense(steps, weight), dense(steps, bias), mean, rstd, eps)
    _add_launches(steps, Recipe("group", False, x.dtype, x.dtype), [x], sizes, norm, result)
    return steps.plan()


def backward(
    at: Context,
    grad: View,
    x: View,
    mean: View,
    rstd: View,
    weight: View | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> Plan | Decline:
    sizes = Sizes(samples, channels, area, groups)
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        return Decline("the gradient and the input differ in shape or dtype")
    if reason := _unsupported(at, x, (weight,), sizes):
        return reason
    for saved in mean, rstd:
        fits = saved.dtype == x.dtype and saved.numel == samples * groups
        if not (fits and is_run(saved.shape, saved.strides)):
            return Decline("the statistics are not as the forward op gives them")
    if reason := unsupported_mask(mask, weight):
        return reason
    if not at.force and (reason := no_gain_on_group_gradient(channels // groups, area)):
        return reason
    if not (at.force or mask[0]) and (reason := no_gain_on_group_parameters(x.numel)):
        return reason

    steps = Steps(at.device)
    result = steps.output_if(mask[0], x.shape, x.dtype, strides=suggested_strides(x))
    totals = [steps.output_if(wanted, (channels,), x.dtype) for wanted in mask[1:]]
    recipe = Recipe("group", True, x.dtype, x.dtype)
    norm = Norm(dense(steps, weight), None, mean, rstd)
    _add_launches(steps, recipe, [grad, x], sizes, norm, result, totals)
    return steps.plan()


def _unsupported(
    at: Context, x: View, parameters: Sequence[View | None], sizes: Sizes
) -> Decline | None:
    samples, channels, area, groups = sizes
    if x.shape[:2] != (samples, channels) or prod(x.shape[2:]) != area:
        return Decline("the sizes are not the input's")
    if groups < 1 or channels % groups != 0:
        return Decline("the groups do not divide the channels")
    if any(view and (view.shape, view.dtype) != ((channels,), x.dtype) for view in parameters):
        return Decline("the weight or the bias has another shape or dtype")
    if KEEPS_CHANNELS_LAST and suggests_channels_last(x) and is_channels_last(x):
        if at.invariant:
            return Decline("a channels-last input is added in another order than a contiguous one")
        if sizes.length > MAX_PLANE or samples * channels > MAX_CHANNELS:
            return Decline("there are too many channels, or a group is too large")
    # Even a dim of size 1 counts: by its stride, newer torch chooses the result's layout.
    elif x.strides[1:] != contiguous_strides(x.shape)[1:] or not is_run(x.shape, x.strides):
        return Decline("the input is channels-last, or not contiguous")
    return out_of_range(samples * groups, sizes.length)


def _add_launches(
    steps: Steps,
    recipe: Recipe,
    views: Sequence[View],
    sizes: Sizes,
    norm: Norm,
    result: Reference | None,
    totals: Sequence[Reference | None] = (),
) -> None:
    samples, channels, area, groups = sizes
    if KEEPS_CHANNELS_LAST and suggests_channels_last(x := views[-1]):
        (weight, bias), grads = norm.parameters, totals or (None, None)
        small = PerChannel(weight, bias, None, None, norm.mean, norm.rstd, grads[0], grads[1])
        settings = BatchSettings(channels, groups, sizes.length, 1, 1, 1, int(x.itemsize == 2))
        inputs, strides = views[::-1], suggested_strides(x)
        add_channel_launches(
            steps, Normalisation(inputs, result, strides, small, settings, norm.eps)
        )
        return
    sources = [steps.source(view, is_run(view.shape, view.strides)) for view in views]
    layout = packed(sources, samples * groups, sizes.length)
    tiling = rows_tiling(recipe, width_for(recipe, area), sizes.length, steps.device, area)
    tiling = in_waves(tiling, recipe, sizes.length, samples * groups)
    grid = rows.channel_grid(groups, channels // groups, area, tiling)
    parts = samples * grid.spans << grid.subgroup_bits
    partials = steps.scratch([parts, 2, channels]) if any(totals) else None
    rows.add_rows(steps, recipe, layout, tiling, result, norm, rows.Channels(grid, area, partials))
    if partials:
        add_totals(steps, recipe, partials, parts, channels, totals)
