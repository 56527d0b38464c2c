"""The fewest nested loops that walk several tensors together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from native_core.plan.integers import greatest
from native_core.plan.types import contiguous_strides


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each tensor, in elements."""

    @property
    def stride(self) -> int:
        """In the first tensor, which by convention is an input."""
        return self.strides[0]

    @property
    def out_stride(self) -> int:
        """In the last."""
        return self.strides[-1]


def merged(innermost_first: Iterable[Axis]) -> tuple[Axis, ...]:
    """Without the axes of size 1, and with neighbours joined where every tensor allows it."""
    axes: list[Axis] = []
    for axis in innermost_first:
        if axis.size == 1:
            continue
        if axes and _continues(axis, axes[-1]):
            axes[-1] = Axis(axes[-1].size * axis.size, axes[-1].strides)
        else:
            axes.append(axis)
    return tuple(axes)


def along(dim: int, shape: Sequence[int], *strides: Sequence[int]) -> tuple[Axis, tuple[Axis, ...]]:
    """The axis `dim` of tensors with these strides, and the rest merged, innermost first."""
    axes = [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]
    return axes.pop(dim), merged(reversed(axes))


def loops(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Axis, ...]:
    """The fewest that walk the dims of `shape`, which are the tensors' first. Innermost first."""
    axes = [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=False)]
    return merged(reversed(axes))


def is_run(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these dims are one run of memory, in order."""
    axes = loops(shape, strides)
    return not axes or (len(axes) == 1 and axes[0].stride == 1)


def by_stride(shape: Sequence[int], strides: Sequence[int]) -> tuple[Axis, ...]:
    """The fewest loops that walk one tensor in the order of its memory."""
    axes = [Axis(size, (stride,)) for size, stride in zip(shape, strides, strict=True) if size != 1]
    return merged(sorted(axes, key=lambda axis: axis.stride))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these dims are one run of memory, in any order."""
    axes = by_stride(shape, strides)
    return not axes or (len(axes) == 1 and axes[0].stride == 1)


def rows_innermost(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """The strides of a dense tensor in which `dim` is innermost."""
    dim %= len(shape)
    *outer, inner = contiguous_strides([*shape[:dim], *shape[dim + 1 :], shape[dim]])
    return (*outer[:dim], inner, *outer[dim:])


def strides_like(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Those that aten gives a new tensor that keeps this one's layout, as in `empty_like`."""
    return tuple(strides) if is_dense(shape, strides) else dense_strides(shape, strides)


def dense_strides(shape: Sequence[int], *strides: Sequence[int]) -> tuple[int, ...]:
    """Those of a new tensor whose dims aten orders by these operands': the first that can tell."""

    def compare(inner: int, outer: int) -> int:
        for own in strides:
            if own[inner] == 0 or own[outer] == 0:  # which says nothing of its place
                continue
            if own[inner] < own[outer]:
                return -1
            if own[inner] > own[outer] or shape[inner] > shape[outer]:
                return 1
        return 0

    order = list(reversed(range(len(shape))))  # innermost first
    for last in range(1, len(order)):
        at = last
        for before in reversed(range(last)):
            if (verdict := compare(order[before], order[at])) < 0:
                break
            if verdict > 0:
                order[before], order[at], at = order[at], order[before], before
    dense, step = [0] * len(shape), 1
    for dim in order:
        dense[dim], step = step, step * greatest(shape[dim], 1)
    return tuple(dense)


def _continues(outer: Axis, inner: Axis) -> bool:
    pairs = zip(outer.strides, inner.strides, strict=True)
    return all(far == inner.size * near for far, near in pairs)
