"""Each kind of window along one dim, with the bounds that its tables are sized by.

`kernels/windows.py` has the taps themselves. Each function here returns None for sizes that aten
would refuse, or for which the bounds would not hold.
"""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.integers import ceil_div, greatest, least
from native_ops_image.spec import (
    ADAPTIVE,
    BY_TAPS,
    CUBIC,
    LINEAR,
    MAX_COUNT,
    NEAREST,
    REFLECT,
    REPLICATE,
    STRIDED,
    Window,
)

MAX_LENGTH = 1 << 22
"""Along one dim. Up to here, a float32 coordinate is within a quarter of a pixel."""

_RESIZE_TAPS = {NEAREST: 1, LINEAR: 2, CUBIC: 4}


class Reach(NamedTuple):
    """Target `t` has at most `taps`, from `before` to `after` around `t * sources / targets`."""

    sources: int
    targets: int
    taps: int
    before: int
    after: int


class Dim(NamedTuple):
    window: Window
    taps: int
    users: int
    """The most outputs that read one input."""
    before: int
    after: int
    scale: float = 0.0
    """In resizing, the inputs for each output."""

    def reach(self, is_transposed: bool) -> Reach:
        inputs, outputs = self.window.inputs, self.window.outputs
        if not is_transposed:
            return Reach(inputs, outputs, self.taps, self.before, self.after)
        margins = (least(ceil_div(n * outputs, inputs), outputs) for n in (self.after, self.before))
        return Reach(outputs, inputs, self.users, *margins)


def unchanged(size: int) -> Dim:
    return Dim(Window(REPLICATE, size, size), 1, 1, 0, 0)


def resized(
    kind: int, inputs: int, outputs: int, factor: float | None, is_centred: bool, aligns: bool
) -> Dim | None:
    """`factor` is the caller's scale factor, which aten prefers to the ratio of the sizes."""
    if not 0 < outputs <= MAX_LENGTH:
        return None
    if aligns:
        scale = (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    elif factor is None or not factor > 0:
        scale = inputs / outputs
    else:
        # As in `F.interpolate`, it must give the size. If that is unchanged, aten's ops disagree
        # on whether to use it.
        if not outputs * (1 - 1e-9) <= inputs * factor <= outputs + 1:
            return None
        if inputs == outputs and factor != 1:
            return None
        scale = 1 / factor
    taps, margin = _RESIZE_TAPS[kind], ceil_div(inputs, outputs) + 3
    # An input is read from a stretch of as many pixels as there are taps. In a linear mode, the
    # second is also read from the half pixel before the first.
    halves = 2 * taps + (kind == LINEAR)
    users = least(halves * (outputs + 1) // (2 * greatest(inputs - 1, 1)) + 3, outputs)
    window = Window(kind, inputs, outputs, is_centred=int(is_centred))
    return Dim(window, taps, users, margin, margin, scale)


def strided(
    inputs: int, length: int, stride: int, padding: int, dilation: int, rounds_up: bool
) -> Dim | None:
    if min(length, stride, dilation) < 1 or not 0 <= padding <= length // 2:
        return None
    extent = (length - 1) * dilation + 1
    if max(extent, stride) > MAX_LENGTH or dilation > inputs:  # a window could miss the input
        return None
    outputs = (inputs + 2 * padding - extent + (stride - 1) * rounds_up) // stride + 1
    if rounds_up:  # a window that would start after the input is dropped
        outputs = least(outputs, ceil_div(inputs + padding, stride))
    if outputs < 1:
        return None
    # How far the last window starts from where even spacing would put it, rounded down.
    drift = (outputs - 1) * stride - inputs + inputs // outputs
    before, after = padding + greatest(-drift, 0), extent - padding + greatest(drift, 0)
    window = Window(STRIDED, inputs, outputs, padding, length, stride, dilation)
    return Dim(window, least(length, inputs), ceil_div(extent, stride), before, after)


def adaptive(inputs: int, outputs: int) -> Dim | None:
    if outputs < 1 or (inputs + 1) * (outputs + 1) > MAX_COUNT:
        return None

    def longest(whole: int, parts: int) -> int:
        return least(ceil_div(whole, parts) + least(whole % parts, 1), whole)

    window = Window(ADAPTIVE, inputs, outputs, divisor=BY_TAPS)
    taps, users = longest(inputs, outputs), longest(outputs, inputs)
    return Dim(window, taps, users, 1, ceil_div(inputs, outputs))


def padded(kind: int, inputs: int, before: int, after: int) -> Dim | None:
    """A negative padding crops."""
    outputs = inputs + before + after
    if outputs < 1 or least(before, after) <= -inputs:
        return None
    if kind == REFLECT and greatest(before, after) >= inputs:
        return None
    users = 3 if kind == REFLECT else 1 + greatest(before, 0) + greatest(after, 0)
    margin = 5 * greatest(before, after, -before, -after)
    return Dim(Window(kind, inputs, outputs, before), 1, users, margin, margin)
