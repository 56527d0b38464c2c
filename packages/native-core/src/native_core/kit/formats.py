"""aten's memory formats, for a plan whose result is laid out by one. No kernel may use this."""

from __future__ import annotations

from collections.abc import Sequence

from native_core.kit.axes import is_run
from native_core.plan.types import View, contiguous_strides


def channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    first, *spatial, channels = contiguous_strides(channels_at_the_end(shape))
    return first, channels, *spatial


def format_strides(shape: Sequence[int], is_last: bool) -> tuple[int, ...]:
    """Those of a new tensor that is channels-last, or else contiguous."""
    return channels_last_strides(shape) if is_last else contiguous_strides(shape)


def is_channels_last(view: View) -> bool:
    """As `is_contiguous` with `torch.channels_last` or `torch.channels_last_3d`."""
    return len(view.shape) in (4, 5) and is_run(*map(channels_at_the_end, view[:2]))


def suggests_channels_last(view: View) -> bool:
    """As aten's `suggest_memory_format`: the dims are in that order in memory, unambiguously."""
    if len(view.shape) not in (4, 5) or view.strides[1] == 0 or view.numel == 0:
        return False
    reach = 0
    for d in reversed(channels_at_the_end(range(len(view.shape)))):
        if view.strides[d] < reach or (d == 0 and reach == view.strides[1]):
            return False
        reach = view.strides[d] * view.shape[d]
    return True


def suggested_strides(view: View) -> tuple[int, ...]:
    """Those of a new tensor in the format that this one suggests."""
    return format_strides(view.shape, suggests_channels_last(view))


def channels_at_the_end(numbers: Sequence[int]) -> list[int]:
    """Sizes or strides, from the order [N, C, H, W] to [N, H, W, C]."""
    return [numbers[0], *numbers[2:], numbers[1]]
