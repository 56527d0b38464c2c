"""Convolutions of two dims. We take two kinds that do little arithmetic for their bytes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.formats import suggests_channels_last
from native_core.kit.plan import Context, Decline, Plan, View
from native_ops_image import worth
from native_ops_image.plan import depthwise, stem
from native_ops_image.plan.resample import INVALID
from native_ops_image.plan.windows import MAX_LENGTH
from native_ops_image.spec import STRIDED, Window

NEITHER = Decline("neither depthwise, nor of an image with up to four channels")
UNUSUAL = Decline("dilated, transposed, or not of two dims")
CHANNELS_LAST = Decline("a channels-last depthwise convolution stays on cuDNN")


class Convolution(NamedTuple):
    x: View
    weight: View
    windows: Sequence[Window]
    """Across, and then down."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        across, down = self.windows
        return self.x.shape[0], self.weight.shape[0], down.outputs, across.outputs

    @property
    def pixels(self) -> int:
        """Of all samples' results."""
        return self.shape[0] * prod(self.shape[2:])

    @property
    def taps(self) -> int:
        return prod(self.weight.shape[1:])

    @property
    def is_channels_last(self) -> bool:
        """Whether cuDNN would be given that layout, and make its results in it."""
        return suggests_channels_last(self.x) or suggests_channels_last(self.weight)


def depthwise_convolution(
    at: Context,
    x: View,
    weight: View,
    lengths: Sequence[int],
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Plan | Decline:
    """aten's own kernel, whose result is always contiguous."""
    if isinstance(job := _describe(x, weight, stride, padding, dilation), Decline):
        return job
    if tuple(lengths) != weight.shape[2:] or {len(stride), len(padding), len(dilation)} != {2}:
        return INVALID
    if bias and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype):
        return INVALID
    return depthwise.forward(at, job, bias)


def cudnn_convolution(
    at: Context,
    x: View,
    weight: View,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *cudnn_options: bool,
) -> Plan | Decline:
    """torch adds the bias afterwards."""
    if reason := _is_of_another_kind(x, groups):
        return reason
    if isinstance(job := _describe(x, weight, stride, padding, dilation), Decline):
        return job
    if {len(stride), len(padding), len(dilation)} != {2}:
        return INVALID
    if groups == 1:
        return stem.forward(at, job)
    return CHANNELS_LAST if job.is_channels_last else depthwise.forward(at, job, None)


def convolution_backward(
    at: Context,
    grad: View,
    x: View,
    weight: View,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    mask: Sequence[bool],
) -> Plan | Decline:
    if reason := UNUSUAL if is_transposed else _is_of_another_kind(x, groups):
        return reason
    if isinstance(job := _describe(x, weight, stride, padding, dilation), Decline):
        return job
    if grad.shape != job.shape or grad.dtype != x.dtype or not any(mask[:2]):
        return INVALID
    if len(output_padding) not in (1, 2) or any(extra != 0 for extra in output_padding):
        return INVALID
    if groups == 1:
        return stem.backward(at, job, grad, mask)
    return CHANNELS_LAST if job.is_channels_last else depthwise.backward(at, job, grad, mask)


def _is_of_another_kind(x: View, groups: int) -> Decline | None:
    """Most convolutions end here, so that one recording declines them all."""
    if len(x.shape) != 4:
        return UNUSUAL
    is_ours = x.shape[1] <= worth.MOST_STEM_CHANNELS if groups == 1 else groups == x.shape[1]
    return None if is_ours else NEITHER


def _describe(
    x: View, weight: View, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Convolution | Decline:
    """A list of one number stands for both dims."""
    if len(x.shape) != 4 or any(apart != 1 for apart in dilation):
        return UNUSUAL
    if len(weight.shape) != 4 or weight.dtype != x.dtype or x.numel == 0 or weight.numel == 0:
        return INVALID
    if any(len(numbers) not in (1, 2) for numbers in (stride, padding, dilation)):
        return INVALID
    windows = []
    for dim, own in (3, -1), (2, 0):
        inputs, length, step, before = x.shape[dim], weight.shape[dim], stride[own], padding[own]
        padded = inputs + 2 * before
        if not (before >= 0 and 0 < step <= MAX_LENGTH and length <= padded <= MAX_LENGTH):
            return INVALID
        windows.append(Window(STRIDED, inputs, (padded - length) // step + 1, before, length, step))
    return Convolution(x, weight, windows)
