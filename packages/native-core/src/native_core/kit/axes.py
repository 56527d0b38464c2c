"""The fewest nested loops that walk several tensors together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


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


def _continues(outer: Axis, inner: Axis) -> bool:
    pairs = zip(outer.strides, inner.strides, strict=True)
    return all(far == inner.size * near for far, near in pairs)
